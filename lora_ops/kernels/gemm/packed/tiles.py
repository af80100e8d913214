"""Which tile a program takes next. These are plain Triton, so that the interpreter can test them."""

from typing import NamedTuple

import triton
import triton.language as tl


class Problem(NamedTuple):
    """The sizes that the kernel is compiled for."""

    steps: tl.constexpr  # of 128 inputs
    out_features: tl.constexpr
    block_size_m: tl.constexpr
    block_size_n: tl.constexpr
    num_stages: tl.constexpr
    split: tl.constexpr  # at most `steps`


@triton.jit
def _row_tiles(rows: tl.tensor, problem: Problem) -> tl.tensor:
    return (rows + problem.block_size_m - 1) // problem.block_size_m


@triton.jit
def count_tiles(rows: tl.tensor, problem: Problem) -> tl.tensor:
    BLOCKS: tl.constexpr = (problem.out_features + problem.block_size_n - 1) // problem.block_size_n
    return _row_tiles(rows, problem) * (BLOCKS * problem.split)


@triton.jit
def open_tile(tile: tl.tensor, rows: tl.tensor, problem: Problem) -> tl.tuple:
    """Returns a tile's number along the rows, its first output, its partial, and the range of its steps."""
    row_tiles = _row_tiles(rows, problem)
    partial, block = tile // row_tiles % problem.split, tile // row_tiles // problem.split
    first, last = partial * problem.steps // problem.split, (partial + 1) * problem.steps // problem.split
    return tile % row_tiles, block * problem.block_size_n, partial, first, last


@triton.jit
def first_row_of(row_tile: tl.tensor, HALF: tl.constexpr, rows: tl.tensor, problem: Problem) -> tl.tensor:
    """Finds where half of a tile starts. The last ones overlap others, as TMA is slow to overhang."""
    HEIGHT: tl.constexpr = problem.block_size_m // 2
    return tl.maximum(tl.minimum((2 * row_tile + HALF) * HEIGHT, rows - HEIGHT), 0)
