"""The suites `moe` and `moe-busy`: whole expert layers, routing included, in 16 bits, FP8 and 4 bits.

The base is vLLM's Triton experts. Where they are missing, and for 4 bits, it is `moe` without adapters.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lora_ops
from lora_ops import reference
from lora_ops.bench import results, workload
from lora_ops.bench.cases import Case
from lora_ops.bench.driver import Benchmark, Implementation, Suite, Variant
from lora_ops.bench.results import OVERHEAD, Json
from lora_ops.bench.workload import ExpertBatch, ExpertLayer, ExpertShape
from lora_ops.measure.accuracy import row_error

Forward = Callable[[ExpertLayer], Tensor]

MODELS = {
    "Qwen3-30B-A3B": workload.QWEN3_30B_A3B,
    "GPT-OSS-120B": ExpertShape(hidden=2880, inner=2880, experts=128, top_k=4),
    "small": ExpertShape(hidden=256, inner=128, experts=8, top_k=2),
}
_LAYERS = 2  # with weights of their own, so that none stays in the L2 cache
_CHECKED_TOKENS = 8
_COLUMNS = ("plain", "idle", "moe", "added")


class LayerCase(NamedTuple):
    model: str
    batch: Case
    quantization: str = ""

    @property
    def name(self) -> str:
        rows, _, adapters, rank, *_ = self.batch
        return f"{self.model} {self.quantization}".strip() + f", {rows} tokens, {adapters} x rank {rank}"


def _cases(model: str, *sizes: tuple[int, int, int]) -> list[LayerCase]:
    return [LayerCase(model, Case(rows, "uniform", adapters, rank)) for rows, adapters, rank in sizes]


_QWEN = _cases(
    "Qwen3-30B-A3B", (1, 1, 16), (8, 4, 16), (64, 8, 16), (512, 8, 16), (2048, 1, 32), (8192, 3, 16)
)
_GPT_OSS = _cases("GPT-OSS-120B", (16, 4, 16), (256, 8, 16), (4096, 3, 32))
_CASES = [
    *_QWEN,
    *_GPT_OSS,
    *(case._replace(quantization=kind) for kind in ("fp8", "fp8_block", "int4") for case in _QWEN),
    *(case._replace(quantization="fp4") for case in _GPT_OSS),
]
# Six or more adapters meet an expert, in the mean.
_BUSY_CASES = [
    *_cases(
        "Qwen3-30B-A3B",
        *((*size, rank) for rank in (32, 64) for size in ((128, 16), (256, 8), (512, 8), (1024, 16))),
    ),
    *_cases("GPT-OSS-120B", (512, 8, 32), (1024, 8, 64)),
]
_CPU_CASES = [
    case._replace(quantization=kind)
    for kind in ("", "fp8_block", "int4")
    for case in _cases("small", (8, 4, 16))
]


def _call(
    function: Callable[..., Tensor], batch: ExpertBatch, is_adapted: bool, layer: ExpertLayer
) -> Tensor:
    adapters = (layer.adapters13, layer.adapters2) if is_adapted else (None, None)
    scales = {"w13_scale": layer.w13_scale, "w2_scale": layer.w2_scale}
    return function(layer.x, layer.w13, layer.w2, *adapters, *batch[:3], **scales)


def _implementations(layers: list[ExpertLayer], batch: ExpertBatch) -> dict[str, Implementation]:
    first, rows = layers[0], workload.sampled_rows(batch.slots, _CHECKED_TOKENS)
    sample = ExpertBatch(batch.slots[rows], batch.topk_ids[rows], batch.topk_weights[rows], *batch[3:])
    expected = [
        _call(reference.moe, sample, is_adapted, first._replace(x=first.x[rows]))
        for is_adapted in (False, True)
    ]

    def variant(forward: Forward, is_adapted: bool) -> Variant:
        return Variant(
            lambda: [forward(layer) for layer in layers],
            lambda: row_error(forward(first)[rows], expected[is_adapted], first.w13_scale is not None, 2),
        )

    def ours(assignment: ExpertBatch, has_adapters: bool, uses_them: bool) -> Implementation:
        return Implementation(
            lambda: variant(functools.partial(_call, lora_ops.moe, assignment, has_adapters), uses_them)
        )

    def on_vllm(is_adapted: bool) -> dict[str, Variant]:
        from lora_ops.bench.peers.vllm_experts import forwards

        return {
            name: variant(forward, is_adapted) for name, forward in forwards(first, batch, is_adapted).items()
        }

    found = {
        "plain": ours(batch, False, False),
        "idle": ours(batch._replace(slots=torch.full_like(batch.slots, -1)), True, False),
        "moe": ours(batch, True, True),
    }
    for name, is_adapted in (
        (("vllm", False), ("added", True)) if first.x.is_cuda and isinstance(first.w13, Tensor) else ()
    ):
        found[name] = Implementation(functools.partial(on_vllm, is_adapted), may_fail=True)
    return found


def _print(label: str, base: str, overheads: Mapping[str, float]) -> None:
    cells = (f"{overheads[name]:8.1%}" if name in overheads else " " * 8 for name in _COLUMNS)
    print(f"{label:52}{base:>14}", *cells, flush=True)


class Moe(Suite):
    gpu_cases, cpu_cases = _CASES, _CPU_CASES
    skips_large_cases = True

    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        machine = results.machine_of(like, "vllm")
        self.cases, self.records = self.gpu_cases if like.is_cuda else self.cpu_cases, []
        self._like, self._saved, self._notes = like, saved, set[str]()
        saved.update(complete=False, machine=machine, records=self.records)
        print(f"\nWhole expert layers: time added to the base; {results.describe(machine)}")
        print(f"{'case':52}{'base us':>14}", *(f"{name:>8}" for name in _COLUMNS))

    def measure(self, case: LayerCase) -> Iterator[Json]:
        shape, like = MODELS[case.model], self._like
        layers = [
            workload.random_expert_layer(shape, case.batch.rows, case.batch.ranks, case.quantization, like)
            for _ in range(_LAYERS if like.is_cuda else 1)
        ]
        batch = workload.random_expert_batch(shape, case.batch.slots(like.device), case.batch.num_slots)
        benchmark = Benchmark(_implementations(layers, batch), like.device)
        outcomes = benchmark.outcomes("graph" if like.is_cuda else "eager", len(layers))
        times = {name: outcome["us"] for name, outcome in outcomes.items() if "us" in outcome}
        base = "vllm" if "vllm" in times else "plain"
        overheads = {name: time / times[base] - 1 for name, time in times.items() if name != base}
        _print(case.name, f"{base} {times[base]:.1f}", overheads)
        notes = {f"  {name}: {outcome['note']}" for name, outcome in outcomes.items() if "note" in outcome}
        for note in notes - self._notes:
            self._notes.add(note)
            print(note)
        described = case._asdict() | {"batch": case.batch._asdict()}
        yield {"case": described, "base": base, "implementations": outcomes, OVERHEAD: overheads}

    def finish(self) -> None:
        means: dict[str, Any] = {}
        for kind in dict.fromkeys(record["case"]["quantization"] for record in self.records):
            rows = [record[OVERHEAD] for record in self.records if record["case"]["quantization"] == kind]
            names = [name for name in _COLUMNS if all(name in row for row in rows)]
            means[kind] = {name: statistics.mean(row[name] for row in rows) for name in names}
            _print(f"mean {kind}", "", means[kind])
        self._saved["mean_overhead"] = means


class BusyMoe(Moe):
    gpu_cases, cpu_cases = _BUSY_CASES, _cases("small", (64, 8, 32))
