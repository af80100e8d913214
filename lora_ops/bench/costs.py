"""What slots, ranks, routing, the host and scratch cost on a GPU: python -m lora_ops.bench.costs

The workloads are the four linear layers of a Llama-3-8B block and the experts of a Qwen3-30B-A3B
block, in bfloat16. The word `dense` or `experts` picks one. docs/performance.md has the method and
the figures.
"""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

import lora_ops
from lora_ops.bench import dense, experts, workload
from lora_ops.bench.peers import vllm
from lora_ops.bench.timing import Step, gpu_times, host_times
from lora_ops.bench.workload import LLAMA_3_8B_BLOCK, QWEN3_30B_A3B, Layer, Linear, checked_error

_ACTIVE = 4


def _layers(weights: Sequence[Tensor], num_slots: int, rank: int, capacity: int) -> list[Layer]:
    return dense.random_layers(LLAMA_3_8B_BLOCK, weights, [rank] * num_slots, capacity)


def _slots(rows: int, num_slots: int) -> Tensor:
    """Four adapters spread over the slots, their rows shuffled."""
    return (torch.randperm(rows, device="cuda") % _ACTIVE * (num_slots // _ACTIVE)).int()


def _input(rows: int, weight: Tensor) -> Tensor:
    return workload.random_input((rows, weight.shape[1]), weight)


def _adapted_forward(x: Tensor, layers: Sequence[Layer], num_slots: int) -> Step:
    slots = _slots(len(x), num_slots)
    linears = dense.fused(layers, slots)
    for layer, linear in zip(layers[: len(LLAMA_3_8B_BLOCK)], linears, strict=False):
        sample = _input(len(x), layer.weight)
        checked_error(linear(sample), sample, layer, slots)
    return functools.partial(dense.forward, x, layers, linears)


def _slots_and_ranks(weights: Sequence[Tensor], rows: int) -> None:
    x, steps = _input(rows, weights[0]), {}
    for num_slots, rank, capacity in ((8, 16, 16), (64, 16, 16), (8, 16, 64), (8, 64, 64)):
        layers = _layers(weights, num_slots, rank, capacity)
        steps[f"rank {rank} in {num_slots} slots of rank {capacity}"] = _adapted_forward(x, layers, num_slots)
    steps["base"] = functools.partial(dense.forward, x, layers, dense.base(layers))
    times = gpu_times(steps, rounds=75)
    base = times.pop("base")
    for name, time in times.items():
        print(f"tax, {rows} rows, {name}: {time / base - 1:.1%}")


def _routing(rows: int, num_slots: int, repeats: int = 20) -> None:
    slots = torch.randint(-1, num_slots, (rows,), device="cuda", dtype=torch.int32)
    time = gpu_times({"route": lambda: [lora_ops.route(slots, num_slots) for _ in range(repeats)]})["route"]
    print(f"route, {rows} rows, {num_slots} slots: {time / repeats:.1f} us")


def _host(layers: Sequence[Layer], rows: int) -> None:
    slots, inputs = _slots(rows, 8), [_input(rows, layer.weight) for layer in layers]
    entrants = {"lora-ops": dense.fused(layers, slots)}
    if importlib.util.find_spec("vllm"):
        entrants["vLLM"] = vllm.dense(layers, slots)

    def block(linears: Sequence[Linear]) -> list[Tensor]:
        return [linear(x) for linear, x in zip(linears, inputs, strict=True)]

    times = host_times({name: functools.partial(block, own) for name, own in entrants.items()}, rounds=200)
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


def _expert_slots(like: Tensor, rank: int = 16) -> None:
    shape = QWEN3_30B_A3B
    adapters = {
        num_slots: [
            workload.random_expert_adapters(shape, [rank] * num_slots, rank, like)
            for _ in range(experts.BLOCKS)
        ]
        for num_slots in (8, 64)
    }
    for tokens in (16, 512):
        few, steps = workload.random_expert_batch(shape, _slots(tokens, 8), 8), {}
        for num_slots, own in adapters.items():
            # The same tokens share adapters and experts, so that only the number of slots differs.
            batch = few._replace(slots=few.slots * (num_slots // 8), num_slots=num_slots)
            blocks = [workload.random_expert_block(shape, tokens, *pair) for pair in own]
            block_steps = experts.ours(blocks, batch)
            experts.checker(blocks[-1], batch)(block_steps[-1], True)
            steps[f"{num_slots} slots"] = functools.partial(experts.in_turn, block_steps)
        times = gpu_times(steps, rounds=75)
        for name, time in times.items():
            print(
                f"experts' block, {tokens} tokens, rank {rank} in {name}: {time / experts.BLOCKS:.1f} us"
                f" ({time / times['8 slots'] - 1:+.1%})"
            )


def _expert_routing(tokens: int, num_slots: int, repeats: int = 20) -> None:
    batch = workload.random_expert_batch(QWEN3_30B_A3B, _slots(tokens, num_slots), num_slots)
    route = functools.partial(lora_ops.route_moe, batch.slots, batch.topk_ids, num_slots, batch.num_experts)
    time = gpu_times({"route": lambda: [route() for _ in range(repeats)]})["route"]
    print(f"route_moe, {tokens} tokens, {num_slots} slots: {time / repeats:.1f} us")


def _dense_costs(like: Tensor) -> None:
    weights = dense.random_weights(LLAMA_3_8B_BLOCK * dense.BLOCKS, like)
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


def _expert_costs(like: Tensor) -> None:
    _expert_slots(like)
    for tokens in (1, 16, 128, 512, 4096):
        for num_slots in (8, 64):
            _expert_routing(tokens, num_slots)


def main(arguments: Sequence[str] | None = None) -> None:
    parts = {"dense": _dense_costs, "experts": _expert_costs}
    parser = argparse.ArgumentParser(prog="python -m lora_ops.bench.costs")
    parser.add_argument("part", nargs="?", choices=list(parts), help="default: both")
    wanted = parser.parse_args(arguments).part
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    torch.manual_seed(0)
    like = torch.empty(0, dtype=torch.bfloat16, device="cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in [wanted] if wanted else parts:
        parts[name](like)


if __name__ == "__main__":
    main()
