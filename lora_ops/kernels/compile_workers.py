"""Fills Triton's cache from forked processes.

A fifth of a compile holds Python's lock, so a model's kernels take ten seconds or more in any number of
threads. A fork needs no imports and no pickled kernel. It never touches the GPU, and gives nothing back:
this process then finds each kernel in the cache, or else compiles it itself.
"""

import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

VARIABLE = "LORA_OPS_COMPILE_PROCESSES"
_MOST_BY_DEFAULT = 16
_INDEX_BYTES = 2
_MOST_JOBS = 2048  # whose indices fit in any pipe
# For one job. A worker could wait for ever on a lock that another thread held at the fork.
_PATIENCE_SECONDS = 90


def most_processes() -> int:
    """Returns the number that the environment gives, or else this rank's share of the cores, up to 16."""
    if sys.platform != "linux":
        return 0
    if not (given := os.environ.get(VARIABLE)):
        return min(len(os.sched_getaffinity(0)) // _local_ranks()[1], _MOST_BY_DEFAULT)
    if not given.isdecimal():
        raise ValueError(f"{VARIABLE} must be a number, or 0 to compile in threads, got {given!r}")
    return int(given)


def _local_ranks() -> tuple[int, int]:
    """This process's rank on its machine, and the number of ranks there, as `torchrun` sets them."""
    rank, count = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    return (int(rank), max(int(count), 1)) if rank.isdecimal() and count.isdecimal() else (0, 1)


def run_in_forks(jobs: Sequence[Callable[[], object]]) -> None:
    """Runs the jobs for what they write to disk, and waits. Any of them may fail or be left out."""
    jobs = jobs[:_MOST_JOBS]
    if (count := min(most_processes(), len(jobs))) < 2:
        return
    # Ranks have the same jobs. Each starts at another, and finds the rest in the cache.
    rank, ranks = _local_ranks()
    first = len(jobs) * rank // ranks
    jobs = [*jobs[first:], *jobs[:first]]
    queue, writer = os.pipe()
    os.write(writer, b"".join(index.to_bytes(_INDEX_BYTES, "little") for index in range(len(jobs))))
    os.close(writer)
    workers: list[int] = []
    try:
        with suppress(OSError), _holding_signals(), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of the locks, for which there is a timeout
            for _ in range(count):
                if not (pid := os.fork()):
                    _work(jobs, queue)
                workers.append(pid)
        # For a worker that hangs before it has set its own timer.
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


@contextmanager
def _holding_signals() -> Iterator[None]:
    """A Ctrl-C that reached a worker before `_work` would unwind it into a second copy of the program."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _work(jobs: Sequence[Callable[[], object]], queue: int) -> NoReturn:
    try:
        gc.disable()  # A collection would copy every page, and could free a tensor on the GPU.
        _drop_signal_handlers()
        _drop_descriptors(kept=queue)
        while index := os.read(queue, _INDEX_BYTES):
            signal.setitimer(signal.ITIMER_REAL, _PATIENCE_SECONDS)
            with suppress(Exception):
                jobs[int.from_bytes(index, "little")]()
    finally:
        os._exit(0)


def _drop_signal_handlers() -> None:
    """A scheduler signals the whole process group, and a trainer's handler would save from each worker."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if number == signal.SIGALRM or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _drop_descriptors(kept: int) -> None:
    """Lets go of the program's sockets, file locks, output and GPU.

    They are not closed, since the objects that own them would then use the numbers of newer files.
    """
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {kept, null}:
        os.dup2(null, descriptor)


def _is_running(pid: int) -> bool:
    with suppress(ChildProcessError):
        return os.waitpid(pid, os.WNOHANG) == (0, 0)
    return False
