"""The plans of the batch-invariant mode.

No sum is split, and every one runs along K in order. On Hopper, a 16-bit or FP8 MMA then gives the same bits
in tiles of any shape, so the tiles may follow T. Elsewhere the instruction changes with the tile, and one
plan serves every T. The three strategies for `linear` all go on from the base GEMM's float32 sum.
"""

from collections.abc import Collection

from lora_ops.core.configs import Config
from lora_ops.core.shapes import Op, Shape
from lora_ops.core.target import Target
from lora_ops.kernels.experts import heuristics as expert_heuristics
from lora_ops.kernels.experts.strategy import ExpertGemm
from lora_ops.kernels.gemm.persistent.strategy import PersistentLinear
from lora_ops.kernels.gemm.splitk import UnsplitLinear
from lora_ops.kernels.gemm.splitk_heuristics import MOST_ROWS
from lora_ops.kernels.gemm.tiled import TiledLinear
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategy import Plan, Strategy

_ROWS_OF_THE_ONE_PLAN = 128


def plan(op: Op, shape: Shape, target: Target, excluded: Collection[type[Strategy]]) -> Plan:
    """Chooses a call's plan. No table has a say."""
    if op is Op.MOE:  # with FP8, how it adds the expand depends on the tile
        return ExpertGemm.completed(Plan(ExpertGemm), expert_heuristics.for_any_batch(shape), target)
    follows_rows = target.has_wgmma and shape.itemsize == 2
    shape = shape.rounded() if follows_rows else shape._replace(rows=_ROWS_OF_THE_ONE_PLAN)
    strategies: list[type[Strategy]]
    if op is not Op.LINEAR:
        strategies = [ShrinkThenExpand]
    elif not follows_rows:
        strategies = [TiledLinear]
    elif shape.rows <= MOST_ROWS:
        strategies = [UnsplitLinear, PersistentLinear, TiledLinear]
    else:
        strategies = [PersistentLinear, UnsplitLinear, TiledLinear]
    strategy = next(strategy for strategy in strategies if strategy not in excluded)
    return strategy.completed(Plan(strategy, Config(split=1)), shape, target)
