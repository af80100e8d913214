"""Compiles launches, several at a time."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton

from lora_ops import _compat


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


@contextmanager
def ahead_of_use(on_new_kernel: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Inside, `compile_launches` only starts the compiles, in threads. Leaving waits for them all."""
    started: dict[Any, None] = {}

    def note(kernel: Any) -> None:
        if kernel not in started:
            started[kernel] = None
            on_new_kernel()

    token = _on_new_kernel.set(note)
    try:
        with ThreadPoolExecutor(os.cpu_count(), "lora-ops-compiler") as threads:
            with _compat.compiling_in(threads):
                yield
            for kernel in started:
                threads.submit(lambda kernel: _compat.build_launcher(kernel.result()), kernel)
    finally:
        _on_new_kernel.reset(token)
