import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lora_ops
from fake_impls import layout


def written_out(slots, num_slots):
    """The routing that fake_impls/layout.py describes, built with lists."""
    groups = {slot: [] for slot in [*range(num_slots), -1]}
    for row, slot in enumerate(slots):
        groups.get(slot, groups[-1]).append(row)
    words = [row for rows in groups.values() for row in rows]
    for height in layout.TILE_HEIGHTS:
        assert len(words) == layout.table_start(len(slots), num_slots, height)
        entries, start = [], 0
        for slot, rows in groups.items():
            stop = start + len(rows)
            entries += [(slot, first, min(first + height, stop)) for first in range(start, stop, height)]
            start = stop
        assert len(entries) <= layout.most_tiles(len(slots), num_slots, height)
        entries += [(0, 0, 0)] * (layout.table_capacity(len(slots), num_slots, height) - len(entries))
        words += [word for entry in entries for word in entry]
    assert len(words) <= layout.length(len(slots), num_slots)
    return words + [0] * (layout.length(len(slots), num_slots) - len(words))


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
