"""Makes a tile's hidden ready for the expand: summed over its partials, scaled, and in the tile's order.

The loader does this between the last steps of K, into scratch from which the stages are then plain copies.
Programs whose tiles share rows write the same values there, and each reads only what it has written too.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fake_impls import checks
from lora_ops.kernels.bundles import LoraB, Routing
from lora_ops.kernels.gemm.persistent.chunks import Tile, slots_of
from lora_ops.kernels.gemm.persistent.ring import CHUNK_RANKS, TILE_ROWS, Problem, Schedule, rows_at
from lora_ops.kernels.lora.epilogue import split_scale
from lora_ops.kernels.routing.tiles import in_runs, load_slot

# The scratch is padded, so unlike hidden and B it needs no mask at R.
ANY_RANK = gl.constexpr(checks.MAX_RANK)


class Hidden(NamedTuple):
    """What the shrink wrote, and the scratch."""

    partials: Any  # [split, S, rows * M, R], unscaled
    scaled: Any  # [the rows or a tile's, if that is more; S, M, R in whole chunks]
    split: gl.constexpr


@gluon.constexpr_function
def _piece_ranks(rank: int, split: int) -> int:
    """Returns how many ranks are done at a time, so that their partials fit in 32 registers."""
    return 32 if split == 1 and rank > 16 else 16 if split <= 2 else 8


@gluon.constexpr_function
def _piece_layout(rank: int, split: int) -> gl.BlockedLayout:
    """Gives a row's runs of 16 bytes to neighbouring threads.

    With a thread to a row, each access would touch 32 cache lines, and a piece would outlast the ring.
    """
    run = 8 if split == 1 else 4
    threads = _piece_ranks(rank, split) // run
    return gl.BlockedLayout([1, run], [32 // threads, threads], [4, 1], [1, 0])


@gluon.jit
def count_pieces(tile: Tile, hidden: Hidden, b: LoraB) -> gl.tensor:
    slices = tile.last_slice - tile.first_slice + 1
    return slices * gl.cdiv(tile.highest_rank, _piece_ranks(b.rank, hidden.split))


@gluon.jit
def load_scales(
    first_place: gl.tensor, hidden: Hidden, b: LoraB, routing: Routing, schedule: Schedule, problem: Problem
) -> gl.tuple:
    """Loads a tile's rows, and their scale and rank at each index in the blend."""
    LAYOUT: gl.constexpr = _piece_layout(b.rank, hidden.split)
    index = gl.arange(0, TILE_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    row = rows_at(first_place + index, routing, schedule, problem)
    adapters: gl.tuple = ()
    for m in gl.static_range(routing.blend):
        slot = slots_of(row, m, routing, schedule)
        adapters += (load_slot(routing, slot, (slot >= 0) & (slot < schedule.num_slots), b.rank),)
    return row, adapters


@gluon.jit
def scaled_at(
    scaled: gl.tensor,
    first_place: gl.tensor,
    index: gl.tensor,
    s: gl.tensor,
    m: gl.tensor,
    r: gl.tensor,
    b: LoraB,
    routing: Routing,
) -> gl.tuple:
    """Finds ranks in the scratch, `index` places after `first_place`, as pointers and offsets from them."""
    PADDED_RANK: gl.constexpr = (b.rank + CHUNK_RANKS - 1) // CHUNK_RANKS * CHUNK_RANKS
    STRIDE: gl.constexpr = len(b.pointers) * routing.blend * PADDED_RANK
    origin = scaled + first_place.to(gl.int64) * STRIDE + ((s * routing.blend + m) * PADDED_RANK + r)
    return origin, index * STRIDE


@gluon.jit
def scale_piece(
    piece: gl.tensor,
    tile: Tile,
    scales: gl.tuple,
    hidden: Hidden,
    b: LoraB,
    routing: Routing,
    rows: gl.tensor,
) -> None:
    """Writes a few ranks of one slice, with zeros from a row's rank to the end of its run.

    `scales` is from `load_scales`, and `rows` is T.
    """
    RANKS: gl.constexpr = _piece_ranks(b.rank, hidden.split)
    LAYOUT: gl.constexpr = _piece_layout(b.rank, hidden.split)
    row, adapters = scales
    slices, rows = tile.last_slice - tile.first_slice + 1, rows.to(gl.int64)
    s, index = tile.first_slice + piece % slices, gl.arange(0, TILE_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    r = piece // slices * RANKS + gl.arange(0, RANKS, gl.SliceLayout(0, LAYOUT))[None, :]
    partial_size = rows * (len(b.pointers) * routing.blend * b.rank)
    for m in gl.static_range(routing.blend):
        scale, rank = adapters[m]
        pointers = hidden.partials + ((s * rows + row) * routing.blend + m) * b.rank + r
        values = gl.load(pointers, mask=in_runs(r, rank, b.rank), other=0.0).to(gl.float32)
        for partial in gl.static_range(1, hidden.split):
            values += gl.load(pointers + partial * partial_size, mask=in_runs(r, rank, b.rank), other=0.0)
        if routing.scaling is not None:
            values *= split_scale(scale, hidden.scaled.dtype.element_ty)[0]
        origin, offsets = scaled_at(hidden.scaled, tile.first_place, index, s, m, r, b, routing)
        gl.store(origin + offsets, gl.where(r < rank, values, 0.0), mask=in_runs(r, rank, ANY_RANK))
