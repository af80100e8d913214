"""Zeroes the rows of pairs with no expert, which no tile of a GEMM writes. Most batches have none."""

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import Config
from lora_ops.kernels.bundles import constant
from lora_ops.kernels.experts.tiles import Sorted, Tiles, experts_of
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.routing.experts import Pairs

_ROWS, _COLUMNS = tl.constexpr(32), tl.constexpr(128)


@triton.jit(do_not_specialize=["pairs"])
def zero_unassigned_kernel(
    y: tl.tensor, given: Pairs, tiles: Tiles, pairs: tl.tensor, WIDTH: tl.constexpr
) -> None:
    pair = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    is_unassigned = (pair < pairs) & (experts_of(given, tiles, pair, pair < pairs) < 0)
    if tl.max(is_unassigned.to(tl.int32)) > 0:
        for first in range(0, WIDTH, _COLUMNS):
            column = first + tl.arange(0, _COLUMNS)[None, :]
            tl.store(y + pair[:, None] * WIDTH + column, 0.0, mask=is_unassigned[:, None] & (column < WIDTH))


def prepare_zero_unassigned(builder: LauncherBuilder, y: Tensor, order: Sorted) -> None:
    """Adds that launch, for a contiguous y with a row for each pair."""
    builder.launch(
        zero_unassigned_kernel, cdiv(order.pairs, _ROWS.value), y, order.given, order.tiles, order.pairs,
        constant(y.shape[1]), config=Config(num_warps=4),
    )  # fmt: skip
