"""The weighted sum of each token's pairs, in their order."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from lora_ops.core.arithmetic import cdiv, power_of_two
from lora_ops.core.configs import Config
from lora_ops.kernels.bundles import constant
from lora_ops.kernels.experts.tiles import Sorted, Tiles, experts_of
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.routing.experts import Pairs

_MOST_UNROLLED = 16


@triton.jit
def combine_kernel(
    y: tl.tensor,
    outputs: tl.tensor,
    topk_weights: tl.tensor,
    given: Pairs,
    tiles: Tiles,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLLED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token, column = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if PDL:
        gdc_wait()
    for first in range(0, given.top_k, UNROLLED):
        for j in tl.static_range(UNROLLED):
            pair, is_pair = token.to(tl.int64) * given.top_k + first + j, first + j < given.top_k
            # The three loads do not wait for each other. A pair with no expert has not been written.
            part = tl.load(outputs + pair * WIDTH + column, mask=is_pair & (column < WIDTH)).to(tl.float32)
            part *= tl.load(topk_weights + pair, mask=is_pair).to(tl.float32)
            total += tl.where(experts_of(given, tiles, pair, is_pair) >= 0, part, 0.0)
    tl.store(y + token.to(tl.int64) * WIDTH + column, total, mask=column < WIDTH)


def prepare_combine(
    builder: LauncherBuilder, y: Tensor, outputs: Tensor, topk_weights: Tensor, order: Sorted
) -> None:
    """Adds the launch that sums `outputs`, a row for each pair, into y. All tensors are contiguous."""
    (tokens, width), pdl = y.shape, builder.target.has_dependent_launch
    block, unrolled = power_of_two(width, 128, 1024), min(topk_weights.shape[1], _MOST_UNROLLED)
    builder.launch(
        combine_kernel, tokens * cdiv(width, block), y, outputs, topk_weights, order.given, order.tiles,
        *map(constant, (width, block, unrolled, pdl)), config=Config(num_warps=4), starts_early=pdl,
    )  # fmt: skip
