"""The suite `vllm`: `lora_shrink` and `lora_expand` from lora-ops and from vLLM, called in the same way.

The layers and the method are the dense suite's, under CUDA graphs. "plugin" is the single op that the
plugin runs for a linear layer in place of the two calls.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.bench import dense, results
from lora_ops.bench.cases import Case
from lora_ops.bench.driver import Benchmark, Suite
from lora_ops.bench.peers import vllm
from lora_ops.bench.results import OVERHEAD, Json
from lora_ops.bench.workload import DenseLayer, LayerCall
from lora_ops.integrations.engine.slots import TokenSlots
from lora_ops.integrations.vllm import calls, serving
from lora_ops.measure import random_tensors

CASES = (
    Case(1, adapters=1),
    Case(8, adapters=4),
    Case(32),
    Case(32, rank=64),
    Case(64, adapters=32),
    Case(128),
    Case(256, adapters=16, rank=32),
    Case(512),
    Case(2048, "runs", adapters=3),
    Case(8192, "runs", adapters=7),
    Case(8192, "runs", adapters=7, rank=64),
)

_MAX_TOKENS = CASES[-1].rows  # as in a server, the routing has room for the largest batch
_COMPILER_BYTES = 4 << 30  # of the GPU's memory, for each process that compiles


def _plugin(layers: Sequence[DenseLayer], slots: Tensor) -> list[LayerCall]:
    tokens = TokenSlots(layers[0].num_slots, _MAX_TOKENS, slots.device)
    tokens.assign(slots)

    def linear(layer: DenseLayer, x: Tensor) -> Tensor:
        y = F.linear(x, layer.weight)
        serving.shrink_and_expand(y, x, layer.adapters.a, layer.adapters.b, tokens, 1.0)
        return y

    return [functools.partial(linear, layer) for layer in layers]


_IMPLEMENTATIONS: dict[str, dense.Binder] = {
    "vllm": functools.partial(vllm.dense, max_tokens=_MAX_TOKENS),
    "lora-ops": functools.partial(vllm.shrink_then_expand, calls, max_tokens=_MAX_TOKENS),
    "plugin": _plugin,
}


@torch.no_grad()
def _compile(case: Case) -> None:
    like = random_tensors.default_like()
    Benchmark(dense.Blocks(like, 1).implementations(case, _IMPLEMENTATIONS), like.device)


def _compile_all() -> None:
    """Fills Triton's cache from many processes. What fails there is left for the timed run to report."""
    free_bytes, _ = torch.cuda.mem_get_info()
    processes = min(len(CASES), os.cpu_count() or 1, free_bytes // _COMPILER_BYTES)
    if processes > 1:
        print(f"Compiling in {processes} processes", flush=True)
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            for case in CASES:
                pool.submit(_compile, case)


def _set_up(like: Tensor) -> None:
    if not like.is_cuda:
        raise ValueError("--suite vllm needs a GPU, and PyTorch finds none")
    try:
        vllm.load(vllm.OPS)
    except ImportError as error:
        raise ImportError(f"--suite vllm needs vLLM's kernels: {error}") from None
    _compile_all()


def _print(label: str, base: str, overheads: Mapping[str, float]) -> None:
    speed_up = f"{overheads['vllm'] / overheads['lora-ops']:.2f}x" if overheads["lora-ops"] > 0 else ""
    print(
        f"{label:36}{base:>9}",
        *(f"{overhead:9.1%}" for overhead in overheads.values()),
        f"{speed_up:>9}",
        flush=True,
    )


class VllmCalls(Suite):
    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        _set_up(like)
        machine = results.machine_of(like, "vllm")
        self.cases, self.records, self._saved, self._device = CASES, [], saved, like.device
        saved.update(complete=False, machine=machine, records=self.records)
        print(f"\nvLLM's calls, Llama-3-8B block: time added to the base layers; {results.describe(machine)}")
        print(f"{'case':36}{'base us':>9}", *(f"{name:>9}" for name in (*_IMPLEMENTATIONS, "speed-up")))
        self._blocks = dense.Blocks(like)

    def measure(self, case: Case) -> Iterator[Json]:
        benchmark = Benchmark(self._blocks.implementations(case, _IMPLEMENTATIONS), self._device)
        outcomes = benchmark.outcomes("graph", self._blocks.count)
        times = {name: outcome["us"] for name, outcome in outcomes.items()}
        overheads = {name: times[name] / times["base"] - 1 for name in _IMPLEMENTATIONS}
        _print(case.name, f"{times['base']:.1f}", overheads)
        yield {"case": case._asdict(), "us": times, OVERHEAD: overheads}

    def finish(self) -> None:
        means = {
            name: statistics.mean(record[OVERHEAD][name] for record in self.records)
            for name in _IMPLEMENTATIONS
        }
        _print("mean", "", means)
        self._saved["mean_overhead"] = means
