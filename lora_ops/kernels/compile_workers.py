"""Fills Triton's cache from forked processes.

A fifth of a compile holds Python's lock, so a model's kernels take ten seconds or more in any number of
threads. A fork needs no imports and no pickled kernel. It never touches the GPU, and gives nothing back:
this process then finds each kernel in the cache, or else compiles it itself.
"""

import gc
import os
import signal
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

VARIABLE = "LORA_OPS_COMPILE_PROCESSES"
_INDEX_BYTES = 2
_MOST_JOBS = 2048  # whose indices fit in any pipe
# For each round of jobs. A worker could wait for ever on a lock that another thread held at the fork.
_PATIENCE_SECONDS = 60


def most_processes() -> int:
    """One for each core that this process may use, unless the environment gives a number."""
    if given := os.environ.get(VARIABLE, ""):
        if not given.isdecimal():
            raise ValueError(f"{VARIABLE} must be a number, or 0 to compile in threads, got {given!r}")
        return int(given)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


def run_in_forks(jobs: Sequence[Callable[[], object]]) -> None:
    """Runs the jobs for what they write to disk, and waits. Any of them may fail or be left out."""
    jobs = jobs[:_MOST_JOBS]
    if (count := min(most_processes(), len(jobs))) < 2:
        return
    queue, writer = os.pipe()
    os.write(writer, b"".join(index.to_bytes(_INDEX_BYTES, "little") for index in range(len(jobs))))
    os.close(writer)
    workers: list[int] = []
    try:
        with suppress(OSError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of the locks, for which there is a timeout
            for _ in range(count):
                if not (pid := os.fork()):
                    _work(jobs, queue)
                workers.append(pid)
        deadline = time.monotonic() + _PATIENCE_SECONDS * (1 + len(jobs) // count)
        while workers and time.monotonic() < deadline:
            time.sleep(0.02)
            workers = [pid for pid in workers if _is_running(pid)]
    finally:
        os.close(queue)
        for pid in filter(_is_running, workers):
            os.kill(pid, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _work(jobs: Sequence[Callable[[], object]], queue: int) -> NoReturn:
    try:
        gc.disable()  # A collection would copy every page, and could free a tensor on the GPU.
        while index := os.read(queue, _INDEX_BYTES):
            with suppress(Exception):
                jobs[int.from_bytes(index, "little")]()
    finally:
        os._exit(0)


def _is_running(pid: int) -> bool:
    with suppress(ChildProcessError):
        return os.waitpid(pid, os.WNOHANG) == (0, 0)
    return False
