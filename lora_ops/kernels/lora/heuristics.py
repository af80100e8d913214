"""Configs for the shrink and expand kernels, from a rounded shape alone. Nothing is timed.

The thresholds come from searches on an H200; docs/kernels.md says over what. A strategy's file has the
heuristics of its own kernel.
"""

import math

from lora_ops.core.arithmetic import cdiv, nearest_power_of_two, power_of_two
from lora_ops.core.configs import RANK_RUN, Config
from lora_ops.core.shapes import Shape
from lora_ops.core.target import Target


def interleaved_columns(slices: int, rank: int) -> int:
    """Counts the columns of shrink's GEMM: every slice's ranks, in whole runs. Kernels call this too."""
    return slices * (rank + -rank % RANK_RUN)


def columns(shape: Shape) -> int:
    return interleaved_columns(len(shape.out_features), shape.rank)


def programs_per_tile(slices: int, rank: int, config: Config) -> int:
    """Counts the programs of shrink that share a tile: one for each block of columns and part of K."""
    return cdiv(interleaved_columns(slices, rank), config.block_size_n) * config.split


def _rows(shape: Shape) -> int:
    return shape.rows * (shape.top_k or 1)


def rows_per_expert(shape: Shape) -> int:
    """Estimates the rows of an expert, which the adapters in the batch then divide."""
    return _rows(shape) // shape.experts


def likely_tiles(shape: Shape, height: int) -> int:
    """Estimates the tiles of a batch that has four adapters."""
    return max(min(_rows(shape), 4 * shape.experts), _rows(shape) // height)


def _height(shape: Shape) -> int:
    """Chooses a tile's rows. A taller one reads its adapter less often, but many adapters leave it empty."""
    rows = rows_per_expert(shape)
    if (rows * shape.rank <= 8192 and rows <= (256 if shape.top_k else 512)) or rows <= 128:
        return 16
    return 64 if rows >= 512 and rows * shape.rank > 16384 and shape.rank > 16 and shape.itemsize == 2 else 32


def shrink(shape: Shape, target: Target, forced: Config) -> Config:
    """Configures shrink.

    The fields of `forced` that are not 0 are kept, and the others sized to suit them.
    """
    is_tall = rows_per_expert(shape) >= (128 if shape.top_k else 1024) and shape.itemsize == 2
    m = forced.block_size_m or (64 if is_tall else _height(shape))
    n = forced.block_size_n or power_of_two(columns(shape), 16, 32 if m == 16 else 64)
    # Experts make many tiles, which small programs keep streaming best.
    is_lean = shape.top_k > 0 and m + n <= 48
    deepest = 32 if shape.itemsize == 4 else 256 if m + n <= 48 and not is_lean else 128
    k = forced.block_size_k or power_of_two(shape.in_features, 16, deepest)
    fitting = target.shared_memory // ((m + n) * k * shape.itemsize)
    stages = forced.num_stages or max(1, min(3 if k >= 256 or _rows(shape) > 4096 else 4, fitting))
    warps, programs = (2, 16) if is_lean else (4, 4)
    split = _split(shape, target, m, n, k)
    return forced.over(Config(m, n, k, 1, warps, stages, split, programs * target.multiprocessors))


def _split(shape: Shape, target: Target, m: int, n: int, k: int) -> int:
    """Chooses shrink's partials.

    More shorten its sequence of loads, but every block of expand reads them all.
    """
    tiles, outputs = likely_tiles(shape, m), sum(shape.out_features) or shape.in_features or 1
    balanced = math.sqrt(5e5 * shape.in_features / (max(_rows(shape), 128) * shape.rank * outputs))
    if shape.top_k:
        balanced = max(1.0, min(balanced, math.sqrt(shape.in_features / (1.5 * tiles))))
        most = min(8, 4 * target.multiprocessors // tiles)
    else:
        balanced = max(balanced, 2 if shape.rank <= 16 else 1)
        room = 2 * target.multiprocessors // (tiles * cdiv(columns(shape), n))
        most = min(16 if columns(shape) <= 16 else 8, room)
    most = min(most, shape.in_features // k, most_partials(shape))
    return min(nearest_power_of_two(balanced), power_of_two(most + 1, 2, 32) // 2)


def most_partials(shape: Shape) -> int:
    """Limits shrink's partials, so that in a large batch they stay under a tenth of the output."""
    outputs = sum(shape.out_features) or shape.in_features
    return max(1, outputs * shape.itemsize // (40 * columns(shape))) if _rows(shape) >= 4096 else 16


def expand(shape: Shape, target: Target, forced: Config) -> Config:
    m = forced.block_size_m or _height(shape)
    n = forced.block_size_n or power_of_two(max(shape.out_features), 16, 64 if shape.itemsize == 4 else 128)
    k = forced.block_size_k or power_of_two(shape.rank, 16, 16 if shape.itemsize == 4 else 64)
    programs = (16 if shape.top_k else 8) * target.multiprocessors
    # With several slices, the assembler would take so many that only two programs fit a multiprocessor.
    registers = 168 if (m, n, k) == (64, 128, 64) else 0
    return forced.over(Config(m, n, k, 1, 4, 1, 1, programs, registers))


def synchronous(config: Config) -> Config:
    """Gives a config two warps, which take the synchronous MMA on Hopper.

    Some ptxas miscompile the asynchronous one in a pipelined loop if its tile of x is in registers.
    """
    return config._replace(num_warps=2)


def shrink_with_dropout(config: Config, itemsize: int) -> Config:
    """Makes shrink's programs smaller and more, so that some compute the mask while others wait for x."""
    if itemsize == 4:
        return config
    m, k = min(config.block_size_m, 32), min(config.block_size_k, 256 if config.block_size_n == 16 else 128)
    return synchronous(config._replace(block_size_m=m, block_size_k=k, programs=4 * config.programs))


def embedding(rank: int) -> Config:
    """Configures an embedding's gather. Short tiles spread its few bytes widest, a vector to a thread."""
    n = power_of_two(rank, RANK_RUN, 64)
    return Config(block_size_m=16, block_size_n=n, num_warps=max(1, n // 16), programs=1024)
