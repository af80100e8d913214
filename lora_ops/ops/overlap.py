"""`with_lora` while a CUDA graph is captured: the shrink runs on a second stream, beside the base layer.

In a graph, the second stream costs no host time. The kernels are those of `add_lora_`, and so are the bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fake_impls import checks, dense
from lora_ops import _compat
from lora_ops.core.autocast import autocast_dtype
from lora_ops.core.operands import Operands, batch_of
from lora_ops.core.shapes import Op
from lora_ops.ops import back_ends

# With more, the base GEMM fills the GPU, and the shrink would only displace it.
MOST_ROWS = 256


def is_possible(x: Tensor, *others: Tensor | None) -> bool:
    """Tells whether `add_beside` may serve. It goes past the dispatcher, so nothing may trace or train."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and back_ends.uses_kernels(x)
        and x.is_cuda
        and torch.cuda.is_current_stream_capturing()
        and not (torch.is_grad_enabled() or autocast_dtype(x.device) or _compat.is_in_dispatch_mode())
        and 0 < checks.rows_of(x) <= MOST_ROWS
        and not _compat.any_is_lazy([x, *(tensor for tensor in others if tensor is not None)])
    )


def add_beside(base: Callable[[], Tensor], x: Tensor, *lora: Any) -> Tensor:
    """Returns `base()` plus the adapters. `lora` is a, b, the routing, scaling and ranks."""
    # This stream reads hidden last, so it must be the one that allocates it.
    hidden = back_ends.run(_new_hidden, _check_shrink, (x, *lora))
    if hidden is None:
        torch.ops.lora.add_lora.default(y := base(), x, *lora)
        return y
    side = _stream_beside(main := torch.cuda.current_stream(x.device))
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            back_ends.run(_shrink, lambda *_: None, (hidden, x, *lora))
        y = base().resolve_neg()
    finally:
        main.wait_stream(side)
    back_ends.run(_expand, lambda y, _, *others: dense.add_lora(y, *others), (y, hidden, x, *lora))
    return y


@functools.cache
def _stream_beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream.device)


def _check_shrink(x: Tensor, a: list[Tensor], b: list[Tensor], *others: Any) -> None:
    checks.slots_of_b(b)
    dense.add_lora(x.new_empty((*x.shape[:-1], sum(matrix.shape[-2] for matrix in b))), x, a, b, *others)


def _planned(
    back_end: Any, x: Tensor, a: list[Tensor], b: list[Tensor], routing: Tensor, *per_slot: Any
) -> Any:
    batch = batch_of(back_end, routing, checks.rows_of(x), a, *per_slot)
    operands = Operands(Op.ADD, batch, a, b, back_end.as_rows(x))
    return back_end.choose(operands, {})[1], operands


def _new_hidden(back_end: Any, x: Tensor, *lora: Any) -> Tensor | None:
    """Returns None if the plan has no shrink of its own, or there is nothing to add."""
    plan, operands = _planned(back_end, x, *lora)
    is_needed = hasattr(plan.strategy, "prepare_first_half") and any(matrix.numel() for matrix in operands.b)
    return back_end.new_hidden(operands.x, operands.a, operands.batch, plan.shrink) if is_needed else None


def _shrink(back_end: Any, hidden: Tensor, x: Tensor, *lora: Any) -> None:
    plan, operands = _planned(back_end, x, *lora)
    plan.strategy.prepare_first_half(back_end, plan, operands, hidden)


def _expand(back_end: Any, y: Tensor, hidden: Tensor, x: Tensor, *lora: Any) -> None:
    plan, operands = _planned(back_end, x, *lora)
    with back_end.writable_rows(y, 0, y.shape[-1]) as rows:
        plan.strategy.prepare_second_half(back_end, plan, operands._replace(y=rows), hidden)
