"""The plans of the batch-invariant mode.

No sum is split, and every one runs along K in order. On Hopper, a 16-bit or FP8 MMA then gives the same bits
in tiles of any shape, so the tiles may follow T. Elsewhere the instruction changes with the tile, and one
plan serves every T. The three strategies for `linear` all go on from the base GEMM's float32 sum.
"""

from collections.abc import Collection

from lora_ops.kernels.moe.strategy import ExpertGemm
from lora_ops.kernels.persistent_linear import PersistentLinear
from lora_ops.kernels.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.splitk_linear import MOST_ROWS, UnsplitLinear
from lora_ops.kernels.strategy import Plan, Strategy
from lora_ops.kernels.tiled_linear import TiledLinear
from lora_ops.tuning import expert_heuristics, heuristics
from lora_ops.tuning.configs import Config, Op, Shape, Target

_ROWS_OF_THE_ONE_PLAN = 128


def plan(op: Op, shape: Shape, target: Target, excluded: Collection[type[Strategy]]) -> Plan:
    if op is Op.MOE:  # with FP8, how it adds the expand depends on the tile
        return ExpertGemm.completed(Plan(ExpertGemm), expert_heuristics.for_any_batch(shape), target)
    follows_rows = target.has_wgmma and shape.itemsize == 2
    shape = shape.rounded() if follows_rows else shape._replace(rows=_ROWS_OF_THE_ONE_PLAN)
    strategies: list[type[Strategy]]
    if op is not Op.LINEAR:
        strategies = [ShrinkThenExpand]
    elif not follows_rows:
        strategies = [TiledLinear]
    elif shape.rows <= MOST_ROWS or heuristics.has_many_chunks(shape):
        strategies = [UnsplitLinear, PersistentLinear, TiledLinear]
    else:
        strategies = [PersistentLinear, UnsplitLinear, TiledLinear]
    strategy = next(own for own in strategies if own not in excluded)
    return strategy.completed(Plan(strategy, Config(split=1)), shape, target)
