"""More adapters than slots."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lora_ops
from lora_ops.pool.store.adapter import PackedAdapter
from lora_ops.pool.store.memory import SlotMemory
from tests.support.back_ends import DEVICES

WIDTH = 8


class Layers(nn.ModuleList):
    def forward(self, x, between=lambda: None):
        first = self[0](x)
        between()
        return torch.cat([first, self[1](x)], 1)


class Served:
    """Two layers that give zero, and adapters whose result shows their number, rank and layers."""

    def __init__(self, num_slots, device="cpu"):
        self.layers = Layers(nn.Linear(WIDTH, WIDTH, bias=False, device=device) for _ in range(2))
        for layer in self.layers:
            nn.init.zeros_(layer.weight)
        self.pool, self.numbers = lora_ops.attach(self.layers, num_slots, 4), {None: 0}
        self.device = device

    def load(self, name, number):
        rank, tensors = 1 + number % 4, {}
        for index in range(1 + number % 2):
            tensors[f"base_model.model.{index}.lora_A.weight"] = torch.eye(rank, WIDTH, device=self.device)
            tensors[f"base_model.model.{index}.lora_B.weight"] = number * torch.eye(WIDTH, rank)
        self.pool.load(name, tensors, config={"r": rank, "lora_alpha": rank})
        self.numbers[name] = number

    def check(self, names):
        x = torch.ones(len(names), 1, WIDTH, device=self.device)
        with torch.no_grad():
            came = torch.cat([layer(x) for layer in self.layers], 1).cpu()
        assert torch.equal(came, self.expected(names))

    def expected(self, names):
        expected = torch.zeros(len(names), 2, WIDTH)
        for row, number in zip(expected, map(self.numbers.get, names), strict=True):
            row[: 1 + number % 2, : 1 + number % 4] = number
        return expected

    @torch.no_grad()
    def call(self, sequences=1, **arguments):
        return self.layers(torch.ones(sequences, 1, WIDTH, device=self.device), **arguments).cpu()

    def serve(self, names):
        with self.pool.use(names):
            self.check(names)


@pytest.fixture
def writes(monkeypatch):
    """The slots that are written, in order."""
    slots, write = [], SlotMemory.write
    monkeypatch.setattr(
        SlotMemory, "write", lambda memory, slot, *a, **k: (slots.append(slot), write(memory, slot, *a, **k))
    )
    return slots


@pytest.mark.parametrize("device", DEVICES)
def test_a_thousand_adapters_over_eight_slots(device):
    served = Served(8, device)
    before = served.pool.memory()["slots"]
    for number in range(1, 1001):
        served.load(str(number), number)
    for batch in torch.randperm(1000, generator=torch.Generator().manual_seed(0)).split(8):
        served.serve([None, *(str(1 + number) for number in batch.tolist())])
    assert served.pool.memory()["slots"] == before


def test_the_least_recently_used_goes_out(writes):
    served = Served(3)
    for number, name in enumerate("abcd", 1):
        served.load(name, number)
    assert writes == [0, 1, 2], "a load takes only a free slot"
    for names in (["a"], ["d"], ["b", "c"], ["c", "d", "b"]):
        served.serve(names)
    assert writes[3:] == [1, 0]


def test_a_batch_that_needs_more_than_the_slots_is_refused():
    served = Served(2)
    for number, name in enumerate("abc", 1):
        served.load(name, number)
    with pytest.raises(ValueError, match="needs 3 adapters, but num_slots is 2"):
        served.serve(["a", "b", "c", "a"])
    with served.pool.use(["a", None]):
        with pytest.raises(ValueError, match=r"needs 2 adapters and enclosing .* hold 1 more"):
            served.serve(["b", "c"])
        served.serve(["b"])
        served.serve(["c", "a"])
        served.check(["a", None])


def test_running_out_of_memory_leaves_the_slots_as_they_were(monkeypatch):
    def upload(packed, only_trained):
        raise torch.OutOfMemoryError

    served = Served(1)
    served.load("a", 1)
    served.load("b", 2)
    monkeypatch.setattr(PackedAdapter, "upload", upload)
    with pytest.raises(torch.OutOfMemoryError):
        served.load("a", 3)
    with pytest.raises(torch.OutOfMemoryError):
        served.serve(["b"])
    served.serve(["a"])


@given(
    st.lists(
        st.tuples(st.sampled_from(["load", "unload", "use"]), st.lists(st.sampled_from("abcde"), max_size=3)),
        min_size=20,
        max_size=40,
    )
)
def test_any_history_serves_the_last_load_of_each_name(steps):
    served = Served(3)
    for number, (action, names) in enumerate(steps, 1):
        loaded = [name for name in names if name in served.numbers]
        if action == "load":
            for offset, name in enumerate(names):
                served.load(name, 3 * number + offset)
        elif action == "unload" and loaded:
            served.pool.unload(loaded[0])
            del served.numbers[loaded[0]]
        served.serve([None, *(name for name in loaded if name in served.numbers)])
