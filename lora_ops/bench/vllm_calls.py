"""The suite `vllm`: `lora_shrink` and `lora_expand` from lora-ops and from vLLM, called in the same way.

The layers and the method are the dense suite's, under CUDA graphs. "plugin" is the single op that the
plugin runs for a linear layer in place of the two calls.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.bench import dense, race, results, sweeping, workload
from lora_ops.bench.cases import Case
from lora_ops.bench.peers.common import load
from lora_ops.bench.race import Entrant, Entry, Race
from lora_ops.bench.workload import LLAMA_3_8B_BLOCK, Layer, Linear, WrongRowError
from lora_ops.integrations.vllm import calls, serving

VERSION = 1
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

_VLLM = "vllm.lora.ops.triton_ops"
_COMPILER_BYTES = 4 << 30  # of the GPU's memory, for each process that compiles


def _prepared(library: Any, layers: Sequence[Layer], slots: Tensor) -> Any:
    """As in a server, it has room for the largest batch."""
    meta = library.LoRAKernelMeta.make(len(layers[0].adapters.a[0]), CASES[-1].rows, slots.device)
    meta.prepare_tensors(slots)
    return meta


def _pair(library: Any, layers: Sequence[Layer], slots: Tensor) -> list[Linear]:
    """With the grid specialised to the number of active adapters, which is vLLM's faster setting."""
    meta = _prepared(library, layers, slots)

    def linear(layer: Layer, x: Tensor) -> Tensor:
        a, b, *_ = layer.adapters
        y = F.linear(x, layer.weight)
        hidden = x.new_empty((len(a), len(x), a[0].shape[1]), dtype=torch.float32)
        library.lora_shrink(x, a, hidden, *meta.meta_args(len(x), True), 1.0)
        library.lora_expand(hidden, b, y, *meta.meta_args(len(x), True), offset_start=0, add_inputs=True)
        return y

    return [functools.partial(linear, layer) for layer in layers]


def _vllm_pair(layers: Sequence[Layer], slots: Tensor) -> list[Linear]:
    # These are keyed by address alone, so they go stale between cases.
    load(f"{_VLLM}.utils")._LORA_A_PTR_DICT.clear()
    load(f"{_VLLM}.utils")._LORA_B_PTR_DICT.clear()
    return _pair(load(_VLLM), layers, slots)


def _plugin(layers: Sequence[Layer], slots: Tensor) -> list[Linear]:
    meta = _prepared(calls, layers, slots)

    def linear(layer: Layer, x: Tensor) -> Tensor:
        y = F.linear(x, layer.weight)
        serving.shrink_and_expand(y, x, layer.adapters.a, layer.adapters.b, meta, 1.0)
        return y

    return [functools.partial(linear, layer) for layer in layers]


_ENTRANTS: dict[str, Callable[[Sequence[Layer], Tensor], list[Linear]]] = {
    "vllm": _vllm_pair,
    "lora-ops": functools.partial(_pair, calls),
    "plugin": _plugin,
}


def _race(case: Case, weights: Sequence[Tensor]) -> Race:
    like, block = weights[0], len(LLAMA_3_8B_BLOCK)
    layers, slots = (
        dense.random_layers(LLAMA_3_8B_BLOCK, weights, case.ranks, case.rank),
        case.slots(like.device),
    )
    x, check = workload.random_input((case.rows, like.shape[1]), like), dense.checker(layers[:block], slots)

    def entries(name: str) -> dict[str, Entry]:
        linears = _ENTRANTS[name](layers, slots)
        return {"": Entry(lambda: dense.forward(x, layers, linears), lambda: check(linears))}

    base = {"": Entry(functools.partial(dense.forward, x, layers, dense.base(layers)))}
    entrants = {name: Entrant(functools.partial(entries, name)) for name in _ENTRANTS}
    return Race({"base": Entrant(lambda: base), **entrants}, len(weights) // block, floor_bytes=0)


@torch.no_grad()
def _compile(case: Case) -> None:
    weights = dense.random_weights(LLAMA_3_8B_BLOCK, sweeping.usual_like())
    for entrant in _race(case, weights).entrants.values():
        entrant.entries()[""].step()


def _compile_all() -> None:
    """Fills Triton's cache from many processes. What fails there is left for the timed run to report."""
    free_bytes, _ = torch.cuda.mem_get_info()
    processes = min(len(CASES), os.cpu_count() or 1, free_bytes // _COMPILER_BYTES)
    if processes > 1:
        print(f"Compiling in {processes} processes", flush=True)
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
            for case in CASES:
                pool.submit(_compile, case)


def _measure(case: Case, weights: Sequence[Tensor]) -> dict[str, Any]:
    torch.manual_seed(0)
    try:
        outcomes = race.run(_race(case, weights), ["graph"], weights[0].device)["graph"]
    except WrongRowError as error:
        raise WrongRowError(f"wrong values at {case.name}, from {error}") from None
    times = {name: outcome["us"] for name, outcome in outcomes.items()}
    taxes = {name: times[name] / times["base"] - 1 for name in _ENTRANTS}
    return {"case": case._asdict(), "us": times, "tax": taxes}


def _print(name: str, base: str, taxes: Mapping[str, float]) -> None:
    speed_up = f"{taxes['vllm'] / taxes['lora-ops']:.2f}x" if taxes["lora-ops"] > 0 else ""
    print(f"{name:36}{base:>9}", *(f"{tax:9.1%}" for tax in taxes.values()), f"{speed_up:>9}", flush=True)


def _run_cases(like: Tensor, path: Path) -> None:
    machine = results.machine_of(like, "vllm")
    saved: dict[str, Any] = {"version": VERSION, "complete": False, "machine": machine, "records": []}
    print(f"\nvLLM's calls, Llama-3-8B block: time added to the base layers; {results.describe(saved)}")
    print(f"{'case':36}{'base us':>9}", *(f"{name:>9}" for name in (*_ENTRANTS, "speed-up")))
    weights = dense.random_weights(LLAMA_3_8B_BLOCK * dense.BLOCKS, like)
    for case in CASES:
        record = _measure(case, weights)
        _print(case.name, f"{record['us']['base']:.1f}", record["tax"])
        saved["records"].append(record)
        results.write(saved, path)
    means = {name: statistics.mean(record["tax"][name] for record in saved["records"]) for name in _ENTRANTS}
    _print("mean", "", means)
    results.write(saved | {"complete": True, "mean_tax": means}, path)


def run(options: argparse.Namespace, path: Path) -> None:
    """If it raises, `path` holds the cases that ended before."""
    like = sweeping.usual_like()
    if not like.is_cuda:
        raise ValueError("--suite vllm needs a GPU, and PyTorch finds none")
    try:
        load(_VLLM)
    except ImportError as error:
        raise ImportError(f"--suite vllm needs vLLM's kernels: {error}") from None
    _compile_all()
    # Capture needs a stream other than the default one.
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        _run_cases(like, path)
