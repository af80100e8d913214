"""An add whose shrink and expand run on a second stream, beside whatever the caller launches meanwhile."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import Matrix, Routing, constant
from lora_ops.kernels.expand import launch_expand
from lora_ops.kernels.launch import launch, options_of
from lora_ops.kernels.schedule import load_slot, slots_by_row
from lora_ops.kernels.shrink import launch_shrink, new_hidden
from lora_ops.kernels.strategy import Plan
from lora_ops.ops.operands import Operands
from lora_ops.tuning.arithmetic import cdiv
from lora_ops.tuning.configs import Config, Target

_BLOCK = tl.constexpr(1024)
PRIORITY, PDL, DELTA = 0, True, 64


@triton.jit(do_not_specialize=["rows", "num_slots"])
def add_delta_kernel(
    y: Matrix,
    delta: tl.tensor,
    routing: Routing,
    rows: tl.tensor,
    num_slots: tl.tensor,
    OUT_FEATURES: tl.constexpr,
    RANK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The last step of expand, with its rounding. delta is unscaled."""
    row = (tl.program_id(0) % rows).to(tl.int64)
    columns = tl.program_id(0) // rows * _BLOCK + tl.arange(0, _BLOCK)
    slot = tl.load(slots_by_row(routing, rows, num_slots) + row)
    if PDL:
        gdc_wait()
    pointers = y.pointer + row * y.row_stride + columns.to(tl.int64) * y.column_stride
    base = tl.load(pointers, mask=columns < OUT_FEATURES)
    own = tl.load(delta + row * OUT_FEATURES + columns, mask=columns < OUT_FEATURES)
    scale, rank = load_slot(routing, slot, (slot >= 0) & (slot < num_slots), RANK)
    tl.store(pointers, tl.fma(own, scale, base.to(tl.float32)), mask=(columns < OUT_FEATURES) & (rank > 0))


@functools.cache
def _stream_beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream.device, priority=PRIORITY)


def add_beside(base: Callable[[], Tensor], plan: Plan, operands: Operands, target: Target) -> None:
    """The kernels of `ShrinkThenExpand`, and so its bits. `base` returns y."""
    _, batch, a, b, x, y, *_ = operands
    hidden, pdl = new_hidden(x, a, batch, plan.shrink, is_kept=False), target.has_dependent_launch
    delta = torch.empty_like(y, dtype=torch.float32) if batch.rows <= DELTA else None
    side = _stream_beside(main := torch.cuda.current_stream(x.device))
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            launch_shrink(hidden, x, a, batch, plan.shrink, pdl)
            if delta is not None:
                launch_expand(delta, hidden, b, batch._replace(scaling=None), plan.expand, False, pdl)
        y = base()
    finally:
        main.wait_stream(side)
    with torch.cuda.device_of(x):
        if delta is None:
            launch_expand(y, hidden, b, batch, plan.expand, True, pdl and PDL)
            return
        launch(
            add_delta_kernel, batch.rows * cdiv(y.shape[1], _BLOCK.value), bundles.matrix(y, batch.rows),
            delta, bundles.routing(batch), batch.rows, batch.num_slots,
            *map(constant, (y.shape[1], b[0].shape[-1], pdl and PDL)),
            **options_of(Config(num_warps=4, num_stages=1), starts_early=pdl and PDL),
        )  # fmt: skip
