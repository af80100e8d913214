"""Times several steps against each other, in shuffled turns, so that clock drift falls on all alike."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import torch

Step = Callable[[], object]

_EVICTOR_BYTES = 256 << 20


def _turns(steps: Mapping[str, object], rounds: int) -> Iterator[str]:
    for turn in range(rounds):
        yield from random.Random(turn).sample(list(steps), len(steps))


def _capture(step: Step) -> torch.cuda.CUDAGraph:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def gpu_times(steps: Mapping[str, Step], rounds: int = 25) -> dict[str, float]:
    """Median microseconds for a replay of each step's CUDA graph, from a cold L2 cache."""
    graphs = {name: _capture(step) for name, step in steps.items()}
    evictor = torch.ones(_EVICTOR_BYTES // 4, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in steps}
    for name in _turns(steps, rounds):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        evictor.sum()
        start.record()
        graphs[name].replay()
        end.record()
        events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs)
        for name, pairs in events.items()
    }


def host_times(steps: Mapping[str, Step], rounds: int = 25) -> dict[str, float]:
    """Median microseconds until each step returns. On a GPU that is the time to queue its work."""
    for step in steps.values():
        step()
    times: dict[str, list[float]] = {name: [] for name in steps}
    for name in _turns(steps, rounds):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start = time.perf_counter()
        steps[name]()
        times[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(samples) for name, samples in times.items()}
