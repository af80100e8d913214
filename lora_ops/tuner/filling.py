"""Adds the entries that a table lacks. The table is the only state, so a run resumes from it."""

import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
import triton

from lora_ops.kernels import device
from lora_ops.tuner.compilers import compilers
from lora_ops.tuner.search import Result, search
from lora_ops.tuner.trial import Problem, Trial
from lora_ops.tuning import base_product
from lora_ops.tuning.table_file import Table, file_name, read_table, write_table
from lora_ops.tuning.tiles import Op, Shape, Target


def problems_of(shapes: Sequence[Shape], target: Target) -> Iterator[Problem]:
    """`linear` has entries of its own only where it could run our base product."""
    for layer, group in itertools.groupby(shapes, lambda shape: shape._replace(rows=0)):
        own = list(group)
        yield from (Problem(Op.ADD, shape) for shape in own)
        if target.has_tma and not layer.top_k and layer.itemsize == 2 and layer.inputs % 8 == 0:
            yield from (Problem(Op.LINEAR, shape) for shape in own if shape.rows <= base_product.MOST_ROWS)


def _describe(result: Result) -> str:
    op, shape = result.problem
    kind = "linear" if op is Op.LINEAR else "w2" if shape.is_w2 else "w13" if shape.top_k else "add"
    return (
        f"{kind} {shape.inputs}:{','.join(map(str, shape.widths))}, rank {shape.rank}, {shape.rows} rows: "
        f"{result.time:.1f} us, from {result.rules_time:.1f}"
    )


def _save_each(path: Path, table: Table, results: Iterable[Result], count: int) -> None:
    start = time.monotonic()
    try:
        for done, result in enumerate(results, 1):
            table.plans[result.problem] = result.plan
            write_table(path, table)
            print(f"[{done}/{count}, {time.monotonic() - start:.0f} s] {_describe(result)}", flush=True)
    except KeyboardInterrupt:
        print(f"\nThe finished entries are in {path}. The same command resumes from there.")
        raise


def fill_table(folder: Path, shapes: Sequence[Shape], dtype: torch.dtype) -> None:
    target = device.target_of(torch.device("cuda", torch.cuda.current_device()))
    path = folder / file_name(target.name)
    table = read_table(path) if path.exists() else Table(target.name, {})
    problems = list(problems_of(shapes, target))
    missing = [problem for problem in problems if problem not in table.plans]
    print(f"{target.name}: {len(missing)} of {len(problems)} entries to tune for {path}", flush=True)
    if not missing:
        return
    folder.mkdir(parents=True, exist_ok=True)
    write_table(path, table)  # so that a folder that cannot be written fails now
    torch.manual_seed(0)
    trial_of = functools.partial(Trial, dtype=dtype, device="cuda", target=target)
    with compilers(dtype, triton.runtime.driver.active.get_current_target(), target) as pool:
        _save_each(path, table, search(missing, target, trial_of, pool.fits), len(missing))
