"""Compiles launches, several at a time."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
import triton

from lora_ops import _compat
from lora_ops.kernels import compile_workers


@dataclasses.dataclass
class Launch:
    """One launch of a kernel, on placeholders."""

    kernel: triton.JITFunction
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    is_compiled: bool = False
    compiled: Any = None  # stays None in Triton's interpreter

    def compile(self) -> Any:
        _compat.settle_cache_keys(self.kernel, self.arguments)
        return self.kernel.run(*self.arguments, grid=(self.programs,), warmup=True, **self.options)


# Inside `ahead_of_use`: what to tell of each kernel that is not compiled yet.
_on_new_kernel: ContextVar[Callable[[Any], None] | None] = ContextVar("on_new_kernel", default=None)


def compile_launches(launches: Sequence[Launch], device: torch.device) -> None:
    """Compiles and loads the launches' kernels.

    Raises one of `_compat.resource_errors` if one does not fit.
    """
    launches = [launch for launch in launches if not launch.is_compiled]
    if device.type != "cuda":  # in the interpreter, or for a GPU that is not there
        for launch in launches:
            launch.compiled, launch.is_compiled = launch.compile(), True
        return
    with torch.cuda.device(device):
        if is_ahead_of_use():
            _start(launches)
            return
        with ahead_of_use():
            _start(launches)
        for launch in launches:
            # An error in another thread was dropped, and is met again here.
            launch.compiled = _compat.loaded(launch.compiled or launch.compile())
            launch.is_compiled = True


def _start(launches: Sequence[Launch]) -> None:
    on_new_kernel = _on_new_kernel.get()
    assert on_new_kernel is not None
    for launch in launches:
        if _compat.is_still_compiling(kernel := launch.compile()):
            on_new_kernel(kernel)
        else:
            launch.compiled = kernel


def is_ahead_of_use() -> bool:
    return _on_new_kernel.get() is not None


class _Compiles(Executor):
    """Collects the compiles that Triton submits, to run them all together."""

    def __init__(self) -> None:
        self.jobs: dict[Future[Any], Callable[[], Any]] = {}

    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.jobs[future := Future[Any]()] = functools.partial(_with_launcher, job, *args, **kwargs)
        return future

    def run(self, may_fork: bool) -> None:
        if may_fork:
            compile_workers.run_in_forks(
                [job for key, job in self.jobs.items() if _compat.lacks_on_disk(key)]
            )
        with ThreadPoolExecutor(os.cpu_count(), "lora-ops-compiler") as threads:
            for future, job in self.jobs.items():
                threads.submit(_settle, future, job)

    def abandon(self) -> None:
        """Ends those that have not run, which Triton would wait for."""
        for future in self.jobs:
            if not future.done():
                future.set_exception(RuntimeError("the compile was abandoned"))


def _with_launcher(job: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kernel = job(*args, **kwargs)
    with suppress(Exception):  # Loading the kernel will meet the same error.
        _compat.build_launcher(kernel)
    return kernel


def _settle(future: Future[Any], job: Callable[[], Any]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)


@contextmanager
def ahead_of_use(on_new_kernel: Callable[[], None] = lambda: None, may_fork: bool = False) -> Iterator[None]:
    """Inside, `compile_launches` only notes the compiles. Leaving runs them side by side, and waits.

    They run in threads. With `may_fork`, which is for dozens of kernels, processes fill the cache first.
    """
    started: dict[Any, None] = {}

    def note(kernel: Any) -> None:
        if kernel not in started:
            started[kernel] = None
            on_new_kernel()

    token, compiles = _on_new_kernel.set(note), _Compiles()
    try:
        with _compat.compiling_in(compiles):
            try:
                yield
                compiles.run(may_fork)
            finally:
                compiles.abandon()
    finally:
        _on_new_kernel.reset(token)
