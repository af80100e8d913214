"""Configs for the backward pass, from the rounded shape of the shrink that they mirror.

The fields mean what they do in shrink: m rows, n ranks over all slices, and k input features.
"""

from lora_ops.core.arithmetic import cdiv, power_of_two
from lora_ops.core.configs import Config
from lora_ops.core.shapes import Shape
from lora_ops.core.target import Target
from lora_ops.kernels.lora.heuristics import columns, rows_per_expert, shrink, synchronous

# The heuristics may not look at L, and an expert's rows are divided among the adapters.
_USUAL_SLOTS = 8


def hidden(shape: Shape, target: Target) -> Config:
    """Configures the shrink of y's gradient. It avoids split-K, which would cost two more launches."""
    config = shrink(shape, target, Config())
    if shape.itemsize != 2 or 2 * shape.rows < config.block_size_m * target.multiprocessors:
        return config
    # Few programs need many loads in flight. Two must fit a multiprocessor, or a few spare tiles would
    # take a round of their own.
    step = (config.block_size_m + config.block_size_n) * config.block_size_k * shape.itemsize
    return config._replace(
        num_stages=max(config.num_stages, min(5, target.shared_memory // (2 * step))), split=1
    )


def weight(shape: Shape, target: Target) -> Config:
    """Configures a weight's gradient.

    A group's rows are one long loop, so only narrow blocks fill the GPU.
    """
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


def weight_through_registers(shape: Shape, target: Target) -> Config:
    """Configures a weight's gradient whose tiles of x are changed before the MMA, as by dropout."""
    config = weight(shape, target)
    if shape.itemsize == 4:
        return config
    if config.block_size_m == 128:
        return synchronous(config._replace(block_size_m=16, num_stages=9))
    m, k = min(config.block_size_m, 32), min(config.block_size_k, 64)
    return synchronous(config._replace(block_size_m=m, block_size_k=k))


def embedding(itemsize: int) -> Config:
    """Configures an embedding's gradient.

    Its steps are skipped, not pipelined, and two warps keep them so.
    """
    return Config(64, 16, 128, 1, 2, 1, 1) if itemsize == 2 else Config(32, 16, 128, 1, 4, 1, 1)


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


def activation_gradient(inner_size: int) -> Config:
    """Configures the pass over the experts' activations. A thread takes eight units of one row at a time."""
    width = power_of_two(inner_size, 16, 256)
    return Config(block_size_m=1024 // width, block_size_n=width, num_warps=4, num_stages=1)
