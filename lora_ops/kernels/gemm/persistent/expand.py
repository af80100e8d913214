"""The loader's part in the expand. A stage holds four chunks side by side, as if they were a step of K.

Its hidden is zero in the rows that lack a chunk's adapter, but a zero times a NaN would reach them. So in a
careful pass, what is not finite is taken out of B once it has landed, and its owners' hidden becomes NaN.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from lora_ops.kernels.bundles import LoraB, Routing
from lora_ops.kernels.gemm.persistent.chunks import (
    Chunks,
    Columns,
    Tile,
    by_column,
    chunks_of,
    count_stages,
    elements_of_b,
    halves_with,
    slots_of,
)
from lora_ops.kernels.gemm.persistent.claims import Claims, next_tile
from lora_ops.kernels.gemm.persistent.hidden import ANY_RANK, scaled_at
from lora_ops.kernels.gemm.persistent.ring import (
    CHUNK_RANKS,
    IN_ROWS,
    IS_LAST,
    STAGE_RANKS,
    TILE_ROWS,
    Origin,
    Problem,
    Ring,
    Schedule,
    async_load,
    await_stage,
    barrier,
    in_16_bits,
    is_column_major,
    stage_of,
    write_word,
)
from lora_ops.kernels.lora.epilogue import is_not_finite, scaled_b, split_scale
from lora_ops.kernels.routing.tiles import in_runs, load_slot

# B is handled in blocks of so many columns of y.
_BLOCK = gl.constexpr(64)


class Expand(NamedTuple):
    """All that the stages of one tile are made from. It holds constants, so no variable can hold it."""

    tile: Tile
    rows: gl.tensor  # the tile's, as one column of IN_ROWS
    slots: gl.tensor  # the first of their blends
    scaled: gl.tensor  # hidden
    b: LoraB
    routing: Routing
    schedule: Schedule
    problem: Problem


class Stage(NamedTuple):
    """One of a tile's stages of the expand."""

    chunks: Chunks
    index: gl.tensor  # in the ring


@gluon.constexpr_function
def _block_layout(b_strides: tuple[tuple[int, ...], ...]) -> gl.BlockedLayout:
    """Gives each thread runs of 16 bytes of B, all in one chunk, and neighbouring threads adjacent runs."""
    return gl.BlockedLayout([8, 4], [8, 4], [1, 4], [0, 1]) if is_column_major(b_strides) else IN_ROWS.value


@gluon.jit
def _is_owner(columns: Columns, expand: Expand) -> gl.tensor:
    """Tells for each row and each column of a stage whether the row has the column's adapter."""
    if expand.routing.blend == 1:
        return expand.slots == columns.slot
    else:
        return slots_of(expand.rows, columns.m, expand.routing, expand.schedule) == columns.slot


@gluon.jit
def _copy_runs(
    place: gl.shared_memory_descriptor,
    start: gl.tensor,
    offsets: gl.tensor,
    is_row: gl.tensor,
    is_rank: gl.tensor,
    DOWNWARDS: gl.constexpr,
) -> None:
    """Starts to copy a tile that consists of aligned runs of 16 bytes, which the compiler cannot tell."""
    DOWN: gl.constexpr = 8 if DOWNWARDS else 1
    ACROSS: gl.constexpr = 8 // DOWN
    pointers = gl.max_contiguous(gl.multiple_of(start + offsets, [2 * DOWN, 2 * ACROSS]), [DOWN, ACROSS])
    async_load(place, pointers, gl.max_constancy(is_row & is_rank, [DOWN, ACROSS]))


@gluon.jit
def _copy_hidden(ring: Ring, stage: Stage, expand: Expand) -> None:
    columns = by_column(stage.chunks, expand.tile, expand.b, IN_ROWS)
    m = 0 if expand.routing.blend == 1 else columns.m
    start, offsets = scaled_at(
        expand.scaled, expand.rows, columns.s, m, columns.r, expand.b, expand.routing, expand.schedule.rows
    )
    place = in_16_bits(ring.x, TILE_ROWS, expand.b, False).index(stage.index)
    _copy_runs(
        place, start, offsets, _is_owner(columns, expand), in_runs(columns.r, columns.rank, ANY_RANK), False
    )


@gluon.jit
def _copy_b(ring: Ring, stage: Stage, expand: Expand, BLOCKS: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = _block_layout(expand.b.strides)
    columns = by_column(stage.chunks, expand.tile, expand.b, LAYOUT)
    index = gl.arange(0, _BLOCK, gl.SliceLayout(1, LAYOUT))[:, None]
    blocks = in_16_bits(ring.weight, _BLOCK, expand.b, True)
    first_column = gl.multiple_of(expand.tile.first_column, 64)
    is_rank = in_runs(columns.r, columns.rank, expand.b.rank)
    for block in gl.static_range(BLOCKS):
        if block < BLOCKS // 2 or expand.tile.width == BLOCKS * _BLOCK:
            start, offsets, is_column = elements_of_b(
                expand.b, columns, first_column, block * _BLOCK + index, expand.problem
            )
            place = blocks.index(stage.index * BLOCKS + block)
            if expand.problem.has_aligned_b:
                _copy_runs(place, start, offsets, is_column, is_rank, is_column_major(expand.b.strides))
            else:
                place.store(gl.load(start + offsets, mask=is_column & is_rank, other=0.0))
    if not expand.problem.has_aligned_b:
        hopper.fence_async_shared()


@gluon.jit
def _scale_b(ring: Ring, stage: Stage, expand: Expand, BLOCKS: gl.constexpr) -> None:
    """Applies B's part of the scale, which only float16 has."""
    LAYOUT: gl.constexpr = _block_layout(expand.b.strides)
    columns = by_column(stage.chunks, expand.tile, expand.b, LAYOUT)
    scale = load_slot(expand.routing, columns.slot, columns.rank > 0, expand.b.rank)[0]
    for block in range(stage.index * BLOCKS, stage.index * BLOCKS + expand.tile.width // _BLOCK):
        place = in_16_bits(ring.weight, _BLOCK, expand.b, True).index(block)
        place.store(scaled_b(place.load(LAYOUT), split_scale(scale, gl.float16)[1]))
    barrier()


@gluon.jit
def _contain(ring: Ring, stage: Stage, expand: Expand, BLOCKS: gl.constexpr) -> None:
    """Zeroes the values of a stage's B that are not finite, and makes hidden NaN in the rows that use them.

    A copy may reach past an adapter's rank. What it finds there spoils no row.
    """
    columns = by_column(stage.chunks, expand.tile, expand.b, IN_ROWS)
    column = gl.arange(0, STAGE_RANKS, gl.SliceLayout(0, IN_ROWS))[None, :]
    chunk_bits = gl.where(columns.r < columns.rank, 1 << column // CHUNK_RANKS, 0)
    spoiled = gl.to_tensor(0)
    for block in range(stage.index * BLOCKS, stage.index * BLOCKS + expand.tile.width // _BLOCK):
        place = in_16_bits(ring.weight, _BLOCK, expand.b, True).index(block)
        values = place.load(IN_ROWS)
        spoiled |= gl.reduce_or(gl.where(is_not_finite(values), chunk_bits, 0).reshape(values.numel), 0)
        place.store(gl.where(is_not_finite(values), gl.zeros_like(values), values))
    place = in_16_bits(ring.x, TILE_ROWS, expand.b, False).index(stage.index)
    values, is_spoiled = place.load(IN_ROWS), (chunk_bits & spoiled != 0) & _is_owner(columns, expand)
    place.store(gl.where(is_spoiled, gl.full_like(values, float("nan")), values))


@gluon.jit
def send_expand(
    ring: Ring,
    turn: gl.tensor,
    expand: Expand,
    tile_number: gl.tensor,
    origin: Origin,
    claims: Claims,
    is_careful: gl.tensor,
    WIDTH: gl.constexpr,
) -> gl.tuple:
    """Sends a tile's stages: at least one, which may be empty. Returns the next turn and the next tile."""
    BLOCKS: gl.constexpr = WIDTH // _BLOCK
    SCALES_B: gl.constexpr = (
        expand.routing.scaling is not None and expand.scaled.dtype.element_ty == gl.float16
    )
    stages, following = gl.maximum(count_stages(expand.tile), 1), gl.to_tensor(0)
    # A stage that the loader edits is passed on one turn late, while the copies of the next are on their way.
    is_edited = is_careful | SCALES_B
    for number in range(stages + is_edited.to(gl.int32)):
        if number < stages:
            chunks = chunks_of(number, expand.tile, expand.b)
            stage = Stage(chunks, await_stage(ring.empty, turn + number, 1))
            _copy_b(ring, stage, expand, BLOCKS)
            _copy_hidden(ring, stage, expand)
            is_last = number == stages - 1
            ring.flags.index(stage.index).store(halves_with(chunks) + gl.where(is_last, IS_LAST, 0))
            if is_last:
                following = next_tile(tile_number, claims)
                notes = origin.place, origin.row, origin.column, following
                for i in gl.static_range(len(notes)):
                    write_word(ring.notes[i].index(stage.index), notes[i])
            if not is_edited:
                # As with a gathered x, the barrier alone orders the copies before the MMAs.
                async_copy.mbarrier_arrive(ring.ready.index(stage.index))
                barrier()
                mbarrier.arrive(ring.ready.index(stage.index))
        if is_edited:
            async_copy.commit_group()
            if number > 0:
                landed = Stage(
                    chunks_of(number - 1, expand.tile, expand.b), stage_of(ring.ready, turn + number - 1)
                )
                async_copy.wait_group(1)
                barrier()
                if SCALES_B:
                    _scale_b(ring, landed, expand, BLOCKS)
                if is_careful:
                    _contain(ring, landed, expand, BLOCKS)
                hopper.fence_async_shared()
                barrier()
                mbarrier.arrive(ring.ready.index(landed.index))
    hopper.fence_async_shared()  # or Triton puts one in every step of K
    return turn + stages, following
