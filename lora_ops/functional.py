"""`Adapters`, and the wrappers that unpack it into the ops' plain arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fake_impls import checks, dense, mask
from fake_impls.checks import FLOAT_DTYPES
from lora_ops import _compat
from lora_ops.core import invariance
from lora_ops.core.arguments import require, require_int, require_optional, require_tensors
from lora_ops.core.autocast import autocast_dtype
from lora_ops.core.grad_mode import is_trained
from lora_ops.ops import overlap, registration  # noqa: F401  (registration defines the ops)
from lora_ops.ops.autograd import trained_linear
from lora_ops.ops.dispatch import shortcut_to
from lora_ops.packed_weight import PackedWeight, as_arguments

_route, _route_moe = shortcut_to("route"), shortcut_to("route_moe")
_linear, _moe = shortcut_to("linear", trained_linear), shortcut_to("moe")
_add_lora, _fused_moe_lora = shortcut_to("add_lora"), shortcut_to("fused_moe_lora")
_shrink, _shrink_embedding, _expand = map(shortcut_to, ("shrink", "shrink_embedding", "expand"))


class Adapters(NamedTuple):
    """The adapters of one layer, in L slots of rank capacity R. It holds the tensors, not copies.

    a: one tensor [L, R, K] for each of the layer's S slices.
    b: one tensor [L, N_s, R] for each slice.
    scaling: float32 [L]; 1 if left out.
    ranks: int32 [L], the part of R that each slot uses; R if left out. 0 switches a slot off.

    For E experts, a is [L, E, R, K] and b is [L, E, N_s, R]. An E of 1 is shared by all experts.
    """

    a: Sequence[Tensor]
    b: Sequence[Tensor]
    scaling: Tensor | None = None
    ranks: Tensor | None = None


_compat.register_namedtuple(Adapters, "lora_ops.Adapters")
torch.serialization.add_safe_globals([Adapters])


def unpack(adapters: Adapters) -> Adapters:
    """Checks the Python types in `adapters`, and returns it."""
    require("adapters", adapters, Adapters, "a lora_ops.Adapters")
    for name, slices in (("a", adapters.a), ("b", adapters.b)):
        require(name, slices, (list, tuple), "a list or tuple with a tensor for each slice")
        for matrix in slices:
            if not isinstance(matrix, Tensor):
                require(name, matrix, Tensor, "made of tensors")
    require_optional("scaling", adapters.scaling)
    require_optional("ranks", adapters.ranks)
    _refuse_forward_ad()
    return adapters


def _refuse_forward_ad() -> None:
    """Raises in forward-mode differentiation, where PyTorch would take the ops' tangents to be zero."""
    if _compat.is_in_forward_ad():
        raise NotImplementedError("lora-ops has no forward-mode derivatives")


def _cast(dtype: torch.dtype, *arguments: Any) -> list[Any]:
    """Casts tensors, and lists of them. Like autocast, it leaves None, float64 and integers alone."""
    return [
        _cast(dtype, *argument) if isinstance(argument, (list, tuple))
        else argument if argument is None or argument.dtype is dtype or argument.dtype not in FLOAT_DTYPES
        else argument.to(dtype)
        for argument in arguments
    ]  # fmt: skip


def _refuse_lost_gradient(**arguments: Any) -> None:
    """Refuses arguments that need a gradient which the op lacks. Under `torch.func` the op cannot tell."""
    if _compat.may_be_in_torch_func():
        checks.no_gradient(**arguments)


def _to_write_into(y: Tensor, **operands: Any) -> list[Any]:
    """Returns the operands of an in-place call, which under autocast take y's dtype."""
    _refuse_lost_gradient(y=y, **operands)
    if _compat.may_autocast() and autocast_dtype(y.device) and y.dtype in FLOAT_DTYPES:
        return _cast(y.dtype, *operands.values())
    return list(operands.values())


def _seeded(dropout: Tensor | None, x: Tensor) -> tuple[Tensor, ...]:
    """Returns the ops' `dropout` and `seed`, or nothing. The seed comes from the device's generator."""
    if dropout is None:
        return ()
    require_optional("dropout", dropout)
    return dropout, torch.randint(2**31 - 1, (mask.SEED_WORDS,), dtype=torch.int32, device=x.device)


def route(slots: Tensor, num_slots: int, weights: Tensor | None = None) -> Tensor:
    """Build the routing of a batch, once per forward pass, for every layer to use.

    Args:
        slots: int32 or int64 `[T]`, each row's slot, or `[T, M]` for a blend of up to 8 adapters on each row.
            Any value outside `[0, num_slots)` means no adapter.
        num_slots: L, as in the layers' adapters.
        weights: float32, in the shape of `slots`: each adapter's strength on that row, 1 if left out.
            They have no gradient.

    Returns:
        An opaque int32 tensor.
    """
    require_tensors(slots=slots)
    require_int("num_slots", num_slots)
    require_optional("weights", weights)
    _refuse_lost_gradient(weights=weights)
    return _route(slots, num_slots, weights)


def route_moe(
    slots: Tensor,
    topk_ids: Tensor,
    num_slots: int,
    num_experts: int,
    expert_map: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Build the routing of one mixture-of-experts layer, for both of its projections.

    Args:
        slots: As in `route`, for each token.
        topk_ids: `[T, top_k]`, each token's experts. A pair with any id out of range has no adapter.
        num_slots: L.
        num_experts: How many local experts there are.
        expert_map: The local expert, or -1, of each global one.
        weights: As in `route`.

    Returns:
        An opaque int32 tensor.
    """
    require_tensors(slots=slots, topk_ids=topk_ids)
    require_int("num_slots", num_slots)
    require_int("num_experts", num_experts)
    require_optional("expert_map", expert_map)
    require_optional("weights", weights)
    _refuse_lost_gradient(weights=weights)
    return _route_moe(slots, topk_ids, num_slots, num_experts, expert_map, weights)


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    adapters: Adapters,
    routing: Tensor,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    dropout: Tensor | None = None,
) -> Tensor:
    """`F.linear(x, weight, bias)` plus each row's adapter. x is [..., K]; the result is [..., N].

    dropout: float32 [L], the probability that a slot's adapter sees an element of x as zero.
    """
    require_tensors(x=x, routing=routing)
    weight, weight_scale, packing = as_arguments("weight", weight, weight_scale)
    require_optional("bias", bias)
    a, b, scaling, ranks = unpack(adapters)
    if _compat.may_autocast() and (dtype := autocast_dtype(x.device)):
        x, weight, bias, a, b = _cast(dtype, x, weight, bias, a, b)
    dropout, seed = _seeded(dropout, x) or (None, None)
    return _linear(x, weight, a, b, routing, bias, scaling, ranks, weight_scale, dropout, seed, packing)


def add_lora_(y: Tensor, x: Tensor, adapters: Adapters, routing: Tensor, offset: int = 0) -> None:
    """Add each row's adapter onto a finished base layer's output, from column `offset` of y."""
    require_tensors(y=y, x=x, routing=routing)
    require_int("offset", offset)
    a, b, scaling, ranks = unpack(adapters)
    x, a, b = _to_write_into(y, x=x, a=a, b=b)
    _add_lora(y, x, a, b, routing, scaling, ranks, offset)


def with_lora(
    base: Callable[[Tensor], Tensor],
    x: Tensor,
    adapters: Adapters,
    routing: Tensor,
    dropout: Tensor | None = None,
) -> Tensor:
    """`base(x)` plus each row's adapter, for a base layer that `linear` cannot run, such as an INT8 one.

    It has gradients. Without them it adds in place, and in a CUDA graph the shrink runs beside `base`.

    Args:
        base: From x to a new tensor `[..., N]`, in x's dtype unless autocast is on. It is called once, and
            must not change x.
        x: `[..., K]`.
        adapters: The layer's adapters.
        routing: From `route`, for the rows of x.
        dropout: As in `linear`.

    Returns:
        `[..., N]`, in the dtype of `base`'s result.
    """
    require_tensors(x=x, routing=routing)
    if not callable(base):
        raise TypeError(f"base must be a module or a function of x, got {type(base).__name__}")
    a, b, scaling, ranks = unpack(adapters)
    checks.activations("x", x)
    checks.dimensions("b", b, "N_s, R", has_experts=False)
    shown_to_base, x, is_counted = _protected(x)

    def base_output() -> Tensor:
        version = _compat.version_of(shown_to_base) if is_counted else None
        y, shape = base(shown_to_base), (*x.shape[:-1], sum(matrix.shape[-2] for matrix in b))
        if is_counted and _compat.version_of(shown_to_base) != version:
            raise ValueError("base must not change x, which the adapters read too")
        require("the result of base", y, Tensor, "a tensor")
        if y.shape != shape:
            raise ValueError(
                f"the result of base must be [..., N of b] = {[int(size) for size in shape]}, "
                f"got {checks.shape_of(y)}"
            )
        checks.activations("the result of base", y)
        may_differ = y.dtype != x.dtype and autocast_dtype(x.device) is not None
        checks.placed("the result of base", y, y.dtype if may_differ else x.dtype, x.device)
        return y.clone() if _compat.may_share_memory(y, shown_to_base) else y

    if dropout is None and overlap.is_possible(x, *a, *b, scaling):
        return overlap.add_beside(base_output, x, a, b, routing, scaling, ranks)
    y = base_output()
    if dropout is None and not is_trained(y, x, *a, *b):
        add_lora_(y, x, adapters, routing)
        return y
    total = y + _delta(x, adapters, routing, dropout).to(y.dtype)
    if invariance.is_on:  # the bits of inference, with the gradients of that sum
        with torch.no_grad():
            add_lora_(total.copy_(y), x, adapters, routing)
    return total


def _protected(x: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Keeps a base layer that writes its input from changing what the adapters read, unnoticed.

    Returns the x for the base, the x for the adapters, and whether the former counts its writes. Where it
    cannot, the adapters get a copy, which the compiler drops if nothing writes x.
    """
    if torch.compiler.is_compiling() or (x.is_inference() and type(x) is not Tensor):
        return x, x.clone(), False
    return (_compat.alias_with_version(x) if x.is_inference() else x), x, True


def _delta(x: Tensor, adapters: Adapters, routing: Tensor, dropout: Tensor | None) -> Tensor:
    """Computes the adapters' part of `linear`, with gradients.

    As there, the scaling comes after the expand.
    """
    a, b, scaling, ranks = adapters
    if _compat.may_autocast() and (dtype := autocast_dtype(x.device)):
        x, a, b = _cast(dtype, x, a, b)
    return torch.ops.lora._delta.default(x, a, b, routing, scaling, ranks, *_seeded(dropout, x))


def add_moe_lora_(
    y: Tensor,
    x: Tensor,
    adapters: Adapters,
    routing: Tensor,
    topk_weights: Tensor | None = None,
    offset: int = 0,
    add_inputs: bool = True,
) -> None:
    """Add each (token, expert) pair's adapter, times its weight, onto y [T, top_k, N] from column `offset`.

    x is [T, K] when a token's experts share their input (w13), or [T, top_k, K] (w2).
    `add_inputs=False` overwrites those columns instead, with zeros on pairs that have no adapter.
    """
    require_tensors(y=y, x=x, routing=routing)
    require_optional("topk_weights", topk_weights)
    require_int("offset", offset)
    require("add_inputs", add_inputs, bool, "a bool")
    a, b, scaling, ranks = unpack(adapters)
    _refuse_lost_gradient(topk_weights=topk_weights)
    x, a, b = _to_write_into(y, x=x, a=a, b=b)
    _fused_moe_lora(y, x, a, b, routing, topk_weights, scaling, ranks, offset, add_inputs)


def _unpack_optional(name: str, adapters: Adapters | None) -> tuple[Any, ...]:
    if adapters is None:
        _refuse_forward_ad()
        return (), (), None, None
    require(name, adapters, Adapters, "a lora_ops.Adapters or None")
    return unpack(adapters)


def moe(
    x: Tensor,
    w13: Tensor | PackedWeight,
    w2: Tensor | PackedWeight,
    adapters13: Adapters | None,
    adapters2: Adapters | None,
    slots: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str = "silu",
    bias13: Tensor | None = None,
    bias2: Tensor | None = None,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    expert_map: Tensor | None = None,
    slot_weights: Tensor | None = None,
) -> Tensor:
    """A whole mixture-of-experts layer, with each token's adapter inside both GEMMs. It has gradients.

    Args:
        x: `[T, H]`.
        w13: Gate and up, `[E, 2I, H]`, or `[E, I, H]` for "relu2". It may come from `pack_weight`.
        w2: Down, `[E, H, I]`. So may this.
        adapters13: One slice across all of w13's rows, or one for gate and one for up. It may be None.
        adapters2: One slice, or None.
        slots: `[T]`, each token's slot, or `[T, M]` for a blend. A value out of range means no adapter.
        topk_ids: `[T, top_k]`, each token's experts. An id out of range adds nothing.
        topk_weights: `[T, top_k]`, the weight of each expert's result.
        activation: "silu", "gelu" or "gelu_tanh", with gate first; "swiglu_oai", with gate and up
            interleaved; or "relu2", with no gate.
        bias13: `[E, 2I]`, in the order of w13's rows.
        bias2: `[E, H]`.
        w13_scale: For a `float8_e4m3fn` weight: float32 `[E]`, `[E, N, 1]`, or one for each 128 x 128 block.
        w2_scale: The same for w2.
        expert_map: The local expert, or -1, of each id in `topk_ids`.
        slot_weights: Each adapter's strength, as `weights` in `route`.

    Returns:
        `[T, H]`, the weighted sum over each token's experts.
    """
    require_tensors(x=x, slots=slots, topk_ids=topk_ids, topk_weights=topk_weights)
    w13, w13_scale, packing13 = as_arguments("w13", w13, w13_scale)
    w2, w2_scale, packing2 = as_arguments("w2", w2, w2_scale)
    require("activation", activation, str, "a string")
    require_optional("bias13", bias13)
    require_optional("bias2", bias2)
    require_optional("expert_map", expert_map)
    require_optional("slot_weights", slot_weights)
    _refuse_lost_gradient(slot_weights=slot_weights)
    a13, b13, scaling13, ranks13 = _unpack_optional("adapters13", adapters13)
    a2, b2, scaling2, ranks2 = _unpack_optional("adapters2", adapters2)
    if _compat.may_autocast() and (dtype := autocast_dtype(x.device)):
        x, w13, w2, a13, b13, a2, b2, bias13, bias2 = _cast(
            dtype, x, w13, w2, a13, b13, a2, b2, bias13, bias2
        )
    return _moe(
        x, w13, w2, a13, b13, a2, b2, slots, topk_ids, topk_weights, activation, bias13, bias2,
        w13_scale, w2_scale, expert_map, scaling13, ranks13, scaling2, ranks2, slot_weights,
        packing13, packing2,
    )  # fmt: skip


def shrink(x: Tensor, adapters: Adapters, routing: Tensor, dropout: Tensor | None = None) -> Tensor:
    """The scaled product with A: float32 [S, T, R], zero past a slot's rank and on rows with no adapter.

    With experts it is [S, T, top_k, R]. `dropout` is as in `linear`.
    """
    require_tensors(x=x, routing=routing)
    a, _, scaling, ranks = unpack(adapters)
    if _compat.may_autocast() and (dtype := autocast_dtype(x.device)):
        x, a = _cast(dtype, x, a)
    return _shrink(x, a, routing, scaling, ranks, *_seeded(dropout, x))


def shrink_embedding(token_ids: Tensor, adapters: Adapters, routing: Tensor) -> Tensor:
    """`shrink` for an embedding: each token's column of A [L, R, V], scaled, as float32 [S, T, R].

    token_ids: int32 or int64, of any shape with T elements. An id outside [0, V) gives zeros.
    """
    require_tensors(token_ids=token_ids, routing=routing)
    a, _, scaling, ranks = unpack(adapters)
    return _shrink_embedding(token_ids, a, routing, scaling, ranks)


def expand_(
    y: Tensor, hidden: Tensor, adapters: Adapters, routing: Tensor, offset: int = 0, add_inputs: bool = True
) -> None:
    """Add the product of `hidden` with B onto y, from column `offset`.

    `add_inputs=False` overwrites those columns instead, with zeros on rows that have no adapter.
    """
    require_tensors(y=y, hidden=hidden, routing=routing)
    require_int("offset", offset)
    require("add_inputs", add_inputs, bool, "a bool")
    _, b, _, ranks = unpack(adapters)
    _refuse_lost_gradient(hidden=hidden)
    (b,) = _to_write_into(y, b=b)
    _expand(y, hidden, b, routing, ranks, offset, add_inputs)


def expand(hidden: Tensor, adapters: Adapters, routing: Tensor) -> Tensor:
    """The product of `hidden` with B as a new [T, N] or [T, top_k, N], zero on rows with no adapter."""
    require_tensors(hidden=hidden, routing=routing)
    _, b, _, ranks = unpack(adapters)
    if _compat.may_autocast() and (dtype := autocast_dtype(hidden.device)):
        (b,) = _cast(dtype, b)
    if is_trained(hidden, *b):
        return torch.ops.lora._expanded.default(hidden, b, routing, ranks)
    delta = dense.new_delta(hidden, b, routing)
    _expand(delta, hidden, b, routing, ranks, 0, False)
    return delta
