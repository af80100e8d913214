"""How a program goes through the adapters of a tile, several side by side in one MMA.

A chunk is 16 ranks of one slot, which is the depth of one MMA instruction. So a row's sum is the same
whichever chunks lie beside its own, for they add exact zeros. Chunks are numbered by slot, then by rank, and
a tile's are found from its rows alone: neither L nor the unused part of R costs anything.
"""

import triton
import triton.language as tl

from fake_impls import checks
from lora_ops.kernels.bundles import Routing
from lora_ops.kernels.experts import heuristics
from lora_ops.kernels.routing.tiles import load_slot

CHUNK = tl.constexpr(heuristics.CHUNK)
_PER_SLOT = tl.constexpr(checks.MAX_RANK // CHUNK.value)
NO_CHUNK = tl.constexpr(checks.MAX_SLOTS * _PER_SLOT.value)


@triton.jit
def chunks_of(routing: Routing, slot: tl.tensor, num_slots: tl.tensor, RANK: tl.constexpr) -> tl.tuple:
    """Returns each row's slot, or -1 if it has no adapter, and the number of the chunk behind its last."""
    _scale, rank = load_slot(routing, slot, (slot >= 0) & (slot < num_slots), RANK)
    slots = tl.where(rank > 0, slot, -1).to(tl.int32)
    return slots, slots * _PER_SLOT + (rank + CHUNK - 1) // CHUNK


@triton.jit
def next_chunk(rows: tl.tuple, previous: tl.tensor) -> tl.tensor:
    """Finds the first chunk after `previous` that some row has, or NO_CHUNK. `rows` is from `chunks_of`."""
    slots, end = rows
    chunk = tl.maximum(slots * _PER_SLOT, previous + 1)
    return tl.min(tl.where(chunk < end, chunk, NO_CHUNK))


@triton.jit
def count_chunks(rows: tl.tuple) -> tl.tensor:
    count, chunk = 0, next_chunk(rows, -1)
    while chunk < NO_CHUNK:
        count, chunk = count + 1, next_chunk(rows, chunk)
    return count


@triton.jit
def take(rows: tl.tuple, upcoming: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Returns COUNT chunks from `upcoming` on, and the one after them."""
    taken: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        taken += (upcoming,)
        # Also past the last: if it is short of registers, ptxas 12.8 can give a reduction that stands under a
        # condition another one's predicate.
        upcoming = next_chunk(rows, upcoming)
    return taken, upcoming


@triton.jit
def slot_and_rank(chunk: tl.tensor) -> tl.tuple:
    """Returns a chunk's slot and first rank."""
    return chunk // _PER_SLOT, chunk % _PER_SLOT * CHUNK


@triton.jit
def spread(chunks: tl.tuple, COPIES: tl.constexpr) -> tl.tuple:
    """Lays chunks side by side, each COPIES times.

    Returns every column's slot and rank, and which are real.
    """
    column = tl.arange(0, len(chunks) * COPIES * CHUNK)
    chunk = tl.broadcast_to(chunks[0], column.shape)
    for i in tl.static_range(1, len(chunks)):
        chunk = tl.where(column // (COPIES * CHUNK) == i, chunks[i], chunk)
    slot, first = slot_and_rank(chunk)
    return slot, first + column % CHUNK, chunk < NO_CHUNK
