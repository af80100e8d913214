"""What slots, ranks, routing, the host and scratch cost on a GPU: python -m lora_ops.bench.costs

The workload is the four linear layers of a Llama-3-8B block in bfloat16. docs/performance.md has
the method and the figures.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import lora_ops
from lora_ops.bench.timing import Step, gpu_times, host_times
from lora_ops.bench.workload import LLAMA_3_8B_BLOCK, Layer, checked_error, random_adapters, random_weight

_BLOCKS = 4  # with weights of their own, so that none stays in the L2 cache
_ACTIVE = 4


def _layers(weights: Sequence[Tensor], num_slots: int, rank: int, capacity: int) -> list[Layer]:
    return [
        Layer(weight, random_adapters(inputs, widths, [rank] * num_slots, capacity, weight))
        for weight, (inputs, widths) in zip(weights, LLAMA_3_8B_BLOCK * _BLOCKS, strict=False)
    ]


def _slots(rows: int, num_slots: int) -> Tensor:
    """Four adapters spread over the slots, their rows shuffled."""
    return (torch.randperm(rows, device="cuda") % _ACTIVE * (num_slots // _ACTIVE)).int()


def _input(rows: int, weight: Tensor) -> Tensor:
    return weight.new_empty(rows, weight.shape[1]).normal_()


def _forward(x: Tensor, layers: Sequence[Layer], linear: Callable[[Tensor, Layer], Tensor]) -> None:
    for layer in layers:
        x = linear(torch.tanh(x[:, : layer.weight.shape[1]]), layer)  # stands for the norm or activation


def _adapted_forward(x: Tensor, layers: Sequence[Layer], num_slots: int) -> Step:
    slots = _slots(len(x), num_slots)
    routing = lora_ops.route(slots, num_slots)

    def linear(x: Tensor, layer: Layer) -> Tensor:
        return lora_ops.linear(x, layer.weight, layer.adapters, routing)

    for layer in layers[: len(LLAMA_3_8B_BLOCK)]:
        sample = _input(len(x), layer.weight)
        checked_error(linear(sample, layer), sample, layer, slots)
    return functools.partial(_forward, x, layers, linear)


def _slots_and_ranks(weights: Sequence[Tensor], rows: int) -> None:
    x, steps = _input(rows, weights[0]), {}
    for num_slots, rank, capacity in ((8, 16, 16), (64, 16, 16), (8, 16, 64), (8, 64, 64)):
        layers = _layers(weights, num_slots, rank, capacity)
        steps[f"rank {rank} in {num_slots} slots of rank {capacity}"] = _adapted_forward(x, layers, num_slots)
    steps["base"] = functools.partial(_forward, x, layers, lambda x, layer: F.linear(x, layer.weight))
    times = gpu_times(steps, rounds=75)
    base = times.pop("base")
    for name, time in times.items():
        print(f"tax, {rows} rows, {name}: {time / base - 1:.1%}")


def _routing(rows: int, num_slots: int, repeats: int = 20) -> None:
    slots = torch.randint(-1, num_slots, (rows,), device="cuda", dtype=torch.int32)
    time = gpu_times({"route": lambda: [lora_ops.route(slots, num_slots) for _ in range(repeats)]})["route"]
    print(f"route, {rows} rows, {num_slots} slots: {time / repeats:.1f} us")


def _vllm_linear(slots: Tensor, num_slots: int) -> Callable[[Tensor, Layer], Tensor]:
    ops = importlib.import_module("vllm.lora.ops.triton_ops")
    meta = ops.LoRAKernelMeta.make(num_slots, len(slots), "cuda")
    meta.prepare_tensors(slots)
    routing = meta.meta_args(len(slots), True)

    def linear(x: Tensor, layer: Layer) -> Tensor:
        a, b, *_ = layer.adapters
        y = F.linear(x, layer.weight)
        hidden = x.new_empty((len(a), len(x), a[0].shape[1]), dtype=torch.float32)
        ops.lora_shrink(x, a, hidden, *routing, 1.0)
        ops.lora_expand(hidden, b, y, *routing, offset_start=0, add_inputs=True)
        return y

    return linear


def _host(layers: Sequence[Layer], rows: int) -> None:
    slots = _slots(rows, 8)
    routing, inputs = lora_ops.route(slots, 8), [_input(rows, layer.weight) for layer in layers]
    linears: dict[str, Callable[[Tensor, Layer], Tensor]] = {
        "lora-ops": lambda x, layer: lora_ops.linear(x, layer.weight, layer.adapters, routing)
    }
    if importlib.util.find_spec("vllm"):
        linears["vLLM"] = _vllm_linear(slots, 8)

    def block(linear: Callable[[Tensor, Layer], Tensor]) -> list[Tensor]:
        return list(map(linear, inputs, layers))

    times = host_times(
        {name: functools.partial(block, linear) for name, linear in linears.items()}, rounds=200
    )
    for name, time in times.items():
        print(f"host time a layer, {rows} rows, {name}: {time / len(layers):.0f} us")


def _scratch(weights: Sequence[Tensor], rows: int, rank: int) -> None:
    routing, shares = lora_ops.route(_slots(rows, 8), 8), []
    for weight, adapters in _layers(weights[: len(LLAMA_3_8B_BLOCK)], 8, rank, rank):
        x = _input(rows, weight)
        torch.cuda.reset_peak_memory_stats()
        y = lora_ops.linear(x, weight, adapters, routing)
        shares.append((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / y.nbytes)
        del y
    print(f"scratch over y's bytes, {rows} rows, rank {rank}, worst layer: {max(shares):.1%}")


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    torch.manual_seed(0)
    like = torch.empty(0, dtype=torch.bfloat16, device="cuda")
    weights = [random_weight((sum(widths), inputs), like) for inputs, widths in LLAMA_3_8B_BLOCK * _BLOCKS]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for rows in (32, 2048):
        _slots_and_ranks(weights, rows)
    for rows in (512, 16384):
        for num_slots in (8, 64, 1024):
            _routing(rows, num_slots)
    layers = _layers(weights[: len(LLAMA_3_8B_BLOCK)], 8, 16, 16)
    for rows in (32, 512):
        _host(layers, rows)
    for rank in (16, 64):
        _scratch(weights, 8192, rank)


if __name__ == "__main__":
    main()
