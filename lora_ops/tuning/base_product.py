"""Tiles for our own base product in `linear`, and whether the BLAS library's would be faster.

It runs on Hopper only, in 16 bits. The rates are an H200's; only their ratios matter.
"""

from lora_ops.tuning.arithmetic import cdiv
from lora_ops.tuning.configs import Config, Shape, Target

MOST_ROWS = 256

_MEMORY_BYTES_PER_US = 4.2e6
_PLANE_BYTES_PER_US = 1.5e6
_BLAS_OPERATIONS_PER_US = 7e8
_PLAIN_LAUNCHES_US = 7.0
# Of one multiprocessor.
_LOADED_BYTES_PER_US = 1.05e5
_OPERATIONS_PER_US = 6e6


def tiles(shape: Shape, target: Target) -> Config | None:
    if shape.rows > MOST_ROWS:
        return None
    return _streaming(shape, target) if shape.rows <= 64 else _in_one_wave(shape, target)


def usual(shape: Shape) -> Config:
    """For a table or a search that wants our product where `tiles` would not choose it."""
    return Config(min(shape.rows, 128), 128, 64, 1, 4, 4, 1)


def wastes_too_much(shape: Shape) -> bool:
    """Whether the plain method wins at this exact T, though ours does at the next power of two.

    Ours takes as long at both, while the BLAS library saves the arithmetic of the absent rows.
    """
    return shape.rows <= MOST_ROWS and _blas_us(shape.rounded()) - _blas_us(shape) > _PLAIN_LAUNCHES_US


def _reading_us(shape: Shape) -> float:
    return 2 * shape.inputs * sum(shape.widths) / _MEMORY_BYTES_PER_US


def _blas_us(shape: Shape) -> float:
    operations = 2 * shape.rows * shape.inputs * sum(shape.widths)
    return max(_reading_us(shape), operations / _BLAS_OPERATIONS_PER_US)


def _streaming(shape: Shape, target: Target) -> Config:
    """Reading the weight is all that takes time. About two programs to a multiprocessor do that best.

    The stages leave shared memory for one program more, so that shrink runs beside them.
    """
    m, multiprocessors = shape.rows, target.multiprocessors
    blocks = cdiv(sum(shape.widths), 64)
    if m == 64 and 2 / 3 < blocks / multiprocessors < 7 / 8:
        return Config(m, 64, 128, 1, 4, 6, 1)  # shrink has multiprocessors to itself
    split = max(1, min(2 * multiprocessors // blocks, 8, shape.inputs // (512 if m == 64 else 640)))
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


def _in_one_wave(shape: Shape, target: Target) -> Config | None:
    """Arithmetic counts too, so a half-empty wave of programs can cost more than the launch that it saves."""
    rows, inputs, width, multiprocessors = shape.rows, shape.inputs, sum(shape.widths), target.multiprocessors
    best, least = None, _blas_us(shape) + _PLAIN_LAUNCHES_US
    for m, n, k, stages in ((64, 64, 128, 6), (128, 64, 128, 4), (256, 128, 64, 4), (128, 128, 64, 6)):
        blocks = cdiv(rows, m) * cdiv(width, n)
        for split in sorted({1, max(1, min(8, multiprocessors // blocks, inputs // 512))}):
            turns, free = cdiv(blocks * split, multiprocessors), -blocks * split % multiprocessors
            if m > rows or (turns > 1 and n == 64) or (m == 256 and (split > 1 or free < 12)):
                continue
            candidate = Config(m, n, k, 1, 8 if m == 256 else 4, stages, split)
            if turns > 1 and m == 128:
                candidate, turns = candidate._replace(num_stages=3), 2 * cdiv(turns, 2)
            elif n == 64 and free < 12 and inputs <= 1024 * split:
                candidate = candidate._replace(block_size_k=64)  # too brief for shrink to wait its turn
            step = max(2 * (m + n) / _LOADED_BYTES_PER_US, 2 * m * n / _OPERATIONS_PER_US)
            time = max(_reading_us(shape), turns * inputs / split * step)
            if split > 1:
                time += 4 * split * rows * width / _PLANE_BYTES_PER_US
            if time < least:
                best, least = candidate, time
    return best
