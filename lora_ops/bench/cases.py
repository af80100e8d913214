"""The batches that are timed, and the sweeps over them."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Traffic = Literal["uniform", "skewed", "runs"]

_MOST_DECODE_ROWS = 512
_MOST_DEFAULT_CPU_ROWS = 512
_SLOTS = 8


class Case(NamedTuple):
    rows: int
    traffic: Traffic = "uniform"
    adapters: int = _SLOTS  # in the batch
    rank: int = 16  # the slots' capacity
    mixed_ranks: bool = False
    bare_rows: int = 0  # with no adapter

    @property
    def name(self) -> str:
        rank = f"ranks to {self.rank}" if self.mixed_ranks else f"rank {self.rank}"
        bare = f", {self.bare_rows} bare" if self.bare_rows else ""
        return f"{self.rows} row{'s' * (self.rows > 1)}{bare}, {self.adapters} x {rank}, {self.traffic}"

    @property
    def num_slots(self) -> int:
        return max(self.adapters, _SLOTS)

    @property
    def ranks(self) -> tuple[int, ...]:
        """Each slot's rank. Mixed ones average half the capacity."""
        divisors = (1, 2, 4, 4) if self.mixed_ranks else (1,)
        return tuple(self.rank // divisors[slot % len(divisors)] for slot in range(self.num_slots))

    @property
    def is_prefill(self) -> bool:
        return self.traffic == "runs" or self.rows > _MOST_DECODE_ROWS

    def slots(self, device: torch.device) -> Tensor:
        """Each row's slot, or -1. The first `adapters` slots all have a row."""
        generator = torch.Generator().manual_seed(0)
        slots = torch.arange(self.rows - self.bare_rows) % self.adapters
        if self.traffic == "skewed":
            zipf = 1 / torch.arange(1, self.adapters + 1)
            drawn = torch.multinomial(zipf, len(slots), replacement=True, generator=generator)
            slots[self.adapters :] = drawn[self.adapters :]
        slots = torch.cat([slots.sort().values, slots.new_full((self.bare_rows,), -1)])
        if self.traffic != "runs":
            slots = slots[torch.randperm(self.rows, generator=generator)]
        return slots.to(device, torch.int32)


class Point(NamedTuple):
    sweep: str
    place: int | str  # on the sweep's axis
    case: Case

    @property
    def name(self) -> str:
        return self.case.name


class Sweep(NamedTuple):
    rows: Sequence[int]  # unless others are asked for
    cases: Callable[[Case], dict[int | str, Case]]  # by place, from the usual batch of so many rows


def _mixes(usual: Case) -> dict[int | str, Case]:
    uniform = usual._replace(traffic="uniform")
    bare = uniform._replace(bare_rows=usual.rows // 4)
    return {
        "identical": uniform._replace(adapters=1),
        "uniform": uniform,
        "skewed": usual._replace(traffic="skewed"),
        "runs": usual._replace(traffic="runs"),
        "bare rows": bare,
        "mixed ranks": uniform._replace(rank=2 * usual.rank, mixed_ranks=True),
        "combined": bare._replace(traffic="skewed", rank=2 * usual.rank, mixed_ranks=True),
    }


SWEEPS = {
    "rows": Sweep([1 << power for power in range(14)], lambda usual: {usual.rows: usual}),
    "steps": Sweep(range(32, 513, 32), lambda usual: {usual.rows: usual}),
    "rank": Sweep((64, 2048), lambda usual: {r: usual._replace(rank=r) for r in (8, 16, 32, 64, 128)}),
    "adapters": Sweep(
        (64, 2048),
        lambda usual: {n: usual._replace(adapters=n) for n in (1, 2, 4, 8, 16, 32) if n <= usual.rows},
    ),
    "mix": Sweep((64, 2048), _mixes),
}


def points(sweeps: Sequence[str] | None, rows: Sequence[int] | None, on_gpu: bool) -> list[Point]:
    """Decoding interleaves adapters, and prefill has runs of them. None stands for the default."""
    found = []
    # At given row counts, "steps" is the same sweep as "rows".
    for name in dict.fromkeys(sweeps or [name for name in SWEEPS if not (rows and name == "steps")]):
        own = [count for count in SWEEPS[name].rows if on_gpu or count <= _MOST_DEFAULT_CPU_ROWS]
        for count in sorted(set(rows or own)):
            usual = Case(count, "runs" if count > _MOST_DECODE_ROWS else "uniform")
            for place, case in SWEEPS[name].cases(usual).items():
                adapters = min(case.adapters, case.rows - case.bare_rows)
                found.append(Point(name, place, case._replace(adapters=adapters)))
    return found
