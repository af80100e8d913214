"""The batches that are timed, and the sweeps over them."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Traffic = Literal["uniform", "skewed", "runs"]

_MOST_INTERLEAVED_ROWS = 512  # of the usual batch; a larger one has a run of rows for each adapter
_MOST_DECODE_ROWS = 1024  # a larger batch counts as a prefill, however its rows are ordered
_MOST_DEFAULT_CPU_ROWS = 512
_SLOTS = 8


class Case(NamedTuple):
    """A batch: its rows, its adapters, and how they are spread over the rows."""

    rows: int
    traffic: Traffic = "uniform"
    adapters: int = _SLOTS  # in the batch
    rank: int = 16  # the slots' capacity
    mixed_ranks: bool = False
    bare_rows: int = 0  # with no adapter
    decodes: int = 0  # if given, only these first rows follow `traffic`, and two prompts fill the rest

    @property
    def contents(self) -> str:
        """The part of the name that follows the row count."""
        rank = f"ranks to {self.rank}" if self.mixed_ranks else f"rank {self.rank}"
        bare = f"{self.bare_rows} bare, " if self.bare_rows else ""
        traffic = f"{self.decodes} {self.traffic} + 2 prompts" if self.decodes else self.traffic
        return f"{bare}{self.adapters} x {rank}, {traffic}"

    @property
    def name(self) -> str:
        return f"{self.rows} row{'s' * (self.rows > 1)}, {self.contents}"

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
        return self.traffic == "runs" or self.decodes > 0 or self.rows > _MOST_DECODE_ROWS

    def slots(self, device: torch.device) -> Tensor:
        """Each row's slot, or -1. The first `adapters` slots all have a row."""
        if self.decodes:
            prompts = torch.arange(self.decodes, self.rows, device=device) * 2 // self.rows
            return torch.cat([self._replace(rows=self.decodes, decodes=0).slots(device), prompts.int()])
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
    """A case, and where it stands in a sweep."""

    sweep: str
    place: int | str  # on the sweep's axis
    case: Case

    @property
    def name(self) -> str:
        return self.case.name


class Sweep(NamedTuple):
    rows: Sequence[int]  # unless others are asked for
    cases: Callable[[Case], dict[int | str, Case]]  # by place, from the usual batch of so many rows


# A loaded server's batches: dozens of adapters, high ranks, and decodes beside a prefill.
_BUSY = (
    Case(64, adapters=8, rank=128),
    Case(160, adapters=16),
    Case(320, adapters=32),
    Case(512, adapters=64),
    Case(1024, adapters=32, rank=32),
    Case(1024, adapters=32, decodes=128),
    Case(2048, adapters=16, rank=64, decodes=256),
    Case(4096, adapters=64, rank=32, decodes=384),
    Case(4096, "runs", adapters=4, rank=128),
)
# The same, where the adapters differ in rank and in popularity.
_BUSY_SKEWED = tuple(
    Case(rows, "skewed", adapters, rank, mixed_ranks=True, decodes=decodes)
    for rows, adapters, rank, decodes in (
        (128, 32, 64, 0),
        (256, 128, 32, 0),
        (512, 128, 64, 0),
        (1024, 128, 32, 0),
        (2048, 64, 64, 256),
        (4096, 128, 32, 512),
    )
)


def _fixed(cases: Sequence[Case]) -> Sweep:
    """Returns a sweep over these very cases. A row count selects those that have it."""
    return Sweep(
        [case.rows for case in cases],
        lambda usual: {case.contents: case for case in cases if case.rows == usual.rows},
    )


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
    "busy": _fixed(_BUSY),
    "busy-skewed": _fixed(_BUSY_SKEWED),
}


def points(sweeps: Sequence[str] | None, rows: Sequence[int] | None, on_gpu: bool) -> list[Point]:
    """Returns the cases of `sweeps` at the row counts `rows`. None stands for the defaults of either."""
    found = []
    # At given row counts, "steps" is the same sweep as "rows".
    for name in dict.fromkeys(sweeps or [name for name in SWEEPS if not (rows and name == "steps")]):
        default_rows = [count for count in SWEEPS[name].rows if on_gpu or count <= _MOST_DEFAULT_CPU_ROWS]
        for count in sorted(set(rows or default_rows)):
            usual = Case(count, "runs" if count > _MOST_INTERLEAVED_ROWS else "uniform")
            for place, case in SWEEPS[name].cases(usual).items():
                adapters = min(case.adapters, case.rows - case.bare_rows)
                found.append(Point(name, place, case._replace(adapters=adapters)))
    return found
