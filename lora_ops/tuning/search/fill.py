"""Adds the entries that a table lacks. The table is the only state, so a run resumes from it."""

import contextlib
import fcntl
import functools
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from lora_ops import _compat
from lora_ops.core.shapes import Op, Shape
from lora_ops.core.target import Target
from lora_ops.kernels import device
from lora_ops.kernels.experts.heuristics import is_unpacked_first
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning.search.candidates import strategies_for
from lora_ops.tuning.search.compilers import compilers
from lora_ops.tuning.search.descent import Failure, Result, search
from lora_ops.tuning.search.expert_trial import trial_of
from lora_ops.tuning.search.trial import Problem
from lora_ops.tuning.table_file import Table, file_name, misnamed, read_table, write_table


def problems_of(shapes: Sequence[Shape], target: Target) -> Iterator[Problem]:
    """Yields the entries to tune. `linear` gets one only where it could run our base GEMM."""
    for layer, group in itertools.groupby(shapes, lambda shape: shape._replace(rows=0)):
        sizes = list(group)
        yield from (Problem(Op.ADD, shape._replace(quantization="")) for shape in sizes)
        for shape in sizes if layer.top_k else ():
            yield Problem(Op.MOE, shape._replace(quantization="") if is_unpacked_first(shape) else shape)
        for problem in (Problem(Op.LINEAR, shape) for shape in sizes if not layer.top_k):
            if any(strategy.has_base_gemm for strategy in strategies_for(problem, target)):
                yield problem


def _describe(problem: Problem) -> str:
    op, shape = problem
    kind = ("w2" if shape.is_w2 else "w13") if shape.top_k else "add"
    if op is not Op.ADD:
        kind = f"{shape.quantization} {'linear' if op is Op.LINEAR else f'moe {kind}'}".strip()
    rows = f", {shape.rows} rows" if shape.rows else ""
    return f"{kind} {shape.in_features}:{','.join(map(str, shape.out_features))}, rank {shape.rank}{rows}"


def _read(path: Path, gpu: str) -> Table:
    table = read_table(path) if path.exists() else Table(gpu, {})
    if file_name(table.gpu).lower() != path.name.lower():
        raise misnamed(path, table.gpu)
    return table


def _add(path: Path, gpu: str, plans: dict[Problem, Plan]) -> None:
    """Adds plans to a table's file. It reads that anew, since a person or another run may have changed it."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # network file systems may have no such lock
            fcntl.flock(folder, fcntl.LOCK_EX)
        table = _read(path, gpu)
        table.plans.update(plans.items())
        write_table(path, table)
    finally:
        os.close(folder)


def _save_each(path: Path, gpu: str, outcomes: Iterable[Result | Failure], count: int) -> None:
    """Saves and prints each outcome as it arrives. Raises at the end if any was a failure."""
    start, failures = time.monotonic(), 0
    try:
        for done, outcome in enumerate(outcomes, 1):
            if isinstance(outcome, Failure):
                failures, news = failures + 1, f"left out: {outcome.reason}"
            else:
                _add(path, gpu, {outcome.problem: outcome.plan})
                news = f"{outcome.time:.1f} us, from {outcome.default_time:.1f}"
            elapsed = time.monotonic() - start
            print(f"[{done}/{count}, {elapsed:.0f} s] {_describe(outcome.problem)}: {news}", flush=True)
    except KeyboardInterrupt:
        print(f"\nThe finished entries are in {path}. The same command resumes from there.")
        raise
    if failures:
        raise ValueError(f"{failures} of {count} entries were left out; the others are in {path}")


def fill_table(folder: Path, shapes: Sequence[Shape], dtype: torch.dtype) -> None:
    """Tunes the shapes that the current GPU's table in this folder lacks, and adds them to it."""
    target = device.target_of(torch.device("cuda", torch.cuda.current_device()))
    path = folder / file_name(target.name)
    problems, known = list(problems_of(shapes, target)), _read(path, target.name).plans
    missing = [problem for problem in problems if problem not in known]
    print(f"{target.name}: {len(missing)} of {len(problems)} entries to tune for {path}")
    if not missing:
        return
    folder.mkdir(parents=True, exist_ok=True)
    _add(path, target.name, {})  # so that a folder that cannot be written fails now
    for layer in dict.fromkeys(problem.layer() for problem in missing):
        print(f"  {_describe(layer)}")
    print("Starting the compilers. The first entry may take a minute.", flush=True)
    torch.manual_seed(0)
    trials = functools.partial(trial_of, dtype=dtype, device="cuda")
    with compilers(dtype, _compat.compiler_target(), target) as pool:
        _save_each(path, target.name, search(missing, target, trials, pool.fits), len(missing))
