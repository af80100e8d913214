"""The base product of a few rows, with shrink in the same launch.

With few rows the product is bound by reading the weight, and a launch of its own for shrink would
cost more than the adapters' bytes. So the first programs stream the weight through TMA, split along K
until every multiprocessor has some, and the remaining programs shrink beside them.

TMA takes much longer to fill a row beyond a tensor's end with zeros than to read one. So x is read as
two halves that overlap rather than overhang, and the first stores the rows that both have.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents
from triton.tools.tensor_descriptor import TensorDescriptor

from lora_ops.kernels.launch import launch
from lora_ops.kernels.schedule import UNSPECIALIZED
from lora_ops.kernels.shrink import prepare_shrink, shrink_lane
from lora_ops.ops.batch import Batch
from lora_ops.tuning.arithmetic import cdiv
from lora_ops.tuning.configs import Config, Plan


@triton.jit
def _base_tile(
    program: tl.tensor,
    partials: tl.tensor,
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    bias: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_BLOCKS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    HALF_M: tl.constexpr = x_tiles.block_shape[1]
    BLOCK_N: tl.constexpr = weight_tiles.block_shape[0]
    BLOCK_K: tl.constexpr = weight_tiles.block_shape[1]
    STEPS: tl.constexpr = (INPUTS + BLOCK_K - 1) // BLOCK_K
    first_row = program % ROW_BLOCKS * HALF_M  # in either half
    plane = program // ROW_BLOCKS % SPLIT
    first_column = program // (ROW_BLOCKS * SPLIT) * BLOCK_N
    # The weight takes the tall side of the matrix instruction, so a handful of rows wastes none of it.
    total = tl.zeros((BLOCK_N, 2 * HALF_M), tl.float32)
    for step in range(plane * STEPS // SPLIT, (plane + 1) * STEPS // SPLIT):
        weight_tile = weight_tiles.load([first_column, step * BLOCK_K])
        x_tile = x_tiles.load([0, first_row, step * BLOCK_K]).reshape(2 * HALF_M, BLOCK_K)
        total = tl.dot(weight_tile, x_tile.T, total)
    place, half_rows = tl.arange(0, 2 * HALF_M)[None, :], x_tiles.shape[1]
    half = place // HALF_M
    row = half * (rows - half_rows) + first_row + place % HALF_M
    column = first_column + tl.arange(0, BLOCK_N)[:, None]
    if bias is not None:
        total += tl.load(bias + column, mask=(column < WIDTH) & (plane == 0), other=0.0).to(tl.float32)
    is_own = (row >= half * half_rows) & (row < rows) & (column < WIDTH)
    tl.store(partials + (plane * rows + row).to(tl.int64) * WIDTH + column, total, mask=is_own)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def project_kernel(
    partials: tl.tensor,
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    bias: tl.tensor,
    hidden: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    a: tl.tuple,
    routing: tl.tensor,
    scaling: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    num_slots: tl.tensor,
    table: tl.tensor,
    capacity: tl.tensor,
    lanes: tl.tensor,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    A_STRIDES: tl.constexpr,
    A_ALIGNED: tl.constexpr,
    SLOT_STRIDES: tl.constexpr,
    ZERO_FILL: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    BLOCKS: tl.constexpr,
    SPLIT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_BLOCKS: tl.constexpr,
    BASE_SPLIT: tl.constexpr,
    BASE_PROGRAMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
    program = tl.program_id(0)
    if program < BASE_PROGRAMS:
        _base_tile(
            program, partials, x_tiles, weight_tiles, bias, rows, INPUTS, WIDTH, ROW_BLOCKS, BASE_SPLIT
        )
    else:
        shrink_lane(
            program - BASE_PROGRAMS, hidden, x, x_strides, a, routing, scaling, ranks,
            rows, num_slots, table, capacity, lanes,
            INPUTS, RANK, EXPERTS, FAN_OUT, A_STRIDES, A_ALIGNED, SLOT_STRIDES, ZERO_FILL,
            BLOCK_SIZE_M, BLOCK_SIZE_N, BLOCK_SIZE_K, GROUP_SIZE_M, NUM_STAGES, BLOCKS, SPLIT,
        )  # fmt: skip


def suits_tma(matrix: Tensor) -> bool:
    """TMA reads rows that are contiguous, apart from each other, and aligned to 16 bytes."""
    row_stride, column_stride = matrix.stride()
    is_aligned = matrix.data_ptr() % 16 == 0 and row_stride * matrix.itemsize % 16 == 0
    return is_aligned and column_stride == 1 and row_stride >= matrix.shape[1] > 0


def _in_halves(x: Tensor, row_blocks: int, tiles: Config) -> TensorDescriptor:
    """x's first rows and its last, as many of each as half of the tiles hold. A tile takes from both.

    If x has no more rows than that, the stride between the halves is 0 and both are all of x.
    """
    (rows, inputs), stride, half_m = x.shape, x.stride(0), tiles.block_size_m // 2
    half_rows = min(rows, row_blocks * half_m)
    strides = [(rows - half_rows) * stride, stride, 1]
    return TensorDescriptor(x, [2, half_rows, inputs], strides, [2, half_m, tiles.block_size_k])


def launch_project(
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Sequence[Tensor],
    batch: Batch,
    plan: Plan,
    pdl: bool,
    kept: bool,
) -> tuple[Tensor, Tensor | None]:
    """Returns the planes of hidden, and those of the base product unless it went straight to y."""
    (rows, width), tiles = y.shape, plan.joint
    shrink_programs, arguments, constants = prepare_shrink(
        x, a, batch, plan.shrink, standalone=False, kept=kept
    )
    partials = None if tiles.split == 1 else y.new_empty((tiles.split, rows, width), dtype=torch.float32)
    # It is a constant of the kernel, so it may change only where the tiles do.
    row_blocks = cdiv(1 << (rows - 1).bit_length(), tiles.block_size_m)
    base_programs = row_blocks * tiles.split * cdiv(width, tiles.block_size_n)
    launch(
        project_kernel, base_programs + shrink_programs, y if partials is None else partials,
        _in_halves(x, row_blocks, tiles),
        TensorDescriptor.from_tensor(weight, [tiles.block_size_n, tiles.block_size_k]),
        bias, *arguments, **constants,
        WIDTH=width, ROW_BLOCKS=row_blocks, BASE_SPLIT=tiles.split, BASE_PROGRAMS=base_programs,
        PDL=pdl, num_warps=tiles.num_warps, num_stages=tiles.num_stages,
    )  # fmt: skip
    return arguments[0], partials
