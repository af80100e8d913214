"""vLLM's calls as ops, under `torch.ops.lora_vllm`.

They run the implementations of `torch.ops.lora` under looser checks: hidden goes into the caller's tensor,
and y and hidden may differ in dtype from the weights. Three arguments come from a `TokenSlots`:

    slots     [T]: the first T words of its mapping
    routing   a fixed-capacity routing of its whole mapping
    no_lora   [1], on the CPU: no token has an adapter. Only the plugin passes it. It is read when the op
              runs, so that one compiled model serves both kinds of batch.

Compile caches hold the ops' names, so an op whose meaning changes needs a new name.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import lora_ops
from fake_impls import checks, layout, routing_checks
from lora_ops.core.back_end import BackEnd
from lora_ops.core.operands import Operands, batch_of
from lora_ops.core.shapes import Op
from lora_ops.ops import back_ends, forward

_library = torch.library.Library("lora_vllm", "DEF")


def _routing(slots: Tensor, routing: Tensor, num_slots: int) -> Tensor:
    """Returns the prepared routing, or a new one for weights whose number of slots is not `max_loras`."""
    if not layout.is_fixed(routing, num_slots):
        return lora_ops.route(slots, num_slots)
    routing_checks.dense(routing, len(slots), num_slots, slots.device)
    return routing


def _check_slots(slots: Tensor, rows: int, device: torch.device) -> None:
    form = "from meta_args(T), for a T of at most max_num_tokens: [T]"
    checks.shaped("token_lora_mapping", slots, form, (rows,), torch.int32, device)


def _check_output(y: Tensor, rows: int, offset: int, out_features: int, device: torch.device) -> None:
    checks.activations("y", y)
    checks.placed("y", y, y.dtype, device)
    checks.destination(y, rows, offset, out_features)


def _scaling(scale: float, num_slots: int, device: torch.device) -> Tensor | None:
    return None if scale == 1 else torch.full((num_slots,), scale, dtype=torch.float32, device=device)


def _shrink(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    slots: Tensor,
    routing: Tensor,
    scale: float,
    no_lora: Tensor | None = None,
) -> None:
    """y[s, t] = scale * a[s][l] @ x[t], and zero on rows with no adapter. `no_lora` leaves y as it was."""
    if no_lora is not None and no_lora.item():
        return
    (num_slots, rank), rows = checks.lora_a(a, x), checks.rows_of(x)
    _check_slots(slots, rows, x.device)
    checks.shaped("y", y, "[S, T, R]", (len(a), rows, rank), y.dtype, x.device)
    _check_output(y, len(a) * rows, 0, rank, x.device)
    if rows == 0:
        return
    lora = x, a, _routing(slots, routing, num_slots), _scaling(scale, num_slots, x.device)
    back_ends.run(_shrink_into, _is_checked, (y, *lora))


def _shrink_into(
    back_end: BackEnd, y: Tensor, x: Tensor, a: list[Tensor], routing: Tensor, scaling: Tensor | None
) -> None:
    batch = batch_of(back_end, routing, checks.rows_of(x), a, scaling)
    out = y if y.dtype == torch.float32 and y.is_contiguous() else None
    hidden = back_end.run(Operands(Op.SHRINK, batch, a, x=back_end.as_rows(x), hidden=out), {})
    if hidden is not y:
        back_end.call(Tensor.copy_, y, hidden)


def _is_checked(*_: Any) -> None:
    """Stands for the check of a call whose arguments the op has checked itself."""


def _expand(
    y: Tensor,
    hidden: Tensor,
    b: list[Tensor],
    slots: Tensor,
    routing: Tensor,
    offset: int,
    add_inputs: bool,
    no_lora: Tensor | None = None,
) -> None:
    """y[t, offset + columns of slice s] += or = b[s][l] @ hidden[s, t], on the rows that have an adapter."""
    if no_lora is not None and no_lora.item():
        return
    num_slots, device = checks.slots_of_b(b), b[0].device
    checks.activations("b[0]", b[0])
    checks.activations("hidden", hidden)
    checks.placed("hidden", hidden, hidden.dtype, device)
    if hidden.dim() != 3:
        raise ValueError(f"hidden must be [S, T, R], got {checks.shape_of(hidden)}")
    slices, rows, rank = hidden.shape
    out_features = checks.lora_b(b, "hidden", slices, num_slots, rank, like=b[0])
    _check_slots(slots, rows, device)
    _check_output(y, rows, offset, out_features, device)
    if rows * out_features == 0:
        return
    if not add_inputs:
        # The back ends' own overwriting would also clear the rows with no adapter.
        has_adapter = (slots >= 0) & (slots < num_slots)
        y.narrow(-1, offset, out_features).masked_fill_(has_adapter.view(*y.shape[:-1], 1), 0)
    back_ends.run(
        forward.expand, _is_checked, (y, hidden, b, _routing(slots, routing, num_slots), None, offset)
    )


def _add_lora(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    slots: Tensor,
    routing: Tensor,
    scale: float,
    add_inputs: bool,
    no_lora: Tensor | None = None,
) -> None:
    """y[t, columns of slice s] += or = scale * b[s][l] @ a[s][l] @ x[t], which is zero with no adapter."""
    if add_inputs and no_lora is not None and no_lora.item():
        return
    (num_slots, rank), rows = checks.lora_a(a, x), checks.rows_of(x)
    out_features = checks.lora_b(b, "a", len(a), num_slots, rank, like=x)
    _check_slots(slots, rows, x.device)
    _check_output(y, rows, 0, out_features, x.device)
    if rows * out_features == 0:
        return
    routing, scaling = _routing(slots, routing, num_slots), _scaling(scale, num_slots, x.device)
    arguments = y, x, a, b, routing, None, scaling, None, 0, add_inputs
    back_ends.run(forward.fused_moe_lora, _is_checked, arguments, writes_first=True)


def register(
    op: Callable[..., Any], call: Callable[..., Any], fake: Callable[..., Any], *mutated: str
) -> None:
    """Defines an op with the signature of `op`, which `call` implements.

    vLLM traces once and drops the guards, so the fakes check nothing, and the ops check when they run.
    """
    name = op.__name__
    schema = torch.library.infer_schema(op, mutates_args=mutated)
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, call, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lora_vllm::{name}", fake, lib=_library)


def _register_in_place(op: Callable[..., None]) -> None:
    def call(y: Tensor, *arguments: Any) -> None:
        op(y, *arguments)
        torch.autograd.graph.increment_version(y)

    register(op, call, lambda *_: None, "y")


for _op in (_shrink, _expand, _add_lora):
    _register_in_place(_op)
