"""An add whose shrink runs on a second stream, beside whatever the caller launches meanwhile."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from lora_ops.kernels.expand import launch_expand
from lora_ops.kernels.shrink import launch_shrink, new_hidden
from lora_ops.kernels.strategy import Plan
from lora_ops.ops.operands import Operands
from lora_ops.tuning.configs import Target


@functools.cache
def _stream_beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream.device)


def add_beside(base: Callable[[], Tensor], plan: Plan, operands: Operands, target: Target) -> None:
    """The kernels of `ShrinkThenExpand`, and so its bits. `base` returns y."""
    _, batch, a, b, x, *_ = operands
    hidden, pdl = new_hidden(x, a, batch, plan.shrink, is_kept=False), target.has_dependent_launch
    side = _stream_beside(main := torch.cuda.current_stream(x.device))
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            launch_shrink(hidden, x, a, batch, plan.shrink, pdl)
        y = base()
    finally:
        main.wait_stream(side)
    with torch.cuda.device_of(x):
        launch_expand(y, hidden, b, batch, plan.expand, True, pdl)
