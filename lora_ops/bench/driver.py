"""The driver of every suite: `run` takes it through its cases, and `Benchmark` checks and times one."""

import gc
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora_ops.bench import results
from lora_ops.bench.results import Json
from lora_ops.measure import random_tensors, timing
from lora_ops.measure.accuracy import WrongRowError


class Variant(NamedTuple):
    """An implementation in one of its configs, ready to run."""

    step: timing.Step  # what is timed
    check: Callable[[], float | None] = lambda: None  # raises WrongRowError, and may return the error


class Implementation(NamedTuple):
    prepare: Callable[[], Variant | Mapping[str, Variant]]  # of several configs, the fastest right one counts
    may_fail: bool = False  # it is not ours, so its failure is a result


class Benchmark:
    """The implementations of one case. Making it checks them, and only those that are right are timed."""

    def __init__(self, implementations: Mapping[str, Implementation], device: torch.device) -> None:
        self._implementations, self._device = implementations, device
        self._failures: dict[str, list[Json]] = {name: [] for name in implementations}
        self.steps: dict[tuple[str, str], timing.Step] = {}  # by implementation and config
        self.errors: dict[str, float] = {}
        checks = {}
        for name, implementation in implementations.items():
            with self._guard(name):
                made = implementation.prepare()
                for config, variant in ({"": made} if isinstance(made, Variant) else made).items():
                    self.steps[name, config], checks[name, config] = variant
        # The first call compiles. In a random order, processes that share Triton's cache share that work.
        for name, config in random.Random().sample(list(checks), len(checks)):
            with self._guard(name, config):
                if (error := checks[name, config]()) is not None:
                    self.errors[name] = error
                self.steps[name, config]()

    @contextmanager
    def _guard(self, name: str, config: str = "") -> Iterator[None]:
        """Records an error as the variant's failure if it may fail, and raises it otherwise."""
        try:
            yield
        except Exception as error:
            is_wrong = isinstance(error, WrongRowError)
            if not self._implementations[name].may_fail:
                if is_wrong:
                    raise WrongRowError(f"{name}: {error}") from None
                raise
            status = "wrong" if is_wrong else "absent" if isinstance(error, ImportError) else "failed"
            note = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
            self._failures[name].append(
                {"status": status, "note": f"config {config}: " * bool(config) + note}
            )
            self.steps.pop((name, config), None)

    def _graphs(self) -> dict[tuple[str, str], torch.cuda.CUDAGraph]:
        graphs: dict[tuple[str, str], torch.cuda.CUDAGraph] = {}
        while key := next((key for key in self.steps if key not in graphs), None):
            with self._guard(*key):
                graphs[key] = timing.capture(self.steps[key], beside=next(iter(graphs.values()), None))
            if key not in graphs:
                # The others share memory with the capture that failed, so they start again.
                graphs.clear()
                gc.collect()
        return graphs

    def outcomes(self, mode: str, repeats: int) -> dict[str, Json]:
        """Times the steps in "graph" or "eager" mode. Returns each status, and each time over `repeats`."""
        if mode == "graph":
            times = timing.replay_times(self._graphs())
        else:
            times = timing.eager_times(self.steps, self._device)
        outcomes = {}
        for name, failures in self._failures.items():
            if not (timed := [(time, config) for (owner, config), time in times.items() if owner == name]):
                outcomes[name] = next((f for f in failures if f["status"] == "wrong"), failures[0])
                continue
            time, config = min(timed)
            outcomes[name] = {"status": "ok", "us": time / repeats} | ({"config": config} if config else {})
            if failures:
                outcomes[name]["note"] = f"{len(failures)} left out, such as {failures[0]['note']}"
        return outcomes


class Suite(ABC):
    """A list of cases, and the implementations that are compared on each."""

    cases: Sequence[Any]  # each has a `name`
    records: list[Json]  # the list in the results file that the next record joins
    is_inference = True  # it runs without gradients, on a stream of its own
    skips_large_cases = False  # running out of memory ends only that case

    @abstractmethod
    def __init__(self, like: Tensor, options: Any, saved: Json) -> None:
        """Prints its heading, and starts the results file `saved`. `like` has the device and the dtype."""

    @abstractmethod
    def measure(self, case: Any) -> Iterable[Json]:
        """Checks and times the implementations, prints the figures, and gives them as records."""

    def clean_up(self) -> None:  # noqa: B027
        """Called after each case, when nothing refers to its tensors any more."""

    def finish(self) -> None:  # noqa: B027
        """Called after the last case."""


def _run_suite(suite: Suite, save: Callable[[], None]) -> bool:
    """Measures and saves each case. Returns whether none was skipped."""
    is_complete = True
    for case in suite.cases:
        torch.manual_seed(0)
        try:
            for record in suite.measure(case):
                suite.records.append(record)
                save()
        except WrongRowError as error:
            raise WrongRowError(f"wrong values at {case.name}, from {error}") from None
        except torch.OutOfMemoryError:
            if not suite.skips_large_cases:
                raise
            print(f"{case.name}: skipped, out of memory", flush=True)
            is_complete = False
        suite.clean_up()
    suite.finish()
    return is_complete


def run(suites: Sequence[type[Suite]], options: Any, path: Path | None) -> Json:
    """Runs suites that share a results file. If it raises, `path` holds the records that came before."""
    like, is_complete = random_tensors.default_like(), True
    saved: Json = {"version": results.VERSION}

    def save() -> None:
        if path:
            results.write(saved, path)

    with ExitStack() as context:
        if all(suite.is_inference for suite in suites):
            context.enter_context(torch.no_grad())
            # Capture needs a stream other than the default one, and SGLang must be warmed on the same.
            context.enter_context(torch.cuda.stream(torch.cuda.Stream() if like.is_cuda else None))
        for suite in suites:
            # Not the cases' seed. An input that equals a row of an FP8 weight defeats the base's fast sums.
            torch.manual_seed(1)
            is_complete &= _run_suite(suite(like, options, saved), save)
    if "complete" in saved:
        saved["complete"] = is_complete
    save()
    return saved
