"""What the partitions share: the tiles' order, and the stages in shared memory."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from lora_ops import _compat
from lora_ops.kernels.bundles import KernelConfig, LoraB
from lora_ops.kernels.routing.tiles import tile_and_column

TILE_ROWS = gl.constexpr(128)
STORE_COLUMNS = gl.constexpr(64)
# A stage is 128 bytes deep. In the expand it holds up to four chunks, each of 16 ranks of one adapter.
CHUNKS, CHUNK_RANKS = gl.constexpr(4), gl.constexpr(16)
# Added to the number of chunks in a tile's last stage.
IS_LAST = gl.constexpr(8)
ONE_TO_A_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))

tma_load, tma_store, barrier, reinterpret = _compat.gluon_functions()


class Problem(NamedTuple):
    """The sizes, and the two cases that the input gradient needs."""

    in_features: gl.constexpr
    out_features: gl.constexpr
    is_transposed: gl.constexpr  # the weight is read as [K, N]
    sums_slices: gl.constexpr  # every slice of B spans all N columns


class Ring(NamedTuple):
    """A turn is one use of a stage."""

    x: gl.shared_memory_descriptor
    weight: gl.shared_memory_descriptor
    chunks: gl.shared_memory_descriptor  # how many each stage of the expand holds
    ready: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Schedule(NamedTuple):
    rows: gl.tensor
    whole_tiles: gl.tensor  # the later ones are half as wide
    tiles: gl.tensor


@triton.jit
def tile_origin(tile: tl.tensor, schedule: Schedule, N: tl.constexpr, config: KernelConfig) -> tl.tuple:
    """Its first row and column. The last rows' tiles overlap the ones before, as TMA is slow to overhang."""
    WIDTH: tl.constexpr = config.block_size_n
    halves = tl.maximum(tile - schedule.whole_tiles, 0)
    row_tiles = (schedule.rows + TILE_ROWS - 1) // TILE_ROWS
    i, j = tile_and_column(tile - (halves + 1) // 2, row_tiles, (N + WIDTH - 1) // WIDTH, config.group_size_m)
    first_row = tl.maximum(tl.minimum(i * TILE_ROWS, schedule.rows - TILE_ROWS), 0)
    return first_row, j * WIDTH + halves % 2 * (WIDTH // 2)


@gluon.constexpr_function
def is_column_major(b_strides: tuple[tuple[int, ...], ...]) -> bool:
    return all(strides[2] == 1 for strides in b_strides)


@gluon.constexpr_function
def _chunk_layout(transposed: bool) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128 if transposed else 2 * CHUNK_RANKS.value, 16, transposed=transposed)


@gluon.jit
def as_chunks(
    stages: gl.shared_memory_descriptor, ROWS: gl.constexpr, b: LoraB, IS_B: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The same memory as chunks of hidden or of B, of so many rows."""
    COUNT: gl.constexpr = stages.numel * stages.dtype.primitive_bitwidth // (16 * ROWS * CHUNK_RANKS)
    LAYOUT: gl.constexpr = _chunk_layout(IS_B and is_column_major(b.strides))
    return reinterpret(stages, b.pointers[0].dtype.element_ty, [COUNT, ROWS, CHUNK_RANKS], LAYOUT)


@gluon.jit
def await_stage(
    barriers: gl.shared_memory_descriptor, turn: gl.tensor, LAPS_AHEAD: gl.constexpr
) -> gl.tensor:
    """A turn's stage, once it is ready or empty. All start empty, so the loader is a lap ahead."""
    stage = turn % barriers.shape[0]
    mbarrier.wait(barriers.index(stage), (turn // barriers.shape[0] + LAPS_AHEAD) & 1)
    return stage
