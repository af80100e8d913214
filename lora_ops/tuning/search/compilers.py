"""Worker processes that compile candidate plans into Triton's cache, while the main process times others."""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch

from lora_ops import _compat
from lora_ops.core.shapes import Op
from lora_ops.core.target import Target
from lora_ops.kernels.ahead_of_time import compiling
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning.search.expert_trial import trial_of
from lora_ops.tuning.search.trial import Problem

_MOST_WORKERS = 32
_trial = functools.lru_cache(maxsize=256)(trial_of)


def _start_worker() -> None:
    """Makes a worker give way to the timing, leave Ctrl-C to its parent, and end with it."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    os.nice(19)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()


def _fits(problem: Problem, plan: Plan, dtype: torch.dtype, gpu: Any, target: Target) -> bool:
    """Compiles a plan's kernels, in a worker. Tells whether they fit the GPU's shared memory."""
    trial = _trial(problem, dtype, "meta")
    with compiling(gpu, target) as kernels:
        trial.run(plan)
    # If this fails, the first launch does it.
    with suppress(Exception):
        for kernel in kernels:
            _compat.build_launcher(kernel)
    return all(kernel.metadata.shared <= target.shared_memory for kernel in kernels)


class Compilers:
    """Hands plans to the workers, once for each distinct set of kernels."""

    def __init__(self, pool: ProcessPoolExecutor, dtype: torch.dtype, gpu: Any, target: Target) -> None:
        self._pool, self._setting = pool, (dtype, gpu, target)
        self._jobs: dict[object, Future[bool]] = {}

    def fits(self, problem: Problem, plan: Plan) -> Future[bool]:
        """Starts to compile a plan. The answer is whether it fits the GPU's shared memory."""
        # The kernels are compiled for neither the row count nor the program count, bar the base GEMM.
        shape = problem.shape._replace(rows=0) if problem.op is Op.ADD else problem.shape
        key = (shape, plan.strategy, *(config._replace(programs=0) for config in plan[1:]))
        if key not in self._jobs:
            self._jobs[key] = self._pool.submit(_fits, problem, plan, *self._setting)
        return self._jobs[key]


@contextmanager
def compilers(dtype: torch.dtype, gpu: Any, target: Target) -> Iterator[Compilers]:
    """Starts the workers, and stops them at the exit."""
    # A plain fork would inherit the CUDA context, and a spawn would import PyTorch once for each worker.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, _compat.COMPILER_MODULE])
    workers = max(1, min(len(os.sched_getaffinity(0)) - 1, _MOST_WORKERS))
    pool = ProcessPoolExecutor(workers, context, _start_worker)
    try:
        yield Compilers(pool, dtype, gpu, target)
    finally:
        pool.shutdown(cancel_futures=True)
