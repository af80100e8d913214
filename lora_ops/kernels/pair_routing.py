"""Builds a routing for experts. Nothing here has a bin for each of the L * E groups.

Few pairs are sorted by one program. Many take two launches with a program for each expert: the first
collects and counts the expert's pairs, and the second sorts them by slot, once it knows how many tiles
the experts before it fill. Neither uses atomics, so a routing is reproducible.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fake_impls import checks, layout
from lora_ops.kernels import device, tables
from lora_ops.kernels.tables import (
    ENTRY_WORDS,
    HEIGHTS,
    clear,
    closes_tile,
    load_slots,
    place_rows,
    tiles_in,
    write_entries,
)

# A group and a pair's number then fit one int32 key.
_MOST_SORTED = 1024
_MAX_SLOTS = tl.constexpr(checks.MAX_SLOTS)
_NO_GROUP = tl.constexpr(checks.MAX_SLOTS * checks.MAX_EXPERTS)
_SIZES = ["pairs", "num_slots", "num_experts", "map_size", "length"]


@triton.jit
def _load_experts(
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    pair: tl.tensor,
    is_pair: tl.tensor,
    num_experts: tl.tensor,
    map_size: tl.tensor,
) -> tl.tensor:
    """Each pair's local expert, or -1."""
    expert = tl.load(topk_ids + pair, mask=is_pair, other=-1)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, mask=(expert >= 0) & (expert < map_size), other=-1)
    return tl.where((expert >= 0) & (expert < num_experts), expert, -1).to(tl.int32)


@triton.jit
def _tables(pairs: tl.tensor) -> tl.tensor:
    return pairs + tl.arange(0, HEIGHTS)[:, None] * pairs * ENTRY_WORDS


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=_SIZES)
def sort_pairs_kernel(
    routing: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    pairs: tl.tensor,
    num_slots: tl.tensor,
    num_experts: tl.tensor,
    map_size: tl.tensor,
    length: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.arange(0, BLOCK)
    is_pair = place < pairs
    slot = load_slots(slots, stride, place // TOP_K, is_pair, num_slots)
    expert = _load_experts(topk_ids, expert_map, place, is_pair, num_experts, map_size)
    clear(routing, pairs, length, 4 * BLOCK)
    group = tl.where((slot < num_slots) & (expert >= 0), expert * _MAX_SLOTS + slot, _NO_GROUP)
    key = tl.sort(group * BLOCK + place)
    group = key // BLOCK
    tl.store(routing + place, key % BLOCK, mask=is_pair)

    is_first = group != tl.gather(group, tl.maximum(place - 1, 0), 0)
    is_last = (group != tl.gather(group, tl.minimum(place + 1, BLOCK - 1), 0)) | (place == pairs - 1)
    index = place - tl.associative_scan(tl.where(is_first, place, 0), 0, _larger)
    closes = closes_tile(index, is_last, is_pair)
    entries = routing + _tables(pairs) + (tl.cumsum(closes.to(tl.int32), 1) - 1) * ENTRY_WORDS
    slot = tl.where(group < _NO_GROUP, group % _MAX_SLOTS, -1)
    tl.debug_barrier()  # other threads have cleared these words
    write_entries(entries, closes, place, index, slot, group % _NO_GROUP // _MAX_SLOTS)


@triton.jit
def _load_buckets(
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    first: tl.tensor,
    pairs: tl.tensor,
    num_experts: tl.tensor,
    map_size: tl.tensor,
    EXPERTS: tl.constexpr,
    SCAN: tl.constexpr,
) -> tl.tuple:
    """The pairs from `first`, and the program that takes each. Those with no expert are dealt round."""
    pair = first + tl.arange(0, SCAN)
    if first + SCAN <= pairs:  # a mask that ends anywhere would split the vector loads
        expert = _load_experts(topk_ids, expert_map, pair, first >= 0, num_experts, map_size)
    else:
        expert = _load_experts(topk_ids, expert_map, pair, pair < pairs, num_experts, map_size)
    dealt = pair % EXPERTS
    bucket = tl.where(expert >= 0, expert, tl.where(dealt < num_experts, dealt, dealt - num_experts))
    return tl.where(expert >= 0, pair, ~pair), tl.where(pair < pairs, bucket, EXPERTS)


@triton.jit
def _load_members(
    members: tl.tensor,
    place: tl.tensor,
    stop: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    num_slots: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tuple:
    """Pairs and their slots. A pair with no expert is stored inverted, and counts as having no slot."""
    member = tl.load(members + place, mask=place < stop, other=-1)
    return tl.where(member >= 0, member, ~member), load_slots(
        slots, stride, member // TOP_K, member >= 0, num_slots
    )


@triton.jit(do_not_specialize=_SIZES)
def collect_pairs_kernel(
    routing: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    summaries: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    topk_ids: tl.tensor,
    expert_map: tl.tensor,
    pairs: tl.tensor,
    num_slots: tl.tensor,
    num_experts: tl.tensor,
    map_size: tl.tensor,
    length: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    SCAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
    own = tl.program_id(0)
    clear(routing, pairs, length, SCAN)
    earlier = tl.zeros((SCAN,), tl.int32)
    for first in range(0, pairs, SCAN):
        _, bucket = _load_buckets(topk_ids, expert_map, first, pairs, num_experts, map_size, EXPERTS, SCAN)
        earlier += (bucket < own).to(tl.int32)
    start = tl.sum(earlier)
    stop = start
    for first in range(0, pairs, SCAN):
        member, bucket = _load_buckets(
            topk_ids, expert_map, first, pairs, num_experts, map_size, EXPERTS, SCAN
        )
        is_own = (bucket == own).to(tl.int32)
        tl.store(members + stop + tl.cumsum(is_own, 0) - 1, member, mask=bucket == own)
        stop += tl.sum(is_own)

    tl.debug_barrier()  # other threads have written these members
    totals = tl.zeros((BINS,), tl.int32)
    for first in range(start, stop, CHUNK):
        place = first + tl.arange(0, CHUNK)
        _pair, slot = _load_members(members, place, stop, slots, stride, num_slots, TOP_K)
        totals += tl.histogram(slot, BINS, mask=place < stop)
    tl.store(counts + own * BINS + tl.arange(0, BINS), totals)
    # A summary holds the adapters' tiles by height, then the other tiles by height, then start and stop.
    tiles, is_bare = tiles_in(totals), tl.arange(0, BINS)[None, :] == num_slots
    fields = summaries + own + tl.arange(0, HEIGHTS) * EXPERTS
    tl.store(fields, tl.sum(tl.where(is_bare, 0, tiles), 1))
    tl.store(fields + HEIGHTS * EXPERTS, tl.sum(tl.where(is_bare, tiles, 0), 1))
    tl.store(summaries + own + 2 * HEIGHTS * EXPERTS, start)
    tl.store(summaries + own + (2 * HEIGHTS + 1) * EXPERTS, stop)


@triton.jit(do_not_specialize=_SIZES[:3])
def place_pairs_kernel(
    routing: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    summaries: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    pairs: tl.tensor,
    num_slots: tl.tensor,
    num_experts: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_wait()
    own, expert = tl.program_id(0), tl.arange(0, EXPERTS)[None, :]
    start = tl.load(summaries + own + 2 * HEIGHTS * EXPERTS)
    stop = tl.load(summaries + own + (2 * HEIGHTS + 1) * EXPERTS)
    totals = tl.load(counts + own * BINS + tl.arange(0, BINS))
    fields = summaries + expert + tl.arange(0, HEIGHTS)[:, None] * EXPERTS
    adapted = tl.load(fields, mask=expert < num_experts, other=0)
    earlier_bare = tl.load(fields + HEIGHTS * EXPERTS, mask=expert < own, other=0)
    tiles = tiles_in(totals)
    first_tiles = tl.where(
        tl.arange(0, BINS)[None, :] == num_slots,
        tl.sum(adapted + earlier_bare, 1, keep_dims=True),
        tl.sum(tl.where(expert < own, adapted, 0), 1, keep_dims=True) + tl.cumsum(tiles, 1) - tiles,
    )
    starts, first_entries = start + tl.cumsum(totals, 0) - totals, _tables(pairs) + first_tiles * ENTRY_WORDS

    placed = tl.zeros((BINS,), tl.int32)
    for first in range(start, stop, CHUNK):
        place = first + tl.arange(0, CHUNK)
        pair, slot = _load_members(members, place, stop, slots, stride, num_slots, TOP_K)
        placed = place_rows(
            routing, pair, place < stop, slot, own, num_slots, placed, totals, starts, first_entries
        )


def route_moe(
    slots: Tensor, topk_ids: Tensor, num_slots: int, num_experts: int, expert_map: Tensor | None = None
) -> Tensor:
    (tokens, top_k), pairs = topk_ids.shape, topk_ids.numel()
    routing = slots.new_empty(layout.moe_shape(tokens, top_k, num_slots), dtype=torch.int32)
    expert_map, map_size = (None, 0) if expert_map is None else (expert_map.contiguous(), len(expert_map))
    inputs = slots, slots.stride(0), topk_ids.contiguous(), expert_map
    sizes = pairs, num_slots, num_experts, map_size, routing.numel()
    with torch.cuda.device_of(slots):
        if pairs <= _MOST_SORTED:
            block = max(32, triton.next_power_of_2(pairs))
            sort_pairs_kernel[(1,)](
                routing, *inputs, *sizes, TOP_K=top_k, BLOCK=block, num_warps=max(1, min(8, block // 64))
            )
            return routing
        experts, bins = triton.next_power_of_2(num_experts), tables.bins_for(num_slots)
        scratch = [
            routing.new_empty(size) for size in (pairs, num_experts * bins, (2 * HEIGHTS.value + 2) * experts)
        ]
        pdl = device.target_of(slots.device).has_dependent_launch
        constants = {"TOP_K": top_k, "EXPERTS": experts, "BINS": bins, "num_warps": 8}
        collect_pairs_kernel[(num_experts,)](
            routing,
            *scratch,
            *inputs,
            *sizes,
            **constants,
            CHUNK=512,
            SCAN=2048 if pairs <= 2048 else 4096,
            PDL=pdl,
        )
        place_pairs_kernel[(num_experts,)](
            routing,
            *scratch,
            *inputs[:2],
            *sizes[:3],
            **constants,
            CHUNK=tables.CHUNK,
            **device.dependent_launch(pdl),
        )
    return routing
