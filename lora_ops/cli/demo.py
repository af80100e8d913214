"""`lora-ops demo`: a compiled batch of mixed adapters, checked and timed. It downloads nothing."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor

import lora_ops
from lora_ops import Adapters, reference
from lora_ops.measure.accuracy import row_error
from lora_ops.measure.random_tensors import default_like, random_input, random_lora_weights, random_weight
from lora_ops.measure.timing import gpu_times, host_times

_ROWS = 32
_RANKS = (16, 8, 16, 4)
# in_features, and the out_features of each slice. On a GPU it is the gate/up projection of Llama-3-8B.
_GPU_LAYER = (4096, (14336, 14336))
_CPU_LAYER = (2048, (3584, 3584))


def _adapted(x: Tensor, weight: Tensor, adapters: Adapters, routing: Tensor) -> Tensor:
    return lora_ops.linear(x, weight, adapters, routing)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo has no flags."""


def run(options: argparse.Namespace) -> None:
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    in_features, slices = _GPU_LAYER if on_gpu else _CPU_LAYER
    x = random_input((_ROWS, in_features), default_like())
    weight = random_weight((sum(slices), in_features), x)
    adapters = Adapters(*random_lora_weights(in_features, slices, _RANKS, max(_RANKS), x))
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {x.dtype}, torch {torch.__version__}")
    print(
        f"{_ROWS} rows through a layer of {in_features} x {sum(slices)}; adapters of ranks {_RANKS}, or none"
    )

    # Inductor wants a C++ compiler on the CPU even for a graph with nothing to generate.
    compiled = torch.compile(_adapted, fullgraph=True, backend="inductor" if on_gpu else "aot_eager")
    for attempt in ("compiled", "new assignment, same graph"):
        slots = torch.randint(-1, len(_RANKS), (_ROWS,), device=x.device)
        routing = lora_ops.route(slots, len(_RANKS))
        with torch.compiler.set_stance("default" if attempt == "compiled" else "fail_on_recompile"):
            y = compiled(x, weight, adapters, routing)
        error = row_error(y, reference.linear(x, weight, adapters, slots))
        print(f"{attempt}: the worst row is within {error:.1e} of float64")

    steps = {"base": lambda: F.linear(x, weight), "adapted": lambda: compiled(x, weight, adapters, routing)}
    times = gpu_times(steps) if on_gpu else host_times(steps)
    print(f"base layer     {times['base']:9.1f} us")
    print(f"with adapters  {times['adapted']:9.1f} us  ({times['adapted'] / times['base'] - 1:+.1%})")
