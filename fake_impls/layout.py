"""Where things are in a routing, for T rows and L slots.

    order     a word for each row: the row numbers, with the rows of each group together
    tables    one per tile height, of (start, tag): a tile is the rows order[start : start + count]
    padding   zeros
    adapters  in a dense routing only, one word: how many slots have rows
    slots     in a dense routing only, its last T words: each row's slot, or L for no adapter

The order within a group is the same on every run. In a dense routing it is ascending, and the rows with no
adapter come last.
A tile holds rows of one group. Its tag packs its count, its slot (-1 for no adapter) and its expert.
A table lists the adapters' tiles by expert, then by slot; then the tiles without an adapter; then
zeros, which read as empty tiles.

A routing's shape says what it is, and `describe` reads that:

    dense            [words]          the groups are the slots
    experts          [top_k, words]   a row is a (token, expert) pair, and a group is a (slot, expert)
    fixed capacity   [1, L, words]    a dense routing that also serves any call on its first rows
    weighted         [1 + has experts, 1 + has M, top_k, M, words]

A fixed capacity is for an engine whose graphs hold the routing's address, whatever the size of the batch.

A weighted routing starts as a dense one, or one with experts, in which each of a blend's M adapters is a row.
Then come each of those rows' slot, or -1, and the bits of its weight. A top_k or M that it lacks is 1.
A dense one with M above 1 ends with the numbers of the T blends, sorted by their first two slots.
"""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

_Ints = TypeVar("_Ints", int, Tensor)

TILE_HEIGHTS = (16, 32, 64, 128)
ENTRY_WORDS = 2

COUNT_BITS = 8
SLOT_BITS = 11
EXPERT_BITS = 10

# Lengths are linear in T, which tracing handles without guards. The dense tables need 8 words a slot;
# a larger prime keeps a wrong T and a wrong L from cancelling out at the round sizes people use.
ROW_WORDS = 3
SLOT_WORDS = 67
# Every pair can be a tile of its own.
PAIR_WORDS = 1 + ENTRY_WORDS * len(TILE_HEIGHTS)
# A row of a weighted routing needs up to PAIR_WORDS + 3. The first two sizes must divide it.
_WEIGHTED_WORDS = 12
_WEIGHTED_SLOT_ROWS = 11


def tag(count: _Ints, slot: _Ints, expert: _Ints) -> _Ints:
    return count + ((slot + 1) << COUNT_BITS) + (expert << (COUNT_BITS + SLOT_BITS))


def untag(word: _Ints) -> tuple[_Ints, _Ints, _Ints]:
    """Unpacks a tag into its tile's count of rows, slot and expert."""
    slot, expert = word >> COUNT_BITS, word >> (COUNT_BITS + SLOT_BITS)
    return word % (1 << COUNT_BITS), slot % (1 << SLOT_BITS) - 1, expert % (1 << EXPERT_BITS)


def length(rows: int, num_slots: int) -> int:
    return ROW_WORDS * rows + SLOT_WORDS * (num_slots + 1)


def moe_shape(tokens: int, top_k: int, num_slots: int) -> tuple[int, int]:
    """Gives the shape of a routing with experts. L needs no room, and is added so that a mismatch shows."""
    return top_k, PAIR_WORDS * tokens + num_slots + 1


def fixed_shape(capacity: int, num_slots: int) -> tuple[int, int, int]:
    """Gives the shape of a fixed-capacity routing. Padded to a multiple of L, it may hold a few more rows."""
    return 1, num_slots, -(-length(capacity, num_slots) // num_slots)


def weighted_shape(tokens: int, top_k: int, blend: int, num_slots: int) -> tuple[int, ...]:
    """Gives the shape of a weighted routing.

    top_k is 0 if it is dense, and `blend` is M, or 0 for slots [T].
    """
    kind = 2 if top_k else 1, 2 if blend else 1
    words = _WEIGHTED_WORDS // (kind[0] * kind[1]) * (tokens + _WEIGHTED_SLOT_ROWS * (num_slots + 1))
    return *kind, top_k or 1, blend or 1, words


def weights_start(rows: int, num_slots: int) -> int:
    """Finds the word of a weighted routing at which the rows' slots end and their weights start."""
    return (PAIR_WORDS + 1) * rows + SLOT_WORDS * (num_slots + 1)


class Description(NamedTuple):
    capacity: int  # the rows, or pairs, that were routed, times M
    top_k: int  # 0 for a dense routing
    is_fixed: bool


def is_weighted(routing: Tensor) -> bool:
    return routing.dim() == 5


def blend_of(routing: Tensor) -> int:
    """Returns a routing's M, or 0 if its slots had one dimension."""
    return routing.shape[3] if is_weighted(routing) and routing.shape[1] == 2 else 0


def blend_in(slots: Tensor) -> int:
    return slots.shape[1] if slots.dim() == 2 else 0


def top_k_of(routing: Tensor) -> int:
    """Returns a routing's top_k, or 0 if it is dense."""
    if is_weighted(routing):
        return routing.shape[2] if routing.shape[0] == 2 else 0
    return routing.shape[0] if routing.dim() == 2 else 0


def is_fixed(routing: Tensor, num_slots: int) -> bool:
    return routing.dim() == 3 and routing.shape[:2] == (1, num_slots)


def describe(routing: Tensor, num_slots: int) -> Description:
    if is_weighted(routing):
        *kind, top_k, blend, words = routing.shape
        tokens = words // (_WEIGHTED_WORDS // (kind[0] * kind[1])) - _WEIGHTED_SLOT_ROWS * (num_slots + 1)
        return Description(tokens * top_k * blend, top_k_of(routing), False)
    if top_k := top_k_of(routing):
        tokens = (routing.shape[1] - moe_shape(0, top_k, num_slots)[1]) // PAIR_WORDS
        return Description(tokens * top_k, top_k, False)
    return Description((routing.numel() - length(0, num_slots)) // ROW_WORDS, 0, is_fixed(routing, num_slots))


def weights_of(routing: Tensor, num_slots: int) -> Tensor:
    """Views the weights in a weighted routing as float32 [rows, 1]."""
    rows = describe(routing, num_slots).capacity
    return routing.reshape(-1, 1).narrow(0, weights_start(rows, num_slots), rows).view(torch.float32)


def table(rows: int, num_slots: int, height: int, has_experts: bool) -> tuple[int, int]:
    """Finds the table of one tile height. Returns its first word and its number of entries."""
    start = rows
    for table_height in TILE_HEIGHTS:
        # Every slot, and the rows with none, may end in a partial tile.
        capacity = rows if has_experts else rows // table_height + num_slots + 1
        if table_height == height:
            break
        start += ENTRY_WORDS * capacity
    return start, capacity


def most_tiles(rows: int, groups: int, height: int) -> int:
    """Counts the most tiles that so many groups can fill. At worst, each group's first row opens one."""
    groups = min(rows, groups)
    return groups + (rows - groups) // height
