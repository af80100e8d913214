"""Tiles for the kernels of the backward pass, from the rounded shape of the shrink that they mirror.

The fields mean what they do in shrink: m rows, n ranks over all slices, and k inputs.
"""

import functools

from lora_ops.tuning.arithmetic import cdiv, power_of_two
from lora_ops.tuning.configs import Config, Shape, Target
from lora_ops.tuning.heuristics import columns, plain, sharing

# The rules may not look at L, and an expert's rows are divided among the adapters.
_USUAL_SLOTS = 8


@functools.lru_cache(maxsize=4096)
def hidden(shape: Shape, target: Target) -> Config:
    """The shrink of y's gradient in `linear`. Its planes would cost two more launches, so it avoids them."""
    tiles = plain(shape, target, Config(), Config()).shrink
    if shape.itemsize != 2 or 2 * shape.rows < tiles.block_size_m * target.multiprocessors:
        return tiles
    # Few programs need many loads in flight. Two must fit a multiprocessor, or a few spare tiles would
    # take a round of their own.
    step = (tiles.block_size_m + tiles.block_size_n) * tiles.block_size_k * shape.itemsize
    return tiles._replace(
        num_stages=max(tiles.num_stages, min(5, target.shared_memory // (2 * step))), split=1
    )


@functools.lru_cache(maxsize=4096)
def factor(shape: Shape, target: Target) -> Config:
    """A group's rows are one long loop, so it takes narrow blocks of inputs to fill the GPU."""
    if shape.itemsize == 4:
        m, n, k = 32, power_of_two(columns(shape), 16, 32), power_of_two(shape.inputs, 16, 64)
    else:
        n = power_of_two(columns(shape), 16, 64)
        m = power_of_two(sharing(shape) // _USUAL_SLOTS, 16, 64)
        # Fewer, taller steps cost eight adapters nothing, and save a single one a quarter of its time.
        m = 128 if n == 16 and sharing(shape) >= 1024 * _USUAL_SLOTS else m
        # Each block of inputs reads hidden again, and searches the routing again.
        k = power_of_two(shape.inputs, 16, 64 if n == 16 and m >= 64 else 128)
    # A step loads its row numbers and then its rows, so a step ahead takes two stages.
    fitting = target.shared_memory // 2 // (m * (n + k) * shape.itemsize)
    ahead = max(0, min(2 if m == 128 else 3, fitting - 1, sharing(shape) // (_USUAL_SLOTS * m)))
    # With a single adapter, only a split of its rows fills the GPU. The planes must stay small beside x.
    programs = shape.experts * cdiv(shape.inputs, k) * cdiv(columns(shape), n)
    affordable = sharing(shape) * shape.itemsize // (80 * _USUAL_SLOTS * columns(shape))
    split = max(1, min(8, target.multiprocessors // max(1, programs), affordable))
    return Config(m, n, k, 1, 4, 2 * ahead + 1, split)


def embedding(itemsize: int) -> Config:
    """`factor` for token ids. Its steps are skipped, not pipelined, and two warps keep them synchronous."""
    return Config(64, 16, 128, 1, 2, 1, 1) if itemsize == 2 else Config(32, 16, 128, 1, 4, 1, 1)


@functools.lru_cache(maxsize=4096)
def inputs(shape: Shape, target: Target) -> Config:
    is_half = shape.itemsize == 2
    m = power_of_two(sharing(shape) // _USUAL_SLOTS, 16, 64 if is_half else 32)
    n = power_of_two(columns(shape), 16, 64 if is_half else 16)
    k = power_of_two(shape.inputs, 16, 128 if is_half else 64)
    return Config(m, n, k, 1, 4, 1, 1, 16 * target.multiprocessors)
