"""What slots, ranks, blends, invariance, routing, the host and scratch cost: python -m lora_ops.bench.costs

The workloads are the four linear layers of a Llama-3-8B block and the experts of a Qwen3-30B-A3B
block, in bfloat16. The word `dense` or `experts` picks one. docs/performance.md has the method and
the figures.
"""

import argparse
import functools
import importlib.util
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lora_ops
from lora_ops import reference
from lora_ops.bench import dense, driver, experts, workload
from lora_ops.bench.cases import Case
from lora_ops.bench.peers import vllm
from lora_ops.bench.results import Json
from lora_ops.bench.workload import QWEN3_30B_A3B, DenseLayer, LayerCall
from lora_ops.core import invariance
from lora_ops.measure.accuracy import row_error
from lora_ops.measure.random_tensors import random_input
from lora_ops.measure.timing import Step, gpu_times, host_times

_ACTIVE = 4
_ROUNDS = 75
_ROUTINGS = 20  # in one graph, since one is too short to time


def _slots(rows: int, num_slots: int, like: Tensor) -> Tensor:
    """Four adapters spread over the slots, their rows shuffled."""
    return (torch.randperm(rows, device=like.device) % _ACTIVE * (num_slots // _ACTIVE)).int()


def _slots_and_ranks(like: Tensor) -> None:
    blocks = dense.Blocks(like)
    for rows in (32, 2048):
        x, steps = random_input((rows, blocks.shape[0][0]), like), {}
        for num_slots, rank, capacity in ((8, 16, 16), (64, 16, 16), (8, 16, 64), (8, 64, 64)):
            layers, slots = blocks.random_layers([rank] * num_slots, capacity), _slots(rows, num_slots, like)
            linears = dense.via_linear(layers, slots)
            for layer, linear in zip(layers[: len(blocks.shape)], linears, strict=False):
                sample = layer.random_input(rows)
                row_error(linear(sample), reference.linear(sample, layer.weight, layer.adapters, slots))
            name = f"rank {rank} in {num_slots} slots of rank {capacity}"
            steps[name] = functools.partial(dense.forward, x, layers, linears)
        _print_overheads(steps, x, layers)


def _print_overheads(steps: Mapping[str, Step], x: Tensor, layers: Sequence[DenseLayer]) -> None:
    alone = functools.partial(dense.forward, x, layers, dense.base(layers))
    times = gpu_times({**steps, "base": alone}, _ROUNDS)
    base = times.pop("base")
    for name, time in times.items():
        print(f"overhead, {len(x)} rows, {name}: {time / base - 1:.1%}")


def _linears(
    layers: Sequence[DenseLayer], slots: Tensor, weights: Tensor | None, is_invariant: bool
) -> list[LayerCall]:
    routing = lora_ops.route(slots, layers[0].num_slots, weights)

    def linear(layer: DenseLayer, x: Tensor) -> Tensor:
        was_on = invariance.is_on
        lora_ops.set_batch_invariant(is_invariant)
        try:
            return lora_ops.linear(x, layer.weight, layer.adapters, routing)
        finally:
            lora_ops.set_batch_invariant(was_on)

    return [functools.partial(linear, layer) for layer in layers]


def _blends_and_invariance(like: Tensor) -> None:
    """Times them on the dense suite's usual batches. A row's second adapter is in the next slot."""
    blocks = dense.Blocks(like)
    layers = blocks.random_layers([16] * 8, 16)
    for case in (Case(32), Case(128), Case(256), Case(2048, "runs")):
        rows, slots = case.rows, case.slots(like.device)
        pairs = torch.stack([slots, (slots + 1) % 8], 1)
        strengths, steps = torch.rand(pairs.shape, device=like.device) + 0.25, {}
        x = layers[0].random_input(rows)
        for name, (row_slots, weights, is_invariant) in {
            "one adapter on a row": (slots, None, False),
            "one with a strength": (slots, strengths[:, 0], False),
            "two with strengths": (pairs, strengths, False),
            "one, batch-invariant": (slots, None, True),
        }.items():
            linears = _linears(layers, row_slots, weights, is_invariant)
            for layer, linear in zip(layers[: len(blocks.shape)], linears, strict=False):
                sample = layer.random_input(rows)
                expected = reference.linear(sample, layer.weight, layer.adapters, row_slots, weights=weights)
                row_error(linear(sample), expected)
            steps[name] = functools.partial(dense.forward, x, layers, linears)
        _print_overheads(steps, x, layers)


def _routing_time(route: Callable[..., object], *arguments: Any) -> str:
    time = gpu_times({"route": lambda: [route(*arguments) for _ in range(_ROUTINGS)]})["route"]
    return f"{time / _ROUTINGS:.1f} us"


def _routing(like: Tensor) -> None:
    for rows, num_slots in itertools.product((512, 16384), (8, 64, 1024)):
        slots = torch.randint(-1, num_slots, (rows,), device=like.device, dtype=torch.int32)
        print(f"route, {rows} rows, {num_slots} slots: {_routing_time(lora_ops.route, slots, num_slots)}")


def _host(like: Tensor) -> None:
    layers = dense.Blocks(like, 1).random_layers([16] * 8, 16)
    binders: dict[str, dense.Binder] = {"lora-ops": dense.via_linear}
    if importlib.util.find_spec("vllm"):
        binders["vLLM"] = vllm.dense

    def block(linears: Sequence[LayerCall], inputs: Sequence[Tensor]) -> Step:
        return lambda: [linear(x) for linear, x in zip(linears, inputs, strict=True)]

    for rows in (32, 512):
        slots, inputs = _slots(rows, 8, like), [layer.random_input(rows) for layer in layers]
        steps = {name: block(bind(layers, slots), inputs) for name, bind in binders.items()}
        for name, time in host_times(steps, rounds=200).items():
            print(f"host time a layer, {rows} rows, {name}: {time / len(layers):.0f} us")


def _scratch(like: Tensor, rows: int = 8192) -> None:
    block = dense.Blocks(like, 1)
    for rank in (16, 64):
        routing, shares = lora_ops.route(_slots(rows, 8, like), 8), []
        for layer in block.random_layers([rank] * 8, rank):
            x = layer.random_input(rows)
            torch.cuda.reset_peak_memory_stats()
            y = lora_ops.linear(x, layer.weight, layer.adapters, routing)
            shares.append((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / y.nbytes)
            del y
        print(f"scratch over y's bytes, {rows} rows, rank {rank}, worst layer: {max(shares):.1%}")


def _expert_slots(like: Tensor, rank: int = 16) -> None:
    shape, count = QWEN3_30B_A3B, experts.BLOCKS
    adapters = {
        num_slots: [
            workload.random_expert_adapters(shape, [rank] * num_slots, rank, like) for _ in range(count)
        ]
        for num_slots in (8, 64)
    }
    for tokens in (16, 512):
        few, steps = workload.random_expert_batch(shape, _slots(tokens, 8, like), 8), {}
        for num_slots, pairs in adapters.items():
            # The same tokens share adapters and experts, so that only the number of slots differs.
            batch = few._replace(slots=few.slots * (num_slots // 8), num_slots=num_slots)
            blocks = [workload.random_expert_block(shape, tokens, *pair) for pair in pairs]
            block_steps = experts.ours(blocks, batch)
            experts.checker(blocks[-1], batch)(block_steps[-1], True)
            steps[num_slots] = functools.partial(experts.in_turn, block_steps)
        times = gpu_times(steps, _ROUNDS)
        for num_slots, time in times.items():
            figures = f"{time / count:.1f} us ({time / times[8] - 1:+.1%})"
            print(f"experts' block, {tokens} tokens, rank {rank} in {num_slots} slots: {figures}")


def _expert_routing(like: Tensor) -> None:
    for tokens, num_slots in itertools.product((1, 16, 128, 512, 4096), (8, 64)):
        batch = workload.random_expert_batch(QWEN3_30B_A3B, _slots(tokens, num_slots, like), num_slots)
        time = _routing_time(lora_ops.route_moe, batch.slots, batch.topk_ids, num_slots, batch.num_experts)
        print(f"route_moe, {tokens} tokens, {num_slots} slots: {time}")


class _Cost(NamedTuple):
    part: str
    name: str
    report: Callable[[Tensor], None]


_COSTS = (
    _Cost("dense", "idle slots and ranks", _slots_and_ranks),
    _Cost("dense", "blends and invariance", _blends_and_invariance),
    _Cost("dense", "routing", _routing),
    _Cost("dense", "host time", _host),
    _Cost("dense", "scratch", _scratch),
    _Cost("experts", "the experts' idle slots", _expert_slots),
    _Cost("experts", "the experts' routing", _expert_routing),
)


class Costs(driver.Suite):
    """A suite whose cases print their own figures. It saves no results file."""

    is_inference = False

    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        self.cases, self._like = [cost for cost in _COSTS if options.part in (None, cost.part)], like
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")

    def measure(self, cost: _Cost) -> list[Json]:
        cost.report(self._like)
        return []


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m lora_ops.bench.costs")
    parser.add_argument("part", nargs="?", choices=["dense", "experts"], help="default: both")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    driver.run([Costs], options, None)


if __name__ == "__main__":
    main()
