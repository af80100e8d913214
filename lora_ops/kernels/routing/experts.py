"""Builds a routing for experts. Nothing here has a bin for each of the L * E groups.

Few pairs are sorted by one program. Many take two launches with a program for each expert: the first
finds the expert's pairs, sorts them by slot and lists their tiles, and the second joins those lists.
Neither uses atomics, so a routing is reproducible.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fake_impls import checks, layout
from lora_ops.core.arithmetic import power_of_two
from lora_ops.core.configs import Config
from lora_ops.kernels.bundles import constant
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.routing.counting_sort import (
    ENTRY_WORDS,
    HEIGHTS,
    bins_for,
    clear,
    closes_tile,
    load_slots,
    place_rows,
    tiles_in,
    write_entries,
)

MOST_SORTED = 256  # beyond, two launches are faster; beyond 1,024, the keys would overflow
_MAX_SLOTS = tl.constexpr(checks.MAX_SLOTS)
_NO_GROUP = tl.constexpr(checks.MAX_SLOTS * checks.MAX_EXPERTS)
# Of each list: for each height its adapters' tiles, then its other tiles; last, its first place.
_SUMMARY_FIELDS = tl.constexpr(2 * len(layout.TILE_HEIGHTS) + 1)
_SIZES = ["tokens", "num_slots", "num_experts", "map_size", "length"]


class Pairs(NamedTuple):
    """The caller's ids: each token's slot, and each (token, expert) pair's expert."""

    slots: Any
    slots_stride: Any
    topk_ids: Any
    expert_map: Any
    top_k: tl.constexpr


class Scratch(NamedTuple):
    members: Any  # the pairs, by list
    lists: Any  # laid out as the tables, but a list's entries begin at the number of its first place
    summaries: Any
    count: tl.constexpr  # of lists


@triton.jit
def load_experts(ids: tl.tuple, pair: tl.tensor, is_pair: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    """Loads each pair's local expert. A pair with none gets `otherwise`."""
    topk_ids, expert_map, num_experts, map_size = ids
    expert = tl.load(topk_ids + pair, mask=is_pair, other=-1)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, mask=(expert >= 0) & (expert < map_size), other=-1)
    return tl.where((expert >= 0) & (expert < num_experts), expert.to(tl.int32), otherwise)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=_SIZES)
def sort_pairs_kernel(
    routing: tl.tensor,
    given: Pairs,
    tokens: tl.tensor,
    num_slots: tl.tensor,
    num_experts: tl.tensor,
    map_size: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    pairs, place = tokens * given.top_k, tl.arange(0, BLOCK)
    is_pair = place < pairs
    slot = load_slots(given.slots, given.slots_stride, place // given.top_k, is_pair, num_slots)
    expert = load_experts((given.topk_ids, given.expert_map, num_experts, map_size), place, is_pair, -1)
    clear(routing, pairs, length, 4 * BLOCK)
    group = tl.where((slot < num_slots) & (expert >= 0), expert * _MAX_SLOTS + slot, _NO_GROUP)
    key = tl.sort(group * BLOCK + place)
    group = key // BLOCK
    tl.store(routing + place, key % BLOCK, mask=is_pair)

    is_first = group != tl.gather(group, tl.maximum(place - 1, 0), 0)
    is_last = (group != tl.gather(group, tl.minimum(place + 1, BLOCK - 1), 0)) | (place == pairs - 1)
    index = place - tl.associative_scan(tl.where(is_first, place, 0), 0, _larger)
    slot, expert = tl.where(group < _NO_GROUP, group % _MAX_SLOTS, -1), group % _NO_GROUP // _MAX_SLOTS
    # One scan counts the tiles of all heights, each in 16 bits.
    closed = tl.zeros((BLOCK,), tl.int64)
    for level in tl.static_range(HEIGHTS):
        closed += closes_tile(index, is_last, level).to(tl.int64) << (16 * level)
    closed = tl.cumsum(closed, 0) - closed
    tl.debug_barrier()  # other threads have cleared these words
    for level in tl.static_range(HEIGHTS):
        entry = level * pairs + ((closed >> (16 * level)) & 0xFFFF).to(tl.int32)
        closes = is_pair & closes_tile(index, is_last, level)
        write_entries(routing + pairs + entry * ENTRY_WORDS, closes, place, index, slot, expert, level)


@triton.jit
def _load_lists(
    ids: tl.tuple,
    first: tl.tensor,
    pairs: tl.tensor,
    LISTS: tl.constexpr,
    THREADS: tl.constexpr,
    ALL_PAIRS: tl.constexpr,
) -> tl.tensor:
    """Finds the lists that the pairs from `first` on go to, four pairs for each thread.

    With ALL_PAIRS, those with no expert are dealt round, since under expert parallelism they are most.
    """
    thread = tl.arange(0, THREADS)[:, None]
    pair = first + thread * 4 + tl.arange(0, 4)[None, :]
    return tl.where(
        pair < pairs, load_experts(ids, pair, pair < pairs, thread % LISTS if ALL_PAIRS else LISTS), LISTS
    )


@triton.jit
def collect(
    members: tl.tensor,
    ids: tl.tuple,
    pairs: tl.tensor,
    LISTS: tl.constexpr,
    THREADS: tl.constexpr,
    LOADS: tl.constexpr,
    ALL_PAIRS: tl.constexpr,
) -> tl.tuple:
    """Writes this program's pairs to members[start:stop], and returns those two.

    Every program reads every id, so an id must cost few instructions: a thread only notes its hits in the
    bits of one word, and then visits the few that are set.
    """
    this_list, earlier = tl.program_id(0), tl.zeros((THREADS, 4), tl.int32)
    for first in range(0, pairs, 4 * THREADS * LOADS):
        for load in tl.static_range(LOADS):
            earlier += (
                _load_lists(ids, first + 4 * THREADS * load, pairs, LISTS, THREADS, ALL_PAIRS) < this_list
            ).to(tl.int32)
    start = tl.sum(earlier)
    stop = start
    for first in range(0, pairs, 4 * THREADS * LOADS):
        bits = tl.zeros((THREADS, 4), tl.uint32)
        for load in tl.static_range(LOADS):
            is_hit = (
                _load_lists(ids, first + 4 * THREADS * load, pairs, LISTS, THREADS, ALL_PAIRS) == this_list
            )
            bits += is_hit.to(tl.uint32) << (4 * load)
        hits = tl.sum(bits << tl.arange(0, 4)[None, :].to(tl.uint32), 1)
        counts = tl.sum(bits * 0x11111111 >> 28, 1).to(tl.int32)  # the product adds up the eight nibbles
        places = stop + tl.cumsum(counts, 0) - counts
        stop += tl.sum(counts)
        for turn in range(tl.max(counts)):
            rest = hits & (hits - 1)
            # The exponent of a power of two is the number of its bit.
            lowest = ((hits - rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            pair = first + ((lowest >> 2) * THREADS + tl.arange(0, THREADS)) * 4 + (lowest & 3)
            tl.store(members + places + turn, pair, mask=turn < counts)
            hits = rest
    tl.debug_barrier()  # other threads read these members
    return start, stop


@triton.jit
def _load_members(
    members: tl.tensor,
    place: tl.tensor,
    stop: tl.tensor,
    ids: tl.tuple,
    given: Pairs,
    num_slots: tl.tensor,
) -> tl.tuple:
    """Loads pairs and their slots. A pair with no expert counts as having no slot."""
    pair = tl.load(members + place, mask=place < stop, other=0)
    slot = load_slots(given.slots, given.slots_stride, pair // given.top_k, place < stop, num_slots)
    return pair, tl.where(load_experts(ids, pair, place < stop, -1) >= 0, slot, num_slots)


@triton.jit(do_not_specialize=_SIZES)
def list_tiles_kernel(
    scratch: Scratch,
    routing: tl.tensor,
    given: Pairs,
    tokens: tl.tensor,
    num_slots: tl.tensor,
    num_experts: tl.tensor,
    map_size: tl.tensor,
    length: tl.tensor,
    BINS: tl.constexpr,
    THREADS: tl.constexpr,
    LOADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    LISTS: tl.constexpr = scratch.count
    members, lists, summaries = scratch.members, scratch.lists, scratch.summaries
    if PDL:
        gdc_launch_dependents()
    this_list, pairs = tl.program_id(0), tokens * given.top_k
    ids = given.topk_ids, given.expert_map, num_experts, map_size
    clear(routing, pairs, length, 4 * THREADS)
    start, stop = collect(members, ids, pairs, LISTS, THREADS, LOADS, True)
    totals = tl.zeros((BINS,), tl.int32)
    for first in range(start, stop, THREADS):
        place = first + tl.arange(0, THREADS)
        _pair, slot = _load_members(members, place, stop, ids, given, num_slots)
        totals += tl.histogram(slot, BINS, mask=place < stop)

    tables: tl.tuple = ()
    is_plain = tl.arange(0, BINS) == num_slots
    plain = tl.sum(tl.where(is_plain, totals, 0))
    for level in tl.static_range(HEIGHTS):
        tables += (lists + (level * pairs + start) * ENTRY_WORDS,)
        tl.store(
            summaries + 2 * level * LISTS + this_list, tl.sum(tl.where(is_plain, 0, tiles_in(totals, level)))
        )
        tl.store(summaries + (2 * level + 1) * LISTS + this_list, tiles_in(plain, level))
    tl.store(summaries + (_SUMMARY_FIELDS - 1) * LISTS + this_list, start)

    placed = tl.zeros((BINS,), tl.int32)
    for first in range(start, stop, THREADS):
        place = first + tl.arange(0, THREADS)
        pair, slot = _load_members(members, place, stop, ids, given, num_slots)
        placed = place_rows(
            routing, tables, pair, place < stop, slot, this_list, num_slots, start, placed, totals
        )


@triton.jit(do_not_specialize=["pairs"])
def join_lists_kernel(
    scratch: Scratch, routing: tl.tensor, pairs: tl.tensor, STEP: tl.constexpr, PDL: tl.constexpr
) -> None:
    """A program copies one list of one height: the adapters' tiles, then the others."""
    LISTS: tl.constexpr = scratch.count
    lists, summaries = scratch.lists, scratch.summaries
    if PDL:
        gdc_wait()
    this_list, level, other = tl.program_id(0) % LISTS, tl.program_id(0) // LISTS, tl.arange(0, LISTS)
    fields = summaries + 2 * level * LISTS
    adapted, plain = tl.load(fields + other), tl.load(fields + LISTS + other)
    list_adapted, list_plain = tl.load(fields + this_list), tl.load(fields + LISTS + this_list)
    start = tl.load(summaries + (_SUMMARY_FIELDS - 1) * LISTS + this_list)
    adapted_shift = tl.sum(tl.where(other < this_list, adapted, 0))
    plain_shift = tl.sum(adapted + tl.where(other < this_list, plain, 0)) - list_adapted
    words = (list_adapted + list_plain) * ENTRY_WORDS
    for first in range(0, words, STEP):
        word = first + tl.arange(0, STEP)
        entries = tl.load(lists + (level * pairs + start) * ENTRY_WORDS + word, mask=word < words)
        shift = tl.where(word < list_adapted * ENTRY_WORDS, adapted_shift, plain_shift)
        tl.store(routing + pairs + (level * pairs + shift) * ENTRY_WORDS + word, entries, mask=word < words)


def _warps(block: int) -> int:
    return block // 32 if block <= MOST_SORTED else power_of_two(block // 1024, 2, 8)


def prepare_route_moe(
    builder: LauncherBuilder,
    slots: Tensor,
    topk_ids: Tensor,
    num_slots: int,
    num_experts: int,
    expert_map: Tensor | None,
) -> Tensor:
    (tokens, top_k), pairs, target = topk_ids.shape, topk_ids.numel(), builder.target
    routing = builder.empty(slots, layout.moe_shape(tokens, top_k, num_slots), torch.int32)
    topk_ids, expert_map = builder.contiguous(topk_ids), builder.contiguous(expert_map)
    given = Pairs(slots, slots.stride(0), topk_ids, expert_map, constant(top_k))
    map_size = 0 if expert_map is None else len(expert_map)
    arguments = routing, given, tokens, num_slots, num_experts, map_size, routing.numel()
    block = power_of_two(pairs, 32, checks.MAX_PAIRS)
    warps = _warps(block)
    if pairs <= MOST_SORTED:
        builder.launch(sort_pairs_kernel, 1, *arguments, block, config=Config(num_warps=warps))
        return routing
    count = power_of_two(max(num_experts, target.multiprocessors // 2), 1, checks.MAX_EXPERTS)
    heights, pdl = len(layout.TILE_HEIGHTS), target.has_dependent_launch
    sizes = pairs, pairs * heights * layout.ENTRY_WORDS, count * _SUMMARY_FIELDS.value
    scratch = Scratch._make([*(builder.empty(routing, (size,)) for size in sizes), constant(count)])
    loads = power_of_two(block // (128 * warps), 1, 8)
    builder.launch(
        list_tiles_kernel, count, scratch, *arguments, bins_for(num_slots), 32 * warps, loads, pdl,
        config=Config(num_warps=warps),
    )  # fmt: skip
    builder.launch(
        join_lists_kernel, count * heights, scratch, routing, pairs, 64, pdl,
        config=Config(num_warps=1), starts_early=pdl,
    )  # fmt: skip
    return routing
