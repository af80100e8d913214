"""A cost model of the split-K GEMM against cuBLAS, which chooses its configs and where it serves."""

import math

from lora_ops import formats
from lora_ops.core.arithmetic import cdiv, power_of_two
from lora_ops.core.configs import Config
from lora_ops.core.shapes import Shape
from lora_ops.core.target import Target
from lora_ops.kernels.lora import heuristics

MOST_ROWS = 256

# An H200's rates. Only their ratios matter.
_MEMORY_BYTES_PER_US = 4.2e6
_PARTIAL_BYTES_PER_US = 1.5e6
_BLAS_OPERATIONS_PER_US = 7e8
_EXTRA_LAUNCH_US = 7.0
# Of one multiprocessor.
_LOADED_BYTES_PER_US = 1.05e5
_OPERATIONS_PER_US = 6e6


def row_blocks(rows: int, config: Config) -> int:
    """Counts the tiles along the rows: as many as the rounded T needs, if no tile is shortened."""
    return cdiv(power_of_two(rows, 1, 1 << 30), power_of_two(config.block_size_m, 1, MOST_ROWS))


def has_tail(shape: Shape) -> bool:
    """Tells whether this exact T takes one tile of 128 rows with a tail of 32 or 64."""
    return 128 < shape.rows <= 192


def tail_config(shape: Shape, target: Target) -> Config:
    """Configures the GEMM for such a T, in one wave if it can."""
    m, multiprocessors = cdiv(shape.rows, 32) * 32, target.multiprocessors
    blocks = cdiv(sum(shape.out_features), 64)
    if blocks <= multiprocessors:
        return Config(m, 64, 64, 1, 4, 6, max(1, min(multiprocessors // blocks, shape.in_features // 512, 8)))
    # With three stages of 160 rows, two programs share a multiprocessor.
    return Config(m, 128, 64, 1, 8, 5 if blocks <= 2 * multiprocessors else 3, 1)


def two_tails_config(shape: Shape, target: Target) -> Config | None:
    """Configures two tiles with tails for this exact T, where they fill the GPU and so beat their rivals.

    A multiprocessor takes one program of 192 rows, or two of 160.
    """
    programs_each = 2 * cdiv(sum(shape.out_features), 64) / target.multiprocessors
    if 256 < shape.rows <= 320 and 1.4 < programs_each <= 2:
        return Config(160, 64, 64, 1, 4, 4, 1)
    if 320 < shape.rows <= 384 and 0.8 < programs_each <= 1:
        return Config(192, 64, 64, 1, 4, 6, 1)
    return None


def is_wide(shape: Shape, target: Target) -> bool:
    """Tells whether the layer has more blocks of 128 outputs than the GPU has multiprocessors."""
    return sum(shape.out_features) > 128 * target.multiprocessors


def loses(shape: Shape, target: Target) -> bool:
    """Tells whether another GEMM wins at this exact T.

    cuBLAS skips the absent rows, which our tiles compute. Where that ends for a wide layer, Hopper's
    persistent GEMM wins, since it saves a long pass over y.
    """
    if shape.rows > 160 and is_wide(shape, target) and (has_tail(shape) or target.has_wgmma):
        return True
    return not has_tail(shape) and _blas_us(shape.rounded()) - _blas_us(shape) > _EXTRA_LAUNCH_US


def winning_config(shape: Shape, target: Target, is_unsplit: bool = False) -> Config | None:
    """Chooses a config, or None where cuBLAS and another launch are faster. Unsplit, it has no such rival."""
    if shape.rows > MOST_ROWS:
        return None
    if shape.quantization:
        # In bytes it is a 16-bit layer of half the inputs, and so it is in the time of its arithmetic.
        config = winning_config(
            shape._replace(in_features=cdiv(shape.in_features, 2), quantization=""), target, is_unsplit
        )
        if config is None or config.block_size_m == 256:  # with a second sum, it would spill registers
            return None
        if (config.block_size_m, config.block_size_n, config.num_stages) == (128, 128, 3):
            config = config._replace(block_size_n=64, num_stages=4)  # so that two programs still share an SM
        if (weight_format := formats.named(shape.quantization)).scales_inputs:
            return config._replace(
                block_size_k=weight_format.scale_block[1],
                num_stages=min(8, config.num_stages * config.block_size_k // 64),
            )
        return config._replace(block_size_k=2 * config.block_size_k)
    return (_streaming if shape.rows <= 64 else _in_one_wave)(shape, target, is_unsplit)


def is_one_wave(shape: Shape, target: Target) -> bool:
    """Tells whether a batch of up to 512 rows has at most one 128 x 128 tile for each multiprocessor."""
    tiles = cdiv(shape.rows, 128) * cdiv(sum(shape.out_features), 128)
    return shape.rows <= 512 and tiles <= target.multiprocessors


def _reading_us(shape: Shape) -> float:
    return 2 * shape.in_features * sum(shape.out_features) / _MEMORY_BYTES_PER_US


def _blas_us(shape: Shape) -> float:
    operations = 2 * shape.rows * shape.in_features * sum(shape.out_features)
    return max(_reading_us(shape), operations / _BLAS_OPERATIONS_PER_US)


def _streaming(shape: Shape, target: Target, is_unsplit: bool) -> Config:
    """Configures a GEMM that only waits for its weight. Two programs to a multiprocessor read it best.

    The stages leave shared memory for one program more, so that shrink runs beside them.
    """
    m, multiprocessors = shape.rows, target.multiprocessors
    blocks = cdiv(sum(shape.out_features), 64)
    if blocks < 7 / 8 * multiprocessors and (is_unsplit or (m == 64 and blocks > 2 / 3 * multiprocessors)):
        return Config(m, 64, 128, 1, 4, 6, 1)  # shrink has multiprocessors to itself
    most = 1 if is_unsplit else min(8, shape.in_features // (512 if m == 64 else 640))
    split = max(1, min(2 * multiprocessors // blocks, most))
    resident = cdiv(blocks * split, multiprocessors)
    if m < 64:
        k, stages = (128, 5 if m == 16 else 4) if resident == 1 else (128, 3) if resident <= 3 else (64, 4)
    elif resident == 1 or (resident == 2 and split == 1):
        k, stages = 128, 3
    elif resident == 5:
        return Config(m, 128, 64, 1, 4, 3, 1)
    else:
        k, stages = 64, 4 if resident <= 3 else 3
    return Config(m, 64, k, 1, 4, stages, split)


def _in_one_wave(shape: Shape, target: Target, is_unsplit: bool) -> Config | None:
    """Configures a GEMM whose arithmetic counts too.

    A half-empty wave can cost more than the launch it saves.
    """
    rows, in_features, out_features = shape.rows, shape.in_features, sum(shape.out_features)
    multiprocessors = target.multiprocessors
    best, least = None, math.inf if is_unsplit else _blas_us(shape) + _EXTRA_LAUNCH_US
    most = 1 if is_unsplit else min(8, in_features // 512)
    for m, n, k, stages in ((64, 64, 128, 6), (128, 64, 128, 4), (256, 128, 64, 4), (128, 128, 64, 6)):
        blocks = cdiv(rows, m) * cdiv(out_features, n)
        for split in sorted({1, max(1, min(multiprocessors // blocks, most))}):
            turns, free = cdiv(blocks * split, multiprocessors), -blocks * split % multiprocessors
            if m > rows or (turns > 1 and n == 64) or (m == 256 and (split > 1 or free < 12)):
                continue
            candidate = Config(m, n, k, 1, 8 if m == 256 else 4, stages, split)
            if turns > 1 and m == 128:
                candidate, turns = candidate._replace(num_stages=3), 2 * cdiv(turns, 2)
            elif n == 64 and free < 12 and in_features <= 1024 * split:
                candidate = candidate._replace(block_size_k=64)  # too brief for shrink to wait its turn
            step = max(2 * (m + n) / _LOADED_BYTES_PER_US, 2 * m * n / _OPERATIONS_PER_US)
            time = max(_reading_us(shape), turns * in_features / split * step)
            if split > 1:
                time += 4 * split * rows * out_features / _PARTIAL_BYTES_PER_US
            if time < least:
                best, least = candidate, time
    return best


def is_bound_by_memory(shape: Shape, target: Target) -> bool:
    """Tells where the GEMM serves without the cost model: where it, or its rival, only waits for the weight.

    For a quantised weight that rival first writes the values to scratch.
    """
    return shape.rows <= (128 if shape.quantization else 64)


def _weight_bits(shape: Shape) -> int:
    return 4 if formats.named(shape.quantization).is_packed else 8 if shape.quantization else 16


def stage_bytes(config: Config, shape: Shape, target: Target) -> int:
    """Counts the shared memory of one step's tiles."""
    x_bits = 8 if formats.named(shape.quantization).quantizes_x(shape.itemsize, target) else 16
    return (
        (config.block_size_m * x_bits + config.block_size_n * _weight_bits(shape)) * config.block_size_k // 8
    )


def streaming_config(shape: Shape, target: Target) -> Config:
    """Configures a GEMM that has no TMA, or that decodes its weight."""
    m, out_features, multiprocessors = min(shape.rows, 128), sum(shape.out_features), target.multiprocessors
    is_wide_layer = is_wide(shape, target)
    if not shape.quantization:
        if is_wide_layer:
            n, k, stages = 128, 128, 3
        elif m == 32 or (m > 32 and shape.in_features <= 8192):
            n, k, stages = 64, 64, 5
        else:
            n, k, stages = 64, 128, 4
    else:
        # Ampere's MMA would split a square tile's rows between its warps, which then decode the same values.
        is_square_slow = m >= 64 and not target.has_wgmma
        n, k = 128 if is_wide_layer or is_square_slow or (m == 16 and out_features >= 2048) else 64, 128
        stages = 3 if (m, n) in ((32, 128), (64, 64)) else 4
    blocks = cdiv(shape.rows, m) * cdiv(out_features, n)
    resident = 1 if m * n >= 64 * 128 else 2  # programs on a multiprocessor
    split = max(1, min(resident * multiprocessors // blocks, 8, shape.in_features // 512))
    config = Config(
        m, n, k, 1, 8 if m == 128 or (is_wide_layer and not shape.quantization) else 4, stages, split
    )
    # Ampere's MMA has one stage in registers.
    fitting = target.shared_memory // stage_bytes(config, shape, target) + (not target.has_wgmma)
    return config._replace(num_stages=min(stages, fitting))


def shrink_beside(base: Config, shape: Shape, target: Target) -> Config:
    """Configures the shrink in the GEMM's launch: split enough to end first, in the same shared memory."""
    n = power_of_two(heuristics.columns(shape), 16, 32)
    room = base.num_stages * stage_bytes(base, shape, target)
    k = 256 if 3 * (16 + n) * 256 * 2 <= room else 128
    # The sooner the GEMM ends, the more parts: with few outputs, and with a 4-bit weight and few rows.
    speed = 2 if formats.named(shape.quantization).is_packed and shape.rows < 64 else 1
    split = power_of_two(16384 * speed // sum(shape.out_features), 1, 8) * (
        2 if shape.rows >= 64 and shape.in_features > 8192 else 1
    )
    split = max(1, min(split, 8, shape.in_features // 512))
    return Config(16, n, k, 1, base.num_warps, 4, split, 4 * target.multiprocessors)
