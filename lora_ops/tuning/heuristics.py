"""Plans from the shapes alone. Nothing is timed, and the same call always gets the same plan.

The thresholds come from searches on an H200; docs/kernels.md says over what.
"""

import functools
import math

from lora_ops.tuning import base_product
from lora_ops.tuning.arithmetic import cdiv, nearest_power_of_two, power_of_two
from lora_ops.tuning.configs import MOST_CHAINED_RANK, RANK_RUN, Config, Method, Op, Plan, Shape, Target


@functools.lru_cache(maxsize=4096)
def plan(op: Op, shape: Shape, target: Target, forced_shrink: Config, forced_expand: Config) -> Plan:
    """For a rounded shape. The fields of the forced tiles that are not 0 are kept."""
    two = plain(shape, target, forced_shrink, forced_expand)
    if any(forced_shrink + forced_expand) or shape.itemsize != 2:
        return two
    if op is Op.LINEAR and target.has_tma and (base := base_product.tiles(shape, target)):
        return Plan(Method.PROJECTED, shrink_beside(base, shape, target), two.expand, base)
    if op in (Op.ADD, Op.WRITE, Op.LINEAR) and can_chain(shape) and _chain_pays(shape, target):
        return two._replace(method=Method.CHAINED, joint=chain(shape, target))
    return two


def plain(shape: Shape, target: Target, forced_shrink: Config, forced_expand: Config) -> Plan:
    return Plan(Method.PLAIN, _shrink(shape, target, forced_shrink), _expand(shape, target, forced_expand))


def interleaved_columns(slices: int, rank: int) -> int:
    return slices * cdiv(rank, RANK_RUN) * RANK_RUN


def columns(shape: Shape) -> int:
    return interleaved_columns(len(shape.widths), shape.rank)


def _rows(shape: Shape) -> int:
    return shape.rows * (shape.top_k or 1)


def sharing(shape: Shape) -> int:
    """The rows of an expert, which the adapters in the batch then divide."""
    return _rows(shape) // shape.experts


def _likely_tiles(shape: Shape, height: int) -> int:
    """With four adapters in the batch."""
    return max(min(_rows(shape), 4 * shape.experts), _rows(shape) // height)


def _height(shape: Shape) -> int:
    """A taller tile reads its adapter less often, but is mostly empty when many adapters share the rows."""
    rows = sharing(shape)
    if (rows * shape.rank <= 8192 and rows <= 256) or rows <= 128:
        return 16
    return 64 if rows >= 512 and rows * shape.rank > 16384 and shape.rank > 16 and shape.itemsize == 2 else 32


def _shrink(shape: Shape, target: Target, forced: Config) -> Config:
    is_tall = sharing(shape) >= (128 if shape.top_k else 1024) and shape.itemsize == 2
    m = forced.block_size_m or (64 if is_tall else _height(shape))
    n = forced.block_size_n or power_of_two(columns(shape), 16, 32 if m == 16 else 64)
    # Experts make many tiles, which small programs keep streaming best.
    is_lean = shape.top_k > 0 and m + n <= 48
    deepest = 32 if shape.itemsize == 4 else 256 if m + n <= 48 and not is_lean else 128
    k = forced.block_size_k or power_of_two(shape.inputs, 16, deepest)
    fitting = target.shared_memory // ((m + n) * k * shape.itemsize)
    stages = forced.num_stages or max(1, min(3 if k >= 256 or _rows(shape) > 4096 else 4, fitting))
    warps, split = forced.num_warps or (2 if is_lean else 4), _split(shape, target, m, n, k)
    return Config(
        m,
        n,
        k,
        forced.group_size_m or 1,
        warps,
        stages,
        split,
        (16 if is_lean else 4) * target.multiprocessors,
    )


def _split(shape: Shape, target: Target, m: int, n: int, k: int) -> int:
    """More parts shorten shrink's chain of loads, and each is read again by every block of expand."""
    tiles, width = _likely_tiles(shape, m), sum(shape.widths) or shape.inputs or 1
    balanced = math.sqrt(5e5 * shape.inputs / (max(_rows(shape), 128) * shape.rank * width))
    if shape.top_k:
        balanced = max(1.0, min(balanced, math.sqrt(shape.inputs / (1.5 * tiles))))
        most = min(8, 4 * target.multiprocessors // tiles)
    else:
        balanced = max(balanced, 2 if shape.rank <= 16 else 1)
        room = 2 * target.multiprocessors // (tiles * cdiv(columns(shape), n))
        most = min(16 if columns(shape) <= 16 else 8, room)
    most = min(most, shape.inputs // k, most_planes(shape))
    return min(nearest_power_of_two(balanced), power_of_two(most + 1, 2, 32) // 2)


def most_planes(shape: Shape) -> int:
    """In a large batch, the planes of a split shrink stay under a tenth of the output."""
    width = sum(shape.widths) or shape.inputs
    return max(1, width * shape.itemsize // (40 * columns(shape))) if _rows(shape) >= 4096 else 16


def shrink_beside(base: Config, shape: Shape, target: Target) -> Config:
    """Shrink in the launch of a base product: split just enough to end first, in the same shared memory."""
    n = power_of_two(columns(shape), 16, 32)
    room = base.num_stages * (base.block_size_m + base.block_size_n) * base.block_size_k
    k = 256 if 3 * (16 + n) * 256 <= room else 128
    split = power_of_two(16384 // sum(shape.widths), 1, 8) * (
        2 if shape.rows >= 64 and shape.inputs > 8192 else 1
    )
    split = max(1, min(split, 8, shape.inputs // 512))
    return Config(16, n, k, 1, base.num_warps, 4, split, 4 * target.multiprocessors)


def _expand(shape: Shape, target: Target, forced: Config) -> Config:
    m = forced.block_size_m or _height(shape)
    n = forced.block_size_n or power_of_two(max(shape.widths), 16, 64 if shape.itemsize == 4 else 128)
    k = forced.block_size_k or power_of_two(shape.rank, 16, 16 if shape.itemsize == 4 else 64)
    warps, stages = forced.num_warps or 4, forced.num_stages or 1
    programs = (16 if shape.top_k else 8) * target.multiprocessors
    # With several slices, the assembler would take so many that only two programs fit a multiprocessor.
    registers = 168 if (m, n, k) == (64, 128, 64) and not any(forced) else 0
    return Config(m, n, k, forced.group_size_m or 1, warps, stages, 1, programs, registers)


def can_chain(shape: Shape) -> bool:
    return shape.itemsize == 2 and shape.rank <= MOST_CHAINED_RANK


def _chain_pays(shape: Shape, target: Target) -> bool:
    return shape.top_k > 0 and shape.rank <= 64 and _likely_tiles(shape, 32) >= 3 * target.multiprocessors


def chain(shape: Shape, target: Target) -> Config:
    m, r = 32 if sharing(shape) >= 128 else 16, power_of_two(shape.rank, 16, MOST_CHAINED_RANK)
    n, k = power_of_two(max(shape.widths), 16, 128), power_of_two(shape.inputs, 16, 128)
    warps = 2 if m + r == 32 else 4
    stages = max(1, min(4, target.shared_memory // ((m + r) * max(n, k) * shape.itemsize) - 1))
    # Left alone, the assembler takes so many registers that fewer programs fit than shared memory allows.
    registers = 0 if r > 64 else 128 if m + r == 48 else 168
    return Config(m, n, k, 1, warps, stages, 1, 16 * target.multiprocessors, registers)


def embedding(rank: int) -> Config:
    """A gather has no sums and few bytes: short tiles spread it widest, with a vector for each thread."""
    n = power_of_two(rank, RANK_RUN, 64)
    return Config(block_size_m=16, block_size_n=n, num_warps=max(1, n // 16), programs=1024)
