from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lora_ops
from fake_impls import layout
from tests.support.back_ends import DEVICES, call_on_pytorch, needs_triton, prepare_on_triton, running_on
from tests.support.layers import relaid
from tests.support.memory import LargestTensor


@pytest.fixture(autouse=True)
def poisoned():
    """PyTorch then fills new tensors with the largest integer, so that a word left unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def written_out(slots, num_slots):
    """The routing that fake_impls/layout.py describes, built with lists."""
    groups = {slot: [] for slot in [*range(num_slots), -1]}
    for row, slot in enumerate(slots):
        groups.get(slot, groups[-1]).append(row)
    words = [row for rows in groups.values() for row in rows]
    for height in layout.TILE_HEIGHTS:
        table, capacity = layout.table(len(slots), num_slots, height, has_experts=False)
        assert len(words) == table
        entries, start = [], 0
        for slot, rows in groups.items():
            stop = start + len(rows)
            entries += [
                (at, layout.tag(min(height, stop - at), slot, 0)) for at in range(start, stop, height)
            ]
            start = stop
        assert len(entries) <= layout.most_tiles(len(slots), num_slots + 1, height) <= capacity
        entries += [(0, 0)] * (capacity - len(entries))
        words += [word for entry in entries for word in entry]
    padding = layout.length(len(slots), num_slots) - len(words) - len(slots) - 1
    assert padding >= 0
    words += [0] * padding + [len({slot for slot in slots if 0 <= slot < num_slots})]
    return words + [slot if 0 <= slot < num_slots else num_slots for slot in slots]


def check(device, slots, num_slots, dtype=torch.int32):
    routing = lora_ops.route(torch.tensor(slots, dtype=dtype, device=device), num_slots)
    assert routing.dtype == torch.int32
    assert routing.tolist() == written_out(slots, num_slots)


@given(
    runs=st.lists(st.tuples(st.integers(-2, 9), st.sampled_from([1, 2, 15, 16, 17, 64, 129])), max_size=12),
    num_slots=st.integers(1, 8),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_any_runs_of_rows(device, runs, num_slots, dtype):
    check(device, [slot for slot, length in runs for _ in range(length)], num_slots, dtype)


@pytest.mark.parametrize(
    ("rows", "num_slots"), [(0, 1), (1, 1), (300, 63), (300, 64), (2500, 8), (1500, 1024)]
)
def test_scattered_rows(device, rows, num_slots):
    generator = torch.Generator().manual_seed(rows)
    check(device, torch.randint(-1, num_slots + 1, (rows,), generator=generator).tolist(), num_slots)


@pytest.mark.gpu
def test_more_rows_than_one_chunk_for_each_multiprocessor():
    check("cuda", torch.randint(-1, 200, (100_001,)).tolist(), 200)


def groups_of(slots, topk_ids, num_slots, num_experts, expert_map):
    """The pairs of each (expert, slot), and those with no adapter."""
    groups, bare, known = {}, [], None if expert_map is None else dict(enumerate(expert_map.tolist()))
    owners = zip(
        slots.repeat_interleave(topk_ids.shape[1]).tolist(), topk_ids.flatten().tolist(), strict=True
    )
    for pair, (slot, expert) in enumerate(owners):
        expert = expert if known is None else known.get(expert, -1)
        has_adapter = 0 <= slot < num_slots and 0 <= expert < num_experts
        (groups.setdefault((expert, slot), []) if has_adapter else bare).append(pair)
    return groups, bare


def check_experts(device, slots, topk_ids, num_slots, num_experts, expert_map=None):
    """Back ends may order a group's pairs differently, so the routing is decoded."""
    slots, topk_ids = slots.to(device), topk_ids.to(device)
    arguments = slots, topk_ids, num_slots, num_experts, None if expert_map is None else expert_map.to(device)
    routing, (groups, bare) = lora_ops.route_moe(*arguments), groups_of(*arguments)
    assert routing.dtype == torch.int32
    assert routing.shape == layout.moe_shape(*topk_ids.shape, num_slots)
    words, pairs = routing.flatten().tolist(), topk_ids.numel()
    for height in layout.TILE_HEIGHTS:
        table, capacity = layout.table(pairs, num_slots, height, has_experts=True)
        entries, tiles = words[table : table + capacity * layout.ENTRY_WORDS], []
        for start, tag in zip(entries[::2], entries[1::2], strict=True):
            count, slot, expert = layout.untag(tag)
            if count == 0:
                break
            assert count <= height
            assert 0 <= start <= pairs - count
            tiles.append((expert, slot, words[start : start + count]))
        adapted = [
            (*group, min(height, len(own) - first))
            for group, own in sorted(groups.items())
            for first in range(0, len(own), height)
        ]
        assert [(*group, len(own)) for *group, own in tiles[: len(adapted)]] == adapted
        found = sorted((*group, pair) for *group, own in tiles[: len(adapted)] for pair in own)
        assert found == sorted((*group, pair) for group, own in groups.items() for pair in own)
        assert all(slot == -1 for _, slot, _ in tiles[len(adapted) :])
        assert sorted(pair for *_, own in tiles[len(adapted) :] for pair in own) == bare
        assert not any(entries[len(tiles) * layout.ENTRY_WORDS :])
    assert not any(words[table + len(entries) :])
    if device == "cuda":
        assert torch.equal(lora_ops.route_moe(*arguments), routing)


def scattered(tokens, top_k, num_slots, num_experts):
    """Slots and experts, with ids out of range at both ends, and the highest ones in use."""
    generator = torch.Generator().manual_seed(tokens)
    slots = torch.randint(-1, num_slots + 1, (tokens,), generator=generator)
    topk_ids = torch.randint(-1, num_experts + 1, (tokens, top_k), generator=generator)
    slots[-1:], topk_ids[-1:, -1] = num_slots - 1, num_experts - 1
    return slots, topk_ids


# The kernels sort a few hundred pairs in one program, and more with a program for each expert.
BOTH_SORTS = pytest.mark.parametrize("tokens", [64, 600])


@BOTH_SORTS
@given(
    runs=st.lists(
        st.tuples(*[st.integers(-1, 3)] * 3, st.sampled_from([1, 2, 15, 16, 17, 64, 129])),
        min_size=1,
        max_size=8,
    ),
    num_slots=st.integers(1, 3),
    num_experts=st.integers(3, 4),
)
def test_any_runs_of_pairs(device, tokens, runs, num_slots, num_experts):
    ids = torch.tensor([own for *own, length in runs for _ in range(length)]).repeat(tokens, 1)[:tokens]
    check_experts(device, ids[:, 0].contiguous(), ids[:, 1:], num_slots, num_experts)


@pytest.mark.parametrize(
    ("tokens", "top_k", "num_slots", "num_experts"),
    [
        (0, 2, 1, 1),
        (1, 1, 1, 1),
        (11, 3, 1024, 1024),
        (128, 2, 2, 3),
        (257, 1, 1, 1),
        (8300, 1, 2, 20),
        (171, 6, 64, 5),
        (513, 2, 1024, 3),
        (2100, 2, 3, 3),
    ],
)
def test_scattered_pairs(device, tokens, top_k, num_slots, num_experts):
    check_experts(device, *scattered(tokens, top_k, num_slots, num_experts), num_slots, num_experts)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("tokens", "num_slots", "num_experts"), [(300, 1024, 1024), (8191, 8, 128)])
def test_more_experts_than_the_interpreter_has_time_for(where, tokens, num_slots, num_experts):
    check_experts(where, *scattered(tokens, 8, num_slots, num_experts), num_slots, num_experts)


@BOTH_SORTS
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_expert_map_and_ids_far_out_of_range(device, tokens, dtype):
    """Cut to 32 bits, some of these would be in range."""
    bad = [2**31 - 1, -(2**31), -2] if dtype == torch.int32 else [2**32, 2**32 + 1, -(2**63)]
    slots, topk_ids = (ids.to(dtype) for ids in scattered(tokens, 2, 3, 9))
    slots[:3] = topk_ids[3:6, 0] = torch.tensor(bad)
    for expert_map in ([2, -1, 0, 3, *bad, 2, 1], []):
        check_experts(device, slots, topk_ids, 3, 3, torch.tensor(expert_map, dtype=dtype))


@BOTH_SORTS
def test_strided_ids(device, tokens):
    ids = [*scattered(tokens, 2, 3, 5), torch.tensor([2, -1, 0, 1, -1])]
    for name in ("transposed", "stepped"):
        slots, topk_ids, expert_map = (relaid(own.to(device), name) for own in ids)
        check_experts(device, slots, topk_ids, 3, 3, expert_map)


@pytest.mark.parametrize("back_end", ["pytorch", pytest.param("triton", marks=needs_triton)])
def test_memory_grows_with_pairs_plus_groups(back_end):
    tokens, top_k, num_slots, num_experts = 50_000, 2, 1024, 128
    slots, topk_ids = (ids.to("meta") for ids in scattered(tokens, top_k, num_slots, num_experts))
    with ExitStack() as stack:
        if back_end == "triton":
            stack.enter_context(running_on("interpreter"))
            stack.enter_context(mock.patch("triton.JITFunction.run"))
        largest = stack.enter_context(LargestTensor())
        (prepare_on_triton if back_end == "triton" else call_on_pytorch)(
            "route_moe", slots, topk_ids, num_slots, num_experts
        )
    assert 0 < largest.elements <= 10 * tokens * top_k + 2 * num_slots * num_experts


@pytest.mark.parametrize("rows", [513, 16384])
def test_many_rows_over_many_slots(device, rows):
    if device == "cpu" and rows > 1000:
        pytest.skip("too slow in the interpreter")
    check(device, [row * row % 1031 - 1 for row in range(rows)], 1024)
