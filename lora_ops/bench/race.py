"""What a suite must offer, and how one of its cases is checked and timed."""

import gc
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, Protocol

import torch

from lora_ops.bench import timing
from lora_ops.bench.cases import Case
from lora_ops.bench.results import Outcome
from lora_ops.bench.workload import WrongRowError


class Entry(NamedTuple):
    step: timing.Step  # what is timed
    check: timing.Step = lambda: None  # raises WrongRowError


class Entrant(NamedTuple):
    entries: Callable[[], Mapping[str, Entry]]  # by tiling; the fastest one that is right counts
    may_fail: bool = False  # it is not ours, so its failure is a result


class Race(NamedTuple):
    entrants: Mapping[str, Entrant]
    blocks: int  # in a step
    floor_bytes: int  # that the adapters of one block must move


class Suite(Protocol):
    """Made from a tensor that gives the dtype and device. It keeps its weights from case to case."""

    title: str
    # "tax": an entrant's time includes the base's, and is shown as the excess over it.
    metric: Literal["tax", "us"]

    def race(self, case: Case) -> Race: ...


class _Field:
    """The entries still in a race, and why the others are out."""

    def __init__(self, entrants: Mapping[str, Entrant]) -> None:
        self._entrants = entrants
        self._failures: dict[str, list[Outcome]] = {name: [] for name in entrants}
        self.owners: dict[str, tuple[str, str]] = {}
        self.entries: dict[str, Entry] = {}
        for name, entrant in entrants.items():
            with self.guard(name):
                for tiling, entry in entrant.entries().items():
                    self.owners[f"{name} {tiling}"] = name, tiling
                    self.entries[f"{name} {tiling}"] = entry

    @contextmanager
    def guard(self, name: str, tiling: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_wrong = isinstance(error, WrongRowError)
            if not self._entrants[name].may_fail:
                if is_wrong:
                    raise WrongRowError(f"{name}: {error}") from None
                raise
            first_line = str(error).strip().partition("\n")[0]
            self._failures[name].append(
                {
                    "status": "wrong"
                    if is_wrong
                    else "absent"
                    if isinstance(error, ImportError)
                    else "failed",
                    "note": f"{f'tiling {tiling}: ' if tiling else ''}{type(error).__name__}: {first_line}",
                }
            )
            self.entries.pop(f"{name} {tiling}", None)

    def outcome(self, name: str, times: Mapping[str, float], blocks: int) -> Outcome:
        failures = self._failures[name]
        own = [(time, self.owners[key][1]) for key, time in times.items() if self.owners[key][0] == name]
        if not own:
            return next((failure for failure in failures if failure["status"] == "wrong"), failures[0])
        time, tiling = min(own)
        outcome: Outcome = {"status": "ok", "us": time / blocks}
        if tiling:
            outcome["tiling"] = tiling
        if failures:
            outcome["note"] = f"{len(failures)} left out, such as {failures[0]['note']}"
        return outcome


def _graph_times(field: _Field) -> dict[str, float]:
    graphs: dict[str, torch.cuda.CUDAGraph] = {}
    while waiting := [key for key in field.entries if key not in graphs]:
        key = waiting[0]
        with field.guard(*field.owners[key]):
            graphs[key] = timing.capture(field.entries[key].step, beside=next(iter(graphs.values()), None))
        if key not in graphs:
            # The others share memory with the capture that failed, so they start again.
            graphs.clear()
            gc.collect()
    return timing.replay_times(graphs)


def run(race: Race, modes: Sequence[str], device: torch.device) -> dict[str, dict[str, Outcome]]:
    """Check every entry, then time those that are right. The outcomes are by mode and entrant."""
    field = _Field(race.entrants)
    # The first call compiles. In a random order, processes that share Triton's cache share that work.
    for key, entry in random.Random().sample(list(field.entries.items()), len(field.entries)):
        with field.guard(*field.owners[key]):
            entry.check()
            entry.step()
    outcomes = {}
    # Eager comes first, so that an entry that cannot be captured still has its eager time.
    for mode in sorted(modes):
        if mode == "graph":
            times = _graph_times(field)
        else:
            times = timing.eager_times({key: entry.step for key, entry in field.entries.items()}, device)
        outcomes[mode] = {name: field.outcome(name, times, race.blocks) for name in race.entrants}
    return outcomes
