"""Sums float32 partials and rounds the result, in one launch where PyTorch takes two."""

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import Config
from lora_ops.kernels.launcher import LauncherBuilder

_BLOCK_SIZE = tl.constexpr(1024)


@triton.jit(do_not_specialize=["split"])
def sum_partials_kernel(out: tl.tensor, partials: tl.tensor, size: tl.tensor, split: tl.tensor) -> None:
    places = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    pointers, total = partials + places, tl.zeros((_BLOCK_SIZE,), tl.float32)
    for _ in range(split):
        total += tl.load(pointers, mask=places < size, other=0.0)
        pointers += size
    tl.store(out + places, total, mask=places < size)


def prepare_sum(builder: LauncherBuilder, partials: Tensor, out: Tensor) -> Tensor:
    """Adds `out = partials.sum(0)`, for contiguous tensors that are not empty. Returns `out`."""
    size, config = out.numel(), Config(num_warps=4, num_stages=1)
    builder.launch(
        sum_partials_kernel, cdiv(size, _BLOCK_SIZE.value), out, partials, size, len(partials), config=config
    )
    return out
