"""The internal ops under `torch.ops.lora_vllm`: what vLLM's calls need beyond those of `torch.ops.lora`.

They take a routing of more rows than the call has, write hidden into the caller's tensor, and let y and
hidden differ in dtype from the weights. Two arguments come from a `LoRAKernelMeta`:

    slots     [T]: the first T words of its mapping
    routing   `route` of its whole mapping, with the sizes from `note_sizes`
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import lora_ops
from fake_impls import checks
from lora_ops import torch_backend
from lora_ops.ops import registration

_library = torch.library.Library("lora_vllm", "DEF")
_SIZES = "_lora_ops_sizes"


@functools.cache
def _launches(device_type: str) -> ModuleType | None:
    """None where the PyTorch back end serves."""
    if device_type != "cuda" or registration.gpu_back_end() is torch_backend:
        return None
    return importlib.import_module("lora_ops.integrations.vllm.launches")


def note_sizes(routing: Tensor, tokens: int, num_slots: int) -> None:
    """Say for what shapes a routing was last prepared.

    They ride on the tensor: a compiled graph would freeze an int, and a CPU tensor stops its capture.
    """
    setattr(routing, _SIZES, (tokens, num_slots))


def _routing(slots: Tensor, routing: Tensor, num_slots: int, takes_longer: bool) -> Tensor:
    """The prepared routing where it serves, and otherwise one of `slots`.

    It serves the prepared tokens plus any padding, for weights with `max_loras` slots. A copy of it, which
    has no sizes, does not.
    """
    tokens, max_loras = getattr(routing, _SIZES, (0, 0))
    if takes_longer and tokens <= len(slots) and num_slots == max_loras:
        checks.placed("routing", routing, torch.int32, slots.device)
        return routing
    return lora_ops.route(slots, num_slots)


def _check_slots(slots: Tensor, rows: int, device: torch.device) -> None:
    form = "from meta_args(T), for a T of at most max_num_tokens: [T]"
    checks.shaped("token_lora_mapping", slots, form, (rows,), torch.int32, device)


def _check_output(y: Tensor, rows: int, offset: int, width: int, device: torch.device) -> None:
    checks.activations("y", y)
    checks.placed("y", y, y.dtype, device)
    checks.destination(y, rows, offset, width)


def _scaling(scale: float, num_slots: int, device: torch.device) -> Tensor | None:
    return None if scale == 1 else torch.full((num_slots,), scale, dtype=torch.float32, device=device)


def _route(y: Tensor, slots: Tensor, tokens: int, num_slots: int) -> None:
    """y = route(slots). It is an op so that a graph notes the sizes here, and not only at its end."""
    y.copy_(lora_ops.route(slots, num_slots))
    note_sizes(y, tokens, num_slots)


def _shrink(y: Tensor, x: Tensor, a: list[Tensor], slots: Tensor, routing: Tensor, scale: float) -> None:
    """y[s, t] = scale * a[s][l] @ x[t], and zero on rows with no adapter."""
    (num_slots, rank), rows = checks.factors_a(a, x), checks.rows_of(x)
    _check_slots(slots, rows, x.device)
    checks.shaped("y", y, "[S, T, R]", (len(a), rows, rank), y.dtype, x.device)
    _check_output(y, len(a) * rows, 0, rank, x.device)
    if rows == 0:
        return
    launches, scaling = _launches(x.device.type), _scaling(scale, num_slots, x.device)
    routing = _routing(slots, routing, num_slots, launches is not None)
    if launches:
        launches.shrink(y, x, a, routing, scaling)
    else:
        y.copy_(torch_backend.shrink(x, a, routing, scaling))


def _expand(
    y: Tensor,
    hidden: Tensor,
    b: list[Tensor],
    slots: Tensor,
    routing: Tensor,
    offset: int,
    add_inputs: bool,
) -> None:
    """y[t, offset + columns of slice s] += or = b[s][l] @ hidden[s, t], on the rows that have an adapter."""
    num_slots, device = checks.slots_of_b(b), b[0].device
    checks.activations("b[0]", b[0])
    checks.activations("hidden", hidden)
    checks.placed("hidden", hidden, hidden.dtype, device)
    if hidden.dim() != 3:
        raise ValueError(f"hidden must be [S, T, R], got {checks.shape_of(hidden)}")
    slices, rows, rank = hidden.shape
    width = checks.factors_b(b, "hidden", slices, num_slots, rank, like=b[0])
    _check_slots(slots, rows, device)
    _check_output(y, rows, offset, width, device)
    if rows * width == 0:
        return
    launches = _launches(device.type)
    routing = _routing(slots, routing, num_slots, launches is not None)
    if not add_inputs:
        # The back ends' own overwriting would also clear the rows with no adapter.
        has_adapter = (slots >= 0) & (slots < num_slots)
        y.narrow(-1, offset, width).masked_fill_(has_adapter.view(*y.shape[:-1], 1), 0)
    if launches:
        launches.expand(y, hidden, b, routing, offset)
    else:
        torch_backend.expand(y, hidden.float(), b, routing, offset=offset)


def _add_lora(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    slots: Tensor,
    routing: Tensor,
    scale: float,
    add_inputs: bool,
) -> None:
    """y[t, columns of slice s] += or = scale * b[s][l] @ a[s][l] @ x[t], which is zero with no adapter."""
    (num_slots, rank), rows = checks.factors_a(a, x), checks.rows_of(x)
    width = checks.factors_b(b, "a", len(a), num_slots, rank, like=x)
    _check_slots(slots, rows, x.device)
    _check_output(y, rows, 0, width, x.device)
    if rows * width == 0:
        return
    launches, scaling = _launches(x.device.type), _scaling(scale, num_slots, x.device)
    routing = _routing(slots, routing, num_slots, launches is not None)
    if launches:
        launches.add_lora(y, x, a, b, routing, scaling, add_inputs)
        return
    if not add_inputs:
        y.narrow(-1, 0, width).zero_()
    torch_backend.add_lora(y, x, a, b, routing, scaling)


def _register(op: Callable[..., None]) -> None:
    def call(y: Tensor, *arguments: Any) -> None:
        op(y, *arguments)
        torch.autograd.graph.increment_version(y)

    name = op.__name__
    schema = torch.library.infer_schema(op, mutates_args=["y"])
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, call, "CompositeExplicitAutograd")
    # vLLM traces once and drops the guards, so a check means something only when the op runs.
    torch.library.register_fake(f"lora_vllm::{name}", lambda *_: None, lib=_library)


for _op in (_route, _shrink, _expand, _add_lora):
    _register(_op)
