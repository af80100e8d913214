"""Takes suites through sweeps, printing and saving each case as it ends."""

import gc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.bench import race, results, timing
from lora_ops.bench.cases import Case
from lora_ops.bench.dense import Dense
from lora_ops.bench.experts import Experts
from lora_ops.bench.results import Record, Results
from lora_ops.bench.table import Table
from lora_ops.bench.workload import WrongRowError

SUITES: dict[str, Callable[[Tensor], race.Suite]] = {"dense": Dense, "experts": Experts}


class Plan(NamedTuple):
    suites: Sequence[str]
    sweeps: Mapping[str, Sequence[tuple[int | str, Case]]]
    modes: Sequence[str]


def usual_like() -> Tensor:
    """An empty tensor with the device and the dtype that are timed."""
    if not torch.cuda.is_available():
        return torch.empty(0)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.empty(0, dtype=torch.bfloat16 if has_bfloat16 else torch.float16, device="cuda")


def _measure(
    suite: race.Suite, case: Case, modes: Sequence[str], device: torch.device
) -> tuple[int, int, dict[str, dict[str, results.Outcome]]]:
    """The case's tensors and graphs go when this returns."""
    torch.manual_seed(0)
    contest = suite.race(case)
    try:
        return contest.blocks, contest.floor_bytes, race.run(contest, modes, device)
    except WrongRowError as error:
        raise WrongRowError(f"wrong values at {case.name}, from {error}") from None


def _run_suite(name: str, plan: Plan, like: Tensor, found: Results, path: Path) -> bool:
    """Whether every case ran."""
    suite, is_complete = SUITES[name](like), True
    found["suites"][name] = {"title": suite.title, "metric": suite.metric}
    for sweep, points in plan.sweeps.items():
        table = Table(f"{suite.title}, sweep of {sweep}", suite.metric)
        for place, case in points:
            try:
                blocks, floor_bytes, outcomes = _measure(suite, case, plan.modes, like.device)
            except torch.OutOfMemoryError:
                print(f"{case.name}: skipped, out of memory", flush=True)
                is_complete = False
                continue
            for mode, entrants in outcomes.items():
                record: Record = {
                    "suite": name,
                    "sweep": sweep,
                    "mode": mode,
                    "place": place,
                    "case": case._asdict(),
                    "blocks": blocks,
                    "floor_us": floor_bytes / (1e3 * found["machine"]["copy_gb_per_s"]),
                    "entrants": entrants,
                }
                found["records"].append(record)
                table.add(case.name if isinstance(place, int) else f"{case.rows} rows, {place}", record)
            results.write(found, path)
            if any("note" in outcome for own in outcomes.values() for outcome in own.values()):
                gc.collect()  # a traceback may hold the case's tensors in a cycle
    return is_complete


def run(plan: Plan, path: Path) -> Results:
    """If it raises, `path` holds the cases that ended before."""
    like = usual_like()
    # Capture needs a stream other than the default one, and SGLang must be warmed on the same.
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream() if like.is_cuda else None):
        found = results.start(like, timing.copy_speed(like.device))
        print(f"{results.describe(found)}; copies at {found['machine']['copy_gb_per_s']:.0f} GB/s")
        if not like.is_cuda:
            print("No GPU: timing the PyTorch back end on small shapes, without vLLM and SGLang.")
        ran = [_run_suite(name, plan, like, found, path) for name in plan.suites]
    found["complete"] = all(ran)
    results.write(found, path)
    return found
