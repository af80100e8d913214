"""Times several steps against each other, in shuffled turns, so that clock drift falls on all alike."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor

Step = Callable[[], object]
Key = TypeVar("Key")

_EVICTOR_BYTES = 256 << 20


def _turns(steps: Mapping[Key, object], rounds: int) -> Iterator[Key]:
    for turn in range(rounds):
        yield from random.Random(turn).sample(list(steps), len(steps))


def _evictor(device: torch.device | str) -> Tensor:
    """Allocates a tensor so large that summing it pushes everything else out of the L2 cache."""
    return torch.ones(_EVICTOR_BYTES // 4, device=device)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def capture(step: Step, beside: torch.cuda.CUDAGraph | None = None) -> torch.cuda.CUDAGraph:
    """Warm a step up and capture it. It shares its scratch with the graph `beside`: replay them in turns."""
    step()
    # Libraries that keep scratch by stream must be captured on the stream that warmed them.
    stream = torch.cuda.current_stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(
        graph,
        pool=None if beside is None else beside.pool(),
        stream=None if stream == torch.cuda.default_stream() else stream,
    ):
        step()
    return graph


def gpu_times(steps: Mapping[Key, Step], rounds: int = 25) -> dict[Key, float]:
    """Measures the median microseconds for a replay of each step's CUDA graph, from a cold L2 cache."""
    return replay_times({name: capture(step) for name, step in steps.items()}, rounds)


def replay_times(graphs: Mapping[Key, torch.cuda.CUDAGraph], rounds: int = 25) -> dict[Key, float]:
    """Measures the median microseconds for a replay of each graph, from a cold L2 cache."""
    evictor = _evictor("cuda")
    events: dict[Key, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in graphs}
    for name in _turns(graphs, rounds):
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


def _clock_times(steps: Mapping[Key, Step], rounds: int, before: Step, after: Step) -> dict[Key, float]:
    for step in steps.values():
        step()
    times: dict[Key, list[float]] = {name: [] for name in steps}
    for name in _turns(steps, rounds):
        before()
        _synchronize()
        start = time.perf_counter()
        steps[name]()
        after()
        times[name].append(time.perf_counter() - start)
    return {name: 1e6 * statistics.median(samples) for name, samples in times.items()}


def host_times(steps: Mapping[Key, Step], rounds: int = 25) -> dict[Key, float]:
    """Measures the median microseconds until each step returns, which on a GPU only queues its work."""
    return _clock_times(steps, rounds, lambda: None, lambda: None)


def eager_times(steps: Mapping[Key, Step], device: torch.device, rounds: int = 0) -> dict[Key, float]:
    """Measures the median microseconds until each step's work is done, the host's part included."""
    if device.type == "cuda":
        return _clock_times(steps, rounds or 15, _evictor(device).sum, _synchronize)
    return _clock_times(steps, rounds or 5, lambda: None, lambda: None)


def copy_speed(device: torch.device) -> float:
    """Measures the bytes read and written in a microsecond, by a copy too large for any cache."""
    on_gpu = device.type == "cuda"
    source, target = torch.ones(2, 1 << (27 if on_gpu else 25), device=device)
    # A kernel, as the ops are: copy_ could go to a copy engine.
    steps = {"copy": lambda: torch.neg(source, out=target)}
    return 2 * source.nbytes / (gpu_times(steps) if on_gpu else eager_times(steps, device))["copy"]
