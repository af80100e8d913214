"""Configs for the backward pass and for dropout, from the rounded shape of the shrink that they mirror.

The fields mean what they do in shrink: m rows, n ranks over all slices, and k input features.
"""

import functools

from lora_ops.tuning.arithmetic import cdiv, power_of_two
from lora_ops.tuning.configs import Config, Shape, Target
from lora_ops.tuning.heuristics import columns, rows_per_expert, shrink

# The heuristics may not look at L, and an expert's rows are divided among the adapters.
_USUAL_SLOTS = 8


@functools.lru_cache(maxsize=4096)
def hidden(shape: Shape, target: Target) -> Config:
    """The shrink of y's gradient in `linear`. It avoids split-K, which would cost two more launches."""
    config = shrink(shape, target, Config())
    if shape.itemsize != 2 or 2 * shape.rows < config.block_size_m * target.multiprocessors:
        return config
    # Few programs need many loads in flight. Two must fit a multiprocessor, or a few spare tiles would
    # take a round of their own.
    step = (config.block_size_m + config.block_size_n) * config.block_size_k * shape.itemsize
    return config._replace(
        num_stages=max(config.num_stages, min(5, target.shared_memory // (2 * step))), split=1
    )


@functools.lru_cache(maxsize=4096)
def weight(shape: Shape, target: Target) -> Config:
    """A group's rows are one long loop, so it takes narrow blocks of features to fill the GPU."""
    if shape.itemsize == 4:
        m, n, k = 32, power_of_two(columns(shape), 16, 32), power_of_two(shape.in_features, 16, 64)
    else:
        n = power_of_two(columns(shape), 16, 64)
        m = power_of_two(rows_per_expert(shape) // _USUAL_SLOTS, 16, 64)
        # Fewer, taller steps cost eight adapters nothing, and save a single one a quarter of its time.
        m = 128 if n == 16 and rows_per_expert(shape) >= 1024 * _USUAL_SLOTS else m
        # Each block of features reads hidden again, and searches the routing again.
        k = power_of_two(shape.in_features, 16, 64 if n == 16 and m >= 64 else 128)
    # A step loads its row numbers and then its rows, so a step ahead takes two stages.
    fitting = target.shared_memory // 2 // (m * (n + k) * shape.itemsize)
    ahead = max(0, min(2 if m == 128 else 3, fitting - 1, rows_per_expert(shape) // (_USUAL_SLOTS * m)))
    # With a single adapter, only a split of its rows fills the GPU. The partials must stay small beside x.
    programs = shape.experts * cdiv(shape.in_features, k) * cdiv(columns(shape), n)
    affordable = rows_per_expert(shape) * shape.itemsize // (80 * _USUAL_SLOTS * columns(shape))
    split = max(1, min(8, target.multiprocessors // max(1, programs), affordable))
    return Config(m, n, k, 1, 4, 2 * ahead + 1, split)


def _synchronous(config: Config) -> Config:
    """Dropout leaves the tile of x in registers, and some ptxas miscompile Hopper's asynchronous MMA on such
    a tile in a pipelined loop. Two warps take the synchronous one."""
    return config._replace(num_warps=2)


@functools.lru_cache(maxsize=4096)
def shrink_with_dropout(config: Config, itemsize: int) -> Config:
    """Smaller programs and more of them, so that some compute the mask while others wait for x."""
    if itemsize == 4:
        return config
    m, k = min(config.block_size_m, 32), min(config.block_size_k, 256 if config.block_size_n == 16 else 128)
    return _synchronous(config._replace(block_size_m=m, block_size_k=k, programs=4 * config.programs))


@functools.lru_cache(maxsize=4096)
def weight_with_dropout(shape: Shape, target: Target) -> Config:
    config = weight(shape, target)
    if shape.itemsize == 4:
        return config
    if config.block_size_m == 128:
        return _synchronous(config._replace(block_size_m=16, num_stages=9))
    m, k = min(config.block_size_m, 32), min(config.block_size_k, 64)
    return _synchronous(config._replace(block_size_m=m, block_size_k=k))


def embedding(itemsize: int) -> Config:
    """`weight` for token ids. Its steps are skipped, not pipelined, and two warps keep them synchronous."""
    return Config(64, 16, 128, 1, 2, 1, 1) if itemsize == 2 else Config(32, 16, 128, 1, 4, 1, 1)


@functools.lru_cache(maxsize=4096)
def input_gradient(shape: Shape, target: Target) -> Config:
    is_half = shape.itemsize == 2
    m = power_of_two(rows_per_expert(shape) // _USUAL_SLOTS, 16, 64 if is_half else 32)
    n = power_of_two(columns(shape), 16, 64 if is_half else 16)
    k = power_of_two(shape.in_features, 16, 128 if is_half else 64)
    if is_half and m == 64 and n <= 32:
        # Small blocks take few registers, so that many programs hide each other's latency.
        m, k = 32, min(k, 64)
        blocks = cdiv(shape.rows, m) * cdiv(shape.in_features, k)
        in_turn = max(1, min(16, shape.in_features // k, blocks // (6 * target.multiprocessors)))
        return Config(m, n, k, 1, 2, 3, in_turn, 16 * target.multiprocessors)
    return Config(m, n, k, 1, 4, 1, 1, 16 * target.multiprocessors)
