"""Where things are in a routing, for T rows and L slots. Every back end writes the same words.

    order     T words: the row numbers, sorted by slot, then by row; rows without an adapter last
    tables    one per tile height, of (slot, start, stop): tile i is the rows order[start:stop]
    padding   zeros

A tile holds rows of one slot, or of none (slot -1). A table lists the adapters' tiles, then the
tiles without an adapter, then zeros, which read as empty tiles.
"""

TILE_HEIGHTS = (16, 32, 64, 128)
ENTRY_WORDS = 3

# The length is linear in T, which tracing handles without guards. The tables need 12 words a slot;
# a larger prime keeps a wrong T and a wrong L from cancelling out at the round sizes people use.
ROW_WORDS = 2
SLOT_WORDS = 67


def length(rows: int, num_slots: int) -> int:
    return ROW_WORDS * rows + SLOT_WORDS * (num_slots + 1)


def table_capacity(rows: int, num_slots: int, height: int) -> int:
    """The entries of one table: every slot, and the rows with none, may end in a partial tile."""
    return rows // height + num_slots + 1


def table_start(rows: int, num_slots: int, height: int) -> int:
    start = rows
    for lower in TILE_HEIGHTS[: TILE_HEIGHTS.index(height)]:
        start += ENTRY_WORDS * table_capacity(rows, num_slots, lower)
    return start


def most_tiles(rows: int, num_slots: int, height: int) -> int:
    """The most tiles that any assignment fills: at best each group's first row opens one."""
    groups = min(rows, num_slots + 1)
    return groups + (rows - groups) // height
