"""Sums and scales a tile's hidden where the shrink could not, as when it is split.

The loader does this between the last steps of K, into scratch from which the stages are then plain copies.
Programs whose tiles share rows write the same values there, and each reads only what it has written too.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fake_impls import checks
from lora_ops.kernels.bundles import LoraB, Routing
from lora_ops.kernels.gemm.persistent.chunks import Tile, slots_of
from lora_ops.kernels.gemm.persistent.ring import TILE_ROWS, Problem, Schedule, rows_at
from lora_ops.kernels.lora.epilogue import split_scale
from lora_ops.kernels.lora.matrices import interleaved_columns
from lora_ops.kernels.routing.tiles import in_runs, load_slot

# The scaled hidden has whole runs, so unlike the partials and B it needs no mask at R.
ANY_RANK = gl.constexpr(checks.MAX_RANK)


class Hidden(NamedTuple):
    """What the shrink wrote, and what the expand reads."""

    partials: Any  # [split, S, rows * M, R], unscaled; None if the shrink wrote `scaled`
    scaled: Any  # [S, rows * M, R in whole runs]
    split: gl.constexpr


class Piece(NamedTuple):
    """A few ranks of one slice, at one index in the blend."""

    partials: gl.tuple
    s: gl.tensor
    m: gl.tensor
    r: gl.tensor


@gluon.constexpr_function
def scaled_width(rank: int) -> int:
    """Returns the length of a row of the scaled hidden."""
    return interleaved_columns(1, rank)


@gluon.constexpr_function
def _piece_ranks(rank: int, split: int) -> int:
    """Returns how many ranks are done at a time, so that their partials fit in the registers."""
    return 32 if split == 1 and rank > 16 else 16 if split <= 4 else 8


@gluon.constexpr_function
def _piece_layout(rank: int, split: int) -> gl.BlockedLayout:
    """Gives a row's runs of 16 bytes to neighbouring threads.

    With a thread to a row, each access would touch 32 cache lines, and a piece would outlast the ring.
    """
    run = 8 if split == 1 else 4
    threads = _piece_ranks(rank, split) // run
    return gl.BlockedLayout([1, run], [32 // threads, threads], [4, 1], [1, 0])


@gluon.jit
def count_pieces(tile: Tile, hidden: Hidden, b: LoraB, routing: Routing) -> gl.tensor:
    return tile.slice_count * routing.blend * gl.cdiv(tile.highest_rank, _piece_ranks(b.rank, hidden.split))


@gluon.jit
def rows_of_pieces(
    first_place: gl.tensor, hidden: Hidden, b: LoraB, routing: Routing, schedule: Schedule, problem: Problem
) -> gl.tensor:
    index = gl.arange(0, TILE_ROWS, gl.SliceLayout(1, _piece_layout(b.rank, hidden.split)))[:, None]
    return rows_at(first_place + index, routing, schedule, problem)


@gluon.jit
def scaled_at(
    scaled: gl.tensor,
    row: gl.tensor,
    s: gl.tensor,
    m: gl.tensor,
    r: gl.tensor,
    b: LoraB,
    routing: Routing,
    rows: gl.tensor,
) -> gl.tuple:
    """Finds ranks in the scaled hidden of T `rows`, as pointers and each row's offset from them."""
    STRIDE: gl.constexpr = scaled_width(b.rank)
    start = scaled + ((s * rows.to(gl.int64) * routing.blend + m) * STRIDE + r)
    return start, row.to(gl.int64) * (routing.blend * STRIDE)


@gluon.jit
def load_piece(
    number: gl.tensor,
    row: gl.tensor,
    tile: Tile,
    hidden: Hidden,
    b: LoraB,
    routing: Routing,
    schedule: Schedule,
) -> Piece:
    """Starts to load a piece of the rows from `rows_of_pieces`. Nothing waits for it until it is used."""
    RANKS: gl.constexpr = _piece_ranks(b.rank, hidden.split)
    m, number = number % routing.blend, number // routing.blend
    s = tile.first_slice + number % tile.slice_count
    r = number // tile.slice_count * RANKS + gl.arange(0, RANKS, gl.SliceLayout(0, row.type.layout))[None, :]
    rows = schedule.rows.to(gl.int64)
    pointers = hidden.partials + ((s * rows + row) * routing.blend + m) * b.rank + r
    partial_size = rows * (len(b.pointers) * routing.blend * b.rank)
    partials: gl.tuple = ()
    for partial in gl.static_range(hidden.split):
        partials += (gl.load(pointers + partial * partial_size, mask=r < b.rank, cache_modifier=".cg"),)
    return Piece(partials, s, m, r)


@gluon.jit
def store_piece(
    piece: Piece, row: gl.tensor, hidden: Hidden, b: LoraB, routing: Routing, schedule: Schedule
) -> None:
    """Writes a piece to the scratch, with zeros from a row's rank to the end of its run."""
    slot = slots_of(row, piece.m, routing, schedule)
    scale, rank = load_slot(routing, slot, (slot >= 0) & (slot < schedule.num_slots), b.rank)
    values = piece.partials[0].to(gl.float32)
    for partial in gl.static_range(1, hidden.split):
        values += piece.partials[partial]
    if routing.scaling is not None:
        values *= split_scale(scale, hidden.scaled.dtype.element_ty)[0]
    start, offsets = scaled_at(hidden.scaled, row, piece.s, piece.m, piece.r, b, routing, schedule.rows)
    values = gl.where(piece.r < rank, values, 0.0)
    gl.store(start + offsets, values, mask=in_runs(piece.r, rank, ANY_RANK))
