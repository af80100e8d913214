"""The loader's part in the expand. A stage holds four chunks side by side, as if they were a step of K.

Its hidden is zero in the rows that lack a chunk's adapter, but a zero times a NaN would reach them. So a
stage's B is checked once it has landed. What is not finite is taken out, and its owners' hidden becomes NaN.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from lora_ops.kernels.bundles import LoraB, Routing
from lora_ops.kernels.gemm.persistent.chunks import (
    NO_ADAPTER,
    Chunk,
    Tile,
    by_column,
    elements_of_b,
    first_chunk,
    slots_of,
    take_stage,
    unpacked,
)
from lora_ops.kernels.gemm.persistent.hidden import ANY_RANK, scaled_at
from lora_ops.kernels.gemm.persistent.ring import (
    CHUNK_RANKS,
    CHUNKS,
    IN_ROWS,
    IS_LAST,
    ONE_TO_A_THREAD,
    STAGE_RANKS,
    TILE_ROWS,
    Problem,
    Ring,
    Schedule,
    async_load,
    await_stage,
    barrier,
    in_16_bits,
    is_column_major,
    reinterpret,
    stage_of,
)
from lora_ops.kernels.lora.epilogue import is_not_finite, scaled_b, split_scale
from lora_ops.kernels.routing.tiles import in_runs, load_slot

# B is handled in blocks of so many columns of y.
_BLOCK = gl.constexpr(64)
_NO_STAGE = gl.constexpr(-1)
_BFLOAT16_FMA = gl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")
_FLOAT16_FMA = gl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")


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


@gluon.constexpr_function
def _block_layout(b_strides: tuple[tuple[int, ...], ...], rank: int) -> gl.BlockedLayout:
    """Gives each thread runs of 16 bytes of B, all in one chunk, and neighbouring threads adjacent runs."""
    if is_column_major(b_strides):
        return gl.BlockedLayout([8, 4], [8, 4], [1, 4], [0, 1])
    runs = 2 if rank <= 16 else 4 if rank <= 32 else 8
    return gl.BlockedLayout([1, 8], [32 // runs, runs], [runs // 2, 8 // runs], [1, 0])


@gluon.jit
def _is_owner(key: gl.tensor, expand: Expand) -> gl.tensor:
    """Tells for each row and each column of a stage whether the row has the column's adapter."""
    m, slot, _rank = unpacked(key, expand.routing)
    if expand.routing.blend == 1:
        return expand.slots == slot
    else:
        return slots_of(expand.rows, m, expand.routing, expand.schedule) == slot


@gluon.jit
def _copy_runs(
    place: gl.shared_memory_descriptor,
    origin: gl.tensor,
    offsets: gl.tensor,
    is_row: gl.tensor,
    is_rank: gl.tensor,
    DOWNWARDS: gl.constexpr,
) -> None:
    """Starts to copy a tile that consists of aligned runs of 16 bytes, which the compiler cannot tell."""
    DOWN: gl.constexpr = 8 if DOWNWARDS else 1
    ACROSS: gl.constexpr = 8 // DOWN
    pointers = gl.max_contiguous(gl.multiple_of(origin + offsets, [2 * DOWN, 2 * ACROSS]), [DOWN, ACROSS])
    async_load(place, pointers, gl.max_constancy(is_row & is_rank, [DOWN, ACROSS]))


@gluon.jit
def _copy_hidden(place: gl.shared_memory_descriptor, chunks: gl.tuple, expand: Expand) -> None:
    s, key, r = by_column(chunks, IN_ROWS)
    m, _slot, rank = unpacked(key, expand.routing)
    index = gl.arange(0, TILE_ROWS, gl.SliceLayout(1, IN_ROWS))[:, None]
    origin, offsets = scaled_at(
        expand.scaled, expand.tile.first_place, index, s, m, r, expand.b, expand.routing
    )
    _copy_runs(place, origin, offsets, _is_owner(key, expand), in_runs(r, rank, ANY_RANK), False)


@gluon.jit
def _copy_b(ring: Ring, stage: gl.tensor, chunks: gl.tuple, expand: Expand, BLOCKS: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = _block_layout(expand.b.strides, expand.b.rank)
    s, key, r = by_column(chunks, LAYOUT)
    _m, slot, rank = unpacked(key, expand.routing)
    index = gl.arange(0, _BLOCK, gl.SliceLayout(1, LAYOUT))[:, None]
    blocks = in_16_bits(ring.weight, _BLOCK, expand.b, True)
    first_column = gl.multiple_of(expand.tile.first_column, 64)
    for block in gl.static_range(BLOCKS):
        if block < BLOCKS // 2 or expand.tile.width == BLOCKS * _BLOCK:
            origin, offsets, is_column = elements_of_b(
                expand.b, (slot, s), first_column, block * _BLOCK + index, r, expand.problem
            )
            place, is_rank = blocks.index(stage * BLOCKS + block), in_runs(r, rank, expand.b.rank)
            if expand.problem.has_aligned_b:
                _copy_runs(place, origin, offsets, is_column, is_rank, is_column_major(expand.b.strides))
            else:
                place.store(gl.load(origin + offsets, mask=is_column & is_rank, other=0.0))
    if not expand.problem.has_aligned_b:
        hopper.fence_async_shared()


@gluon.jit
def _flags_of(chunks: gl.tuple, tile: Tile) -> gl.tensor:
    flags = 0
    for i in gl.static_range(CHUNKS):
        _s, key, _first_rank = chunks[i]
        flags += gl.where(key <= tile.last_upper_key, 1 << i, 0)
        flags += gl.where((key >= tile.first_lower_key) & (key != NO_ADAPTER), 1 << CHUNKS + i, 0)
    return flags


@gluon.jit
def _scale_b(ring: Ring, stage: gl.tensor, chunks: gl.tuple, expand: Expand, BLOCKS: gl.constexpr) -> None:
    """Applies B's part of the scale, which only float16 has."""
    LAYOUT: gl.constexpr = _block_layout(expand.b.strides, expand.b.rank)
    _m, slot, rank = unpacked(by_column(chunks, LAYOUT)[1], expand.routing)
    b_scale = split_scale(load_slot(expand.routing, slot, rank > 0, expand.b.rank)[0], gl.float16)[1]
    for block in range(stage * BLOCKS, stage * BLOCKS + expand.tile.width // _BLOCK):
        place = in_16_bits(ring.weight, _BLOCK, expand.b, True).index(block)
        place.store(scaled_b(place.load(LAYOUT), b_scale))
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def _is_finite(ring: Ring, stage: gl.tensor, expand: Expand, BLOCKS: gl.constexpr) -> gl.tensor:
    """Tells whether a stage's B is finite. It reads the memory as it lies, 16 bytes to a thread."""
    PIECES: gl.constexpr = _BLOCK * STAGE_RANKS // 2 // 512  # in a block, each of 512 pairs of values
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    SHAPE: gl.constexpr = [ring.ready.shape[0] * BLOCKS * PIECES, 512]
    pieces = reinterpret(ring.weight, gl.int32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    # Zero times a value is zero, or NaN.
    FMA: gl.constexpr = _FLOAT16_FMA if expand.scaled.dtype.element_ty == gl.float16 else _BFLOAT16_FMA
    zeros = gl.zeros([512], gl.int32, LAYOUT)
    total = zeros
    for block in range(stage * BLOCKS, stage * BLOCKS + expand.tile.width // _BLOCK, BLOCKS // 2):
        for piece in gl.static_range(PIECES * BLOCKS // 2):
            pairs = pieces.index(block * PIECES + piece).load(LAYOUT)
            total = gl.inline_asm_elementwise(FMA, "=r,r,r,r", [pairs, zeros, total], gl.int32, True, 1)
    return gl.max(total & 0x7FFF7FFF, 0) == 0


@gluon.jit
def _contain(ring: Ring, stage: gl.tensor, chunks: gl.tuple, expand: Expand, BLOCKS: gl.constexpr) -> None:
    """Zeroes the values of a stage's B that are not finite, and makes hidden NaN in the rows that use them.

    A copy may reach past an adapter's rank. What it finds there spoils no row.
    """
    _s, key, r = by_column(chunks, IN_ROWS)
    column = gl.arange(0, STAGE_RANKS, gl.SliceLayout(0, IN_ROWS))[None, :]
    chunk_bits = gl.where(r < unpacked(key, expand.routing)[2], 1 << column // CHUNK_RANKS, 0)
    spoiled = gl.to_tensor(0)
    for block in range(stage * BLOCKS, stage * BLOCKS + expand.tile.width // _BLOCK):
        place = in_16_bits(ring.weight, _BLOCK, expand.b, True).index(block)
        values = place.load(IN_ROWS)
        spoiled |= gl.reduce_or(gl.where(is_not_finite(values), chunk_bits, 0).reshape(values.numel), 0)
        place.store(gl.where(is_not_finite(values), gl.zeros_like(values), values))
    place = in_16_bits(ring.x, TILE_ROWS, expand.b, False).index(stage)
    values, is_spoiled = place.load(IN_ROWS), (chunk_bits & spoiled != 0) & _is_owner(key, expand)
    place.store(gl.where(is_spoiled, gl.full_like(values, float("nan")), values))
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def send_expand(
    ring: Ring, turn: gl.tensor, expand: Expand, first_row: gl.tensor, WIDTH: gl.constexpr
) -> gl.tensor:
    """Sends a tile's stages: at least one, which may be empty. Returns the next turn.

    One stage is checked while the copies of the next are on their way.
    """
    BLOCKS: gl.constexpr = WIDTH // _BLOCK
    upcoming, has_more = first_chunk(expand.tile), gl.to_tensor(True)
    # Triton would not carry `landing` round the loop if it began as `upcoming` itself.
    landing, landing_flags = Chunk(gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)), gl.to_tensor(_NO_STAGE)
    while has_more | (landing_flags != _NO_STAGE):
        leaving, leaving_flags = upcoming, gl.to_tensor(_NO_STAGE)
        if has_more:
            chunks, upcoming = take_stage(upcoming, expand.tile)
            has_more = upcoming.key != NO_ADAPTER
            leaving_flags = _flags_of(chunks, expand.tile) + gl.where(has_more, 0, IS_LAST)
            stage = await_stage(ring.empty, turn + (landing_flags != _NO_STAGE).to(gl.int32), 1)
            _copy_b(ring, stage, chunks, expand, BLOCKS)
            _copy_hidden(in_16_bits(ring.x, TILE_ROWS, expand.b, False).index(stage), chunks, expand)
        async_copy.commit_group()
        if landing_flags != _NO_STAGE:
            landed = stage_of(ring.ready, turn)
            ring.flags.index(landed).store(gl.full([1], landing_flags, gl.int32, ONE_TO_A_THREAD))
            ring.first_rows.index(landed).store(gl.full([1], first_row, gl.int32, ONE_TO_A_THREAD))
            async_copy.wait_group(1)
            barrier()
            if expand.routing.scaling is not None and expand.scaled.dtype.element_ty == gl.float16:
                _scale_b(ring, landed, take_stage(landing, expand.tile)[0], expand, BLOCKS)
            if not _is_finite(ring, landed, expand, BLOCKS):
                _contain(ring, landed, take_stage(landing, expand.tile)[0], expand, BLOCKS)
            mbarrier.arrive(ring.ready.index(landed))
            turn += 1
        landing, landing_flags = leaving, leaving_flags
    hopper.fence_async_shared()  # or Triton puts one in every step of K
    return turn
