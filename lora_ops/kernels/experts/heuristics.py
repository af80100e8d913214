"""Configs for the kernels of `moe`, from a rounded shape alone.

Each keeps the fields of `forced` that are not 0, and sizes the others to suit them.
"""

from fake_impls.weights import STEP
from lora_ops import formats
from lora_ops.core.arithmetic import cdiv, power_of_two
from lora_ops.core.configs import Config
from lora_ops.core.shapes import Shape
from lora_ops.core.target import Target

CHUNK = 16  # ranks of one slot, which is the depth of one MMA instruction
_MOST_SCRATCH = 1 << 30  # bytes, for a 4-bit weight of all experts in 16 bits


def rows_per_expert(shape: Shape) -> float:
    return shape.rows * shape.top_k / shape.experts


def for_any_batch(shape: Shape) -> Shape:
    """Returns the middling shape whose configs serve every T under batch invariance."""
    return shape._replace(rows=cdiv(32 * shape.experts, shape.top_k))


def _chunks(shape: Shape) -> int:
    return cdiv(shape.rank, CHUNK)


def unpacks_in_registers(itemsize: int, target: Target) -> bool:
    """Tells whether a 4-bit weight can be the MMA's left operand. That needs the PTX of Ampere."""
    return itemsize == 2 and target.has_async_copy


def is_unpacked_first(shape: Shape) -> bool:
    """Tells whether a 4-bit weight is unpacked into scratch, for a GEMM that then reads it as a plain one.

    That pays where an expert has so many rows that the GEMM would unpack each value several times.
    """
    scratch = shape.experts * sum(shape.out_features) * shape.in_features * shape.itemsize
    is_small = shape.itemsize == 2 and scratch <= _MOST_SCRATCH
    return (
        formats.named(shape.quantization).is_packed and is_small and rows_per_expert(shape.rounded()) >= 256
    )


def packed_gemm(shape: Shape, target: Target, forced: Config) -> Config:
    """Configures the GEMM for a 4-bit weight, whose steps are whole ones of its layout."""
    rows, width, is_swapped = (
        rows_per_expert(shape),
        sum(shape.out_features),
        unpacks_in_registers(shape.itemsize, target),
    )
    m = forced.block_size_m or (16 if rows <= 8 or shape.itemsize == 4 else 32 if rows <= 48 else 64)
    programs = min(shape.rows * shape.top_k, shape.experts) * cdiv(width, 128)
    widest = (
        32 if shape.itemsize == 4 else 128 if is_swapped and programs >= 4 * target.multiprocessors else 64
    )
    n = forced.block_size_n or power_of_two(width, 32, widest)
    k = max(STEP, forced.block_size_k) if is_swapped else STEP
    k = STEP if cdiv(shape.in_features, STEP) * STEP % k else k
    stages = max(1, min(4 if m == 16 else 3, target.shared_memory // (2 * (m * shape.itemsize + n) * k)))
    split = 1 if shape.itemsize == 4 or rows < 2 else 2
    # With this limit, three programs share an SM. A table or a scalar may change what it was made for.
    registers = forced.registers or (168 if (m, n) == (16, 128) and not any(forced) else 0)
    config = forced.over(Config(m, n, k, 1, 8 if m * n > 64 * 128 else 4, stages, split))
    return config._replace(block_size_k=k, registers=registers)


def gemm(shape: Shape, target: Target, forced: Config) -> Config:
    rows, width, weight_format = (
        rows_per_expert(shape),
        sum(shape.out_features),
        formats.named(shape.quantization),
    )
    itemsize = 1 if weight_format.quantizes_x(shape.itemsize, target) else shape.itemsize
    # Tall tiles pay only where TMA brings them straight to the MMA.
    is_native = target.has_tma and shape.itemsize == 2 and (itemsize == 1 or not weight_format.is_quantized)
    registers = 0
    if shape.itemsize == 4:
        m, n, k, stages = 16 if rows <= 16 else 32, 64, 32, 2
    elif rows <= 8:
        programs = min(shape.rows * shape.top_k, shape.experts) * cdiv(width, 128)
        m, n, k = 16, 128 if programs >= target.multiprocessors else 64, 128
        stages = 4 if itemsize == 1 else 3
    elif itemsize == 1 and (rows <= 48 or weight_format.scales_inputs):
        # With this limit, three programs share an SM. Block scales leave no registers for a taller tile.
        m, n, k, stages, registers = 64, 128, 128, 3, 168
    elif rows <= 64 or not is_native:
        m, n, k, stages, registers = 64, 128, 128 // itemsize, 3, 168 * is_native
    elif shape.in_features <= 1024:  # two programs share an SM, and one multiplies while the other stores
        m, n, k, stages = 128, 128, 128 // itemsize, 3
    else:
        m, n, k, stages = 128, 256, 128 // itemsize, 4
    m = forced.block_size_m or m
    n = forced.block_size_n or power_of_two(width, 32, n)
    k = forced.block_size_k or power_of_two(shape.in_features, 32, k)
    stages = max(1, min(stages, target.shared_memory // ((m + n) * k * itemsize)))
    warps = 8 if m * n > 128 * (128 if is_native and not weight_format.scales_inputs else 64) else 4
    split = 1 if shape.itemsize == 4 or rows < 2 or (m > 64 and rows > 256 and shape.rank <= CHUNK) else 2
    if is_native and 4 <= rows <= 64:  # a tile may well have an adapter for every few rows
        split = 4
    # A table or a scalar may change what the limit was made for. The depth of a block of scales does not.
    registers *= not any(forced._replace(block_size_k=0))
    return forced.over(Config(m, n, k, 1, warps, stages, split))._replace(
        registers=forced.registers or registers
    )


def shrink(shape: Shape, target: Target, forced: Config) -> Config:
    """Configures the shrink. `split` programs share a tile, each taking other adapters or ranks."""
    rows, slices = rows_per_expert(shape), len(shape.out_features)
    m = forced.block_size_m or (64 if rows > 48 and shape.itemsize == 2 else 16)
    n = forced.block_size_n or power_of_two(slices * CHUNK * _chunks(shape), 16, 32 if m == 16 else 64)
    depth = 32 if shape.itemsize == 4 else 64 if rows > 48 else 128 if rows >= 2 else 256
    most_stages = 4
    if formats.named(shape.quantization).is_packed and shape.itemsize == 2 and 2 <= rows <= 8:
        depth, most_stages = 256, 3  # so brief a GEMM hides little of the shrink
    k = forced.block_size_k or power_of_two(shape.in_features, 16, depth)
    stages = max(1, min(most_stages, target.shared_memory // ((m + n) * k * shape.itemsize)))
    adapters = 1 if shape.rows == 1 else 4 if 2 <= rows <= 48 else 2
    steps = cdiv(slices * CHUNK * _chunks(shape), n) * adapters
    return forced.over(Config(m, n, k, 1, 4, stages, min(steps, 8)))
