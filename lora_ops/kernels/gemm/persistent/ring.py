"""What the partitions share: the tiles' order, and the stages in shared memory.

A place is a position in the order in which the tiles take the rows. A turn counts the uses of stages.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from lora_ops import _compat
from lora_ops.kernels.bundles import KernelConfig, LoraB, Routing
from lora_ops.kernels.routing.tiles import rows_in_order, tile_and_column

TILE_ROWS = gl.constexpr(128)
STORE_COLUMNS = gl.constexpr(64)
# A stage is 128 bytes deep. In the expand it holds up to four chunks, each of 16 ranks of one adapter.
CHUNKS, CHUNK_RANKS, STAGE_RANKS = gl.constexpr(4), gl.constexpr(16), gl.constexpr(64)
# A chunk's flags have a bit for each half of the rows that needs it, and this one in a tile's last stage.
IS_LAST, FLAG_BITS = gl.constexpr(4), gl.constexpr(3)
# In place of a tile's first row, if its rows are not consecutive.
SCATTERED = gl.constexpr(-1)
ONE_TO_A_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# For a tile of 64 columns of 16 bits. Eight threads share a row, with 16 bytes each.
IN_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))

tma_load, tma_store, async_load, barrier, reinterpret = _compat.gluon_functions()


class Problem(NamedTuple):
    """The sizes, and what the operands' layouts allow."""

    in_features: gl.constexpr
    out_features: gl.constexpr
    is_transposed: gl.constexpr  # the weight is read as [K, N]
    sums_slices: gl.constexpr  # every slice of B spans all N columns, as in the input gradient
    can_gather: gl.constexpr  # x, so that the tiles can follow the routing's order
    has_aligned_b: gl.constexpr  # B can be copied 16 bytes at a time
    most_unsorted: gl.constexpr  # adapters in a batch whose rows stay as they are
    most_at_a_stride: gl.constexpr  # adapters in a batch whose tiles are not claimed


class Tiled(NamedTuple):
    """x or y, both for TMA and for gathering or scattering its rows."""

    tiles: Any  # TMA's descriptor
    pointer: Any


class Origin(NamedTuple):
    """Where a tile begins."""

    place: gl.tensor
    row: gl.tensor  # or SCATTERED
    column: gl.tensor


class Ring(NamedTuple):
    """The stages, and their barriers. A turn is one use of a stage."""

    x: gl.shared_memory_descriptor
    weight: gl.shared_memory_descriptor
    flags: gl.shared_memory_descriptor  # of each chunk in a stage of the expand
    notes: gl.tuple  # in a tile's last stage: each field of its Origin, and the program's next tile
    is_spoiled: gl.shared_memory_descriptor  # each half of the rows: a careful pass must then follow
    ready: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Schedule(NamedTuple):
    """The batch's sizes, and how many tiles there are."""

    rows: gl.tensor
    num_slots: gl.tensor
    whole_tiles: gl.tensor  # the later ones are half as wide
    tiles: gl.tensor


@triton.jit
def tile_origin(tile: tl.tensor, schedule: Schedule, N: tl.constexpr, config: KernelConfig) -> tl.tuple:
    """Returns a tile's first place in the order of the rows, and its first column.

    The last rows' tiles overlap the ones before, as TMA is slow to overhang.
    """
    WIDTH: tl.constexpr = config.block_size_n
    halves = tl.maximum(tile - schedule.whole_tiles, 0)
    row_tiles = (schedule.rows + TILE_ROWS - 1) // TILE_ROWS
    i, j = tile_and_column(tile - (halves + 1) // 2, row_tiles, (N + WIDTH - 1) // WIDTH, config.group_size_m)
    # Some rows have far more adapters than others. A turn for each wave deals them out to all programs.
    first = i // config.group_size_m * config.group_size_m
    height = tl.minimum(row_tiles - first, config.group_size_m)
    i = first + (i - first + j * height // tl.num_programs(0)) % height
    first_place = tl.maximum(tl.minimum(i * TILE_ROWS, schedule.rows - TILE_ROWS), 0)
    return first_place, j * WIDTH + halves % 2 * (WIDTH // 2)


@gluon.jit
def rows_at(place: gl.tensor, routing: Routing, schedule: Schedule, problem: Problem) -> gl.tensor:
    """Returns the row at each place. A batch that is shorter than a tile repeats its last."""
    place = gl.minimum(place, schedule.rows - 1)
    if problem.can_gather:
        return rows_in_order(routing, schedule.rows, schedule.num_slots, place, problem.most_unsorted)
    else:
        return place


@gluon.constexpr_function
def sums_layout(width: int, depth: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, depth])


@gluon.constexpr_function
def count_steps(in_features: int, depth: int) -> int:
    return -(-in_features // depth)


@gluon.constexpr_function
def is_column_major(b_strides: tuple[tuple[int, ...], ...]) -> bool:
    """Tells whether B's columns are adjacent in memory, as in the transpose of A."""
    return all(strides[2] == 1 for strides in b_strides)


@gluon.jit
def in_16_bits(
    stages: gl.shared_memory_descriptor, ROWS: gl.constexpr, b: LoraB, IS_B: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Views the stages as tiles of hidden or of B, each of ROWS rows or columns of y by 64 ranks."""
    COUNT: gl.constexpr = stages.numel * stages.dtype.primitive_bitwidth // (16 * ROWS * STAGE_RANKS)
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, transposed=IS_B and is_column_major(b.strides))
    return reinterpret(stages, b.pointers[0].dtype.element_ty, [COUNT, ROWS, STAGE_RANKS], LAYOUT)


@gluon.jit
def halves_of(values: gl.tensor) -> gl.tuple:
    """Splits a tile into its left and right half."""
    return values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def write_word(word: gl.shared_memory_descriptor, value: gl.tensor) -> None:
    word.store(gl.full([1], value, gl.int32, ONE_TO_A_THREAD))


@gluon.jit
def read_word(word: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.max(word.load(ONE_TO_A_THREAD), 0)


@gluon.jit
def await_stage(
    barriers: gl.shared_memory_descriptor, turn: gl.tensor, LAPS_AHEAD: gl.constexpr
) -> gl.tensor:
    """Returns a turn's stage, once it is ready or empty. All start empty, so the loader is a lap ahead."""
    stage, lap = stage_of(barriers, turn), (turn.to(gl.uint32) // barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(stage), (lap + LAPS_AHEAD) & 1)
    return stage


@gluon.jit
def stage_of(barriers: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.tensor:
    return (turn.to(gl.uint32) % barriers.shape[0]).to(gl.int32)
