"""Sorts all (token, expert) pairs into tiles of one expert, and lets a program open such a tile.

Few pairs are not sorted at all, since a launch would cost more than the adapters do. Tile i then starts at
pair i, and its programs find the expert's other pairs for themselves.

More take one launch, with a program for each expert. For P pairs it writes:

    order     P words: the pairs by expert, then by slot. Those with no expert are left out
    slots     P words: their slots, or L for no adapter
    members   P words of scratch
    tables    one for each tile height, of (first place, count and expert)

An expert's tiles start at a number that follows from its first place alone, so no program waits for another.
That leaves up to one empty tile between two experts.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from fake_impls import checks, layout
from lora_ops.core.arithmetic import power_of_two
from lora_ops.core.configs import Config
from lora_ops.core.expert_layer import Assignment
from lora_ops.kernels.bundles import constant
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.routing.counting_sort import (
    ENTRY_WORDS,
    HEIGHTS,
    LOWEST,
    bins_for,
    index_in_slot,
    load_slots,
)
from lora_ops.kernels.routing.experts import Pairs, collect, load_experts

MOST_UNSORTED = 128
_MOST_RANKED = tl.constexpr(256)  # at once, for each is compared with all
_COUNT_BITS, _COUNT_MASK = tl.constexpr(layout.COUNT_BITS), tl.constexpr((1 << layout.COUNT_BITS) - 1)


class Tiles(NamedTuple):
    """What the sort has written."""

    words: Any  # None if the pairs are not sorted
    experts: tl.constexpr
    map_size: tl.constexpr
    block: tl.constexpr  # covers the pairs if they are not sorted


class Blend(NamedTuple):
    """Several adapters for each token, or weighted ones. The pairs are sorted by a token's first slot."""

    weights: Any  # [T, M] or None
    slots_column_stride: Any
    row_stride: Any
    column_stride: Any
    size: tl.constexpr  # M, or 0 for no blend: Triton 3.6 cannot compare a tuple that holds None with None


class Tile(NamedTuple):
    """The rows of one tile, inside a kernel."""

    expert: tl.tensor
    count: tl.tensor
    start: tl.tensor
    pair: tl.tensor
    place: tl.tensor  # a pair's row in the scratch between the two GEMMs
    is_row: tl.tensor
    slot: tl.tensor  # as it was read: it may be out of range


class Sorted(NamedTuple):
    """The order of the pairs, as the first arguments of the shrinks and the GEMMs."""

    given: Pairs
    tiles: Tiles
    pairs: int
    num_slots: int
    blend: Blend

    @property
    def is_sorted(self) -> bool:
        return self.tiles.words is not None

    def tile_count(self, height: int) -> int:
        return min(self.pairs, self.pairs // height + self.tiles.experts.value)


@triton.jit
def experts_of(given: Pairs, tiles: Tiles, pair: tl.tensor, is_pair: tl.tensor) -> tl.tensor:
    """Loads each pair's local expert, or -1."""
    return load_experts((given.topk_ids, given.expert_map, tiles.experts, tiles.map_size), pair, is_pair, -1)


@triton.constexpr_function
def _level(height: int) -> int:
    return height.bit_length() - layout.TILE_HEIGHTS[0].bit_length()


@triton.jit
def _first_tile(place: tl.tensor, expert: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    return tl.minimum(place, place // HEIGHT + expert)


@triton.jit
def _table(tiles: Tiles, pairs: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    return tiles.words + 3 * pairs + LEVEL * ENTRY_WORDS * _first_tile(pairs, tiles.experts, LOWEST)


@triton.jit(do_not_specialize=["pairs", "num_slots"])
def sort_by_expert_kernel(
    given: Pairs,
    tiles: Tiles,
    pairs: tl.tensor,
    num_slots: tl.tensor,
    BINS: tl.constexpr,
    THREADS: tl.constexpr,
    LOADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
    expert, thread, members = tl.program_id(0), tl.arange(0, THREADS), tiles.words + 2 * pairs
    ids = given.topk_ids, given.expert_map, tiles.experts, tiles.map_size
    start, stop = collect(members, ids, pairs, tiles.experts, THREADS, LOADS, False)
    for level in tl.static_range(HEIGHTS):
        first_tile = _first_tile(start, expert, LOWEST * 2**level)
        # The last expert also empties the tiles that the pairs with no expert would have had.
        end = _first_tile(tl.where(expert == tiles.experts - 1, pairs, stop), expert + 1, LOWEST * 2**level)
        for first in range(first_tile, end, THREADS):
            tile = first + thread
            place = start + (tile - first_tile) * (LOWEST * 2**level)
            count = tl.minimum(tl.maximum(stop - place, 0), LOWEST * 2**level)
            entries = _table(tiles, pairs, level) + tile * ENTRY_WORDS
            tl.store(entries, place, mask=tile < end)
            tl.store(entries + 1, count + (expert << _COUNT_BITS), mask=tile < end)

    STEP: tl.constexpr = min(THREADS, _MOST_RANKED)
    index = tl.arange(0, STEP)
    totals = tl.zeros((BINS,), tl.int32)
    for first in range(start, stop, STEP):
        is_pair = first + index < stop
        pair = tl.load(members + first + index, mask=is_pair, other=0)
        slot = load_slots(given.slots, given.slots_stride, pair // given.top_k, is_pair, num_slots)
        totals += tl.histogram(slot, BINS, mask=is_pair)
    places = start + tl.cumsum(totals, 0) - totals
    for first in range(start, stop, STEP):
        is_pair = first + index < stop
        pair = tl.load(members + first + index, mask=is_pair, other=0)
        slot = load_slots(given.slots, given.slots_stride, pair // given.top_k, is_pair, num_slots)
        place = index_in_slot(slot, places)
        tl.store(tiles.words + place, pair, mask=is_pair)
        tl.store(tiles.words + pairs + place, slot, mask=is_pair)
        places += tl.histogram(slot, BINS, mask=is_pair)


def _blend(slots: torch.Tensor, weights: torch.Tensor | None) -> Blend:
    if slots.dim() == 1:
        if weights is None:
            return Blend(None, None, None, None, constant(0))
        return Blend(weights, 0, weights.stride(0), 0, constant(1))
    row_stride, column_stride = (0, 0) if weights is None else weights.stride()
    return Blend(weights, slots.stride(1), row_stride, column_stride, constant(slots.shape[1]))


def prepare_sort(builder: LauncherBuilder, assignment: Assignment) -> Sorted:
    """Adds the launch that sorts the pairs, unless they are few."""
    slots, topk_ids, expert_map, num_slots, experts, slot_weights = assignment
    blend = _blend(slots, slot_weights)
    pairs, map_size = topk_ids.numel(), 0 if expert_map is None else len(expert_map)
    given = Pairs(slots, slots.stride(0), topk_ids, expert_map, constant(topk_ids.shape[1]))
    # By the rounded T, as the configs are.
    block = power_of_two(len(slots), 1, checks.MAX_PAIRS) * topk_ids.shape[1]
    if block <= min(MOST_UNSORTED, experts):
        tiles = Tiles(None, *map(constant, (experts, map_size, power_of_two(block, 64, MOST_UNSORTED))))
        return Sorted(given, tiles, pairs, num_slots, blend)
    heights = layout.TILE_HEIGHTS
    length = 3 * pairs + len(heights) * layout.ENTRY_WORDS * min(pairs, pairs // heights[0] + experts)
    words = builder.empty(slots, (length,), torch.int32)
    tiles = Tiles(words, *map(constant, (experts, map_size, 0)))
    warps = power_of_two(block // 1024, 2, 8)
    builder.launch(
        sort_by_expert_kernel, experts, given, tiles, pairs, num_slots, bins_for(num_slots), 32 * warps,
        power_of_two(block // (128 * warps), 1, 8), builder.target.has_dependent_launch,
        config=Config(num_warps=warps),
    )  # fmt: skip
    return Sorted(given, tiles, pairs, num_slots, blend)


@triton.jit
def load_entry(tiles: Tiles, pairs: tl.tensor, tile: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """Loads a sorted tile's expert, count and first place."""
    entry = _table(tiles, pairs, _level(HEIGHT)) + tile * ENTRY_WORDS
    tag = tl.load(entry + 1)
    return tag >> _COUNT_BITS, tag & _COUNT_MASK, tl.load(entry)


@triton.jit
def open_entry(tiles: Tiles, pairs: tl.tensor, entry: tl.tuple, HEIGHT: tl.constexpr) -> Tile:
    expert, count, start = entry
    index = tl.arange(0, HEIGHT)
    pair = tl.load(tiles.words + start + index, mask=index < count, other=0)
    slot = tl.load(tiles.words + pairs + start + index, mask=index < count, other=-1)
    return Tile(expert, count, start, pair, start + index, index < count, slot)


@triton.jit
def open_tile(given: Pairs, tiles: Tiles, pairs: tl.tensor, tile: tl.tensor, HEIGHT: tl.constexpr) -> Tile:
    if tiles.words is None:
        index, other = tl.arange(0, HEIGHT), tl.arange(0, tiles.block)
        expert = experts_of(given, tiles, tile, tile < pairs)
        is_same = (experts_of(given, tiles, other, other < pairs) == expert) & (expert >= 0)
        is_later = is_same & (other >= tile)
        is_first = tl.sum((is_same & (other < tile)).to(tl.int32)) % HEIGHT == 0
        number = tl.where(is_later, tl.cumsum(is_later.to(tl.int32), 0) - 1, -1)
        count = tl.where(is_first, tl.minimum(tl.max(number) + 1, HEIGHT), 0)
        pair = tl.max(tl.where(number[None, :] == index[:, None], other[None, :], 0), 1)
        token = (pair // given.top_k).to(tl.int64)
        slot = tl.load(given.slots + token * given.slots_stride, mask=index < count, other=-1)
        return Tile(expert, count, tile, pair, pair, index < count, slot)
    else:
        return open_entry(tiles, pairs, load_entry(tiles, pairs, tile, HEIGHT), HEIGHT)


@triton.jit
def load_blend(given: Pairs, blend: Blend, tile: Tile, part: tl.tensor) -> tl.tuple:
    """Loads each row's slot at this place along M, or -1 if its weight is 0, and that weight."""
    token, part = (tile.pair // given.top_k).to(tl.int64), tl.cast(part, tl.int64)
    pointers = given.slots + token * given.slots_stride + part * blend.slots_column_stride
    slot, weight = tl.load(pointers, mask=tile.is_row, other=-1), tl.full(token.shape, 1, tl.float32)
    if blend.weights is not None:
        weights = blend.weights + token * blend.row_stride + part * blend.column_stride
        weight = tl.load(weights, mask=tile.is_row, other=0.0)
    return tl.where(weight != 0, slot, -1), weight
