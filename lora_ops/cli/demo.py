"""`lora-ops demo`: a compiled batch of mixed adapters, checked and timed. It downloads nothing."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor

import lora_ops
from lora_ops.bench.timing import gpu_times, host_times
from lora_ops.bench.workload import LLAMA_3_8B_BLOCK, Layer, checked_error, random_adapters, random_weight

_ROWS = 32
_RANKS = (16, 8, 16, 4)


def _adapted(x: Tensor, layer: Layer, routing: Tensor) -> Tensor:
    return lora_ops.linear(x, layer.weight, layer.adapters, routing)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo has no flags."""


def run(options: argparse.Namespace) -> None:
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    slices: tuple[int, ...]
    in_features, slices = LLAMA_3_8B_BLOCK[2]
    if not on_gpu:
        in_features, slices = in_features // 2, tuple(size // 4 for size in slices)
    # Before Ampere, and on most CPUs, bfloat16 is emulated.
    has_bfloat16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    x = torch.randn(_ROWS, in_features, dtype=dtype, device="cuda" if on_gpu else "cpu")
    layer = Layer(
        random_weight((sum(slices), in_features), x),
        random_adapters(in_features, slices, _RANKS, max(_RANKS), x),
    )
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {dtype}, torch {torch.__version__}")
    print(
        f"{_ROWS} rows through a layer of {in_features} x {sum(slices)}; adapters of ranks {_RANKS}, or none"
    )

    # Inductor wants a C++ compiler on the CPU even for a graph with nothing to generate.
    compiled = torch.compile(_adapted, fullgraph=True, backend="inductor" if on_gpu else "aot_eager")
    for attempt in ("compiled", "new assignment, same graph"):
        slots = torch.randint(-1, len(_RANKS), (_ROWS,), device=x.device)
        routing = lora_ops.route(slots, len(_RANKS))
        with torch.compiler.set_stance("default" if attempt == "compiled" else "fail_on_recompile"):
            error = checked_error(compiled(x, layer, routing), x, layer, slots)
        print(f"{attempt}: the worst row is within {error:.1e} of float64")

    steps = {"base": lambda: F.linear(x, layer.weight), "adapted": lambda: compiled(x, layer, routing)}
    times = gpu_times(steps) if on_gpu else host_times(steps)
    print(f"base layer     {times['base']:9.1f} us")
    print(f"with adapters  {times['adapted']:9.1f} us  ({times['adapted'] / times['base'] - 1:+.1%})")
