"""The experts' suite: the adapters' own time in a Qwen3-30B-A3B block, that is routing, w13 and w2."""

import argparse
import functools
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import lora_ops
from lora_ops import Adapters, reference
from lora_ops.bench import workload
from lora_ops.bench.cases import Case
from lora_ops.bench.driver import Implementation, Variant
from lora_ops.bench.peers import sglang, vllm
from lora_ops.bench.results import MICROSECONDS, Json
from lora_ops.bench.sweeps import SweepSuite
from lora_ops.bench.workload import QWEN3_30B_A3B, ExpertBatch, ExpertBlock, ExpertShape, Projection
from lora_ops.measure.accuracy import row_error
from lora_ops.measure.random_tensors import random_input, random_weight
from lora_ops.measure.timing import Step

BLOCKS = 4  # with adapters of their own, so that none stays in the L2 cache
_ADAPTER_BYTES = 5 << 29  # larger adapters get fewer blocks
_CPU_SHAPE = ExpertShape(hidden=256, inner=96, experts=8, top_k=2)
_CHECKED_TOKENS = 16


def in_turn(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


def ours(blocks: Sequence[ExpertBlock], batch: ExpertBatch) -> list[Step]:
    def step(w13: Projection, w2: Projection) -> None:
        routing = lora_ops.route_moe(batch.slots, batch.topk_ids, batch.num_slots, batch.num_experts)
        lora_ops.add_moe_lora_(w13.y, w13.x, w13.adapters, routing)
        lora_ops.add_moe_lora_(w2.y, w2.x, w2.adapters, routing, batch.topk_weights)

    return [functools.partial(step, *block) for block in blocks]


def single_adapter(projection: Projection) -> Step:
    """A and B of slot 0's first expert on every pair, by plain GEMMs."""
    x, y, adapters = projection
    a, b = torch.cat([a[0, 0] for a in adapters.a]).T, [b[0, 0].T for b in adapters.b]
    inputs, slices = x.flatten(0, -2), y.flatten(0, 1).chunk(len(b), 1)

    def step() -> None:
        hidden = torch.mm(inputs, a).view(len(y), -1, a.shape[1]).expand(-1, y.shape[1], -1).flatten(0, 1)
        for columns, part, b_slice in zip(slices, hidden.contiguous().chunk(len(b), 1), b, strict=True):
            columns.addmm_(part, b_slice)

    return step


def grouped_gemm(x: Tensor, weight: Tensor, counts: Tensor) -> Step:
    """The product of x, whose rows are sorted by expert, with `weight` [E, N, K]."""
    # Elsewhere grouped_mm reads its offsets on the host, and cannot be captured.
    if x.is_cuda and not torch.version.hip and torch.cuda.get_device_capability()[0] in (9, 10):
        ends = counts.cumsum(0).int()
        return lambda: F.grouped_mm(x, weight.mT, offs=ends)
    groups = [(rows, w) for rows, w in zip(x.split(counts.tolist()), weight, strict=True) if len(rows)]
    return lambda: [F.linear(*group) for group in groups]


def checker(block: ExpertBlock, batch: ExpertBatch) -> Callable[[Step, bool], None]:
    """Returns a check of a step on `block`. Its flag says whether the step applies the router's weights."""
    rows = workload.sampled_rows(batch.slots, _CHECKED_TOKENS)
    starts = [0.3 * random_input((len(rows), *y.shape[1:]), y) for _, y, _ in block]
    deltas = [
        reference.delta(x[rows], adapters, batch.slots[rows], batch.topk_ids[rows])
        for x, _, adapters in block
    ]

    def check(step: Step, is_weighted: bool) -> None:
        for projection, start in zip(block, starts, strict=True):
            projection.y[rows] = start
        step()
        for projection, start, delta in zip(block, starts, deltas, strict=True):
            weights = batch.topk_weights[rows, :, None] if is_weighted and projection.is_w2 else 1
            row_error(projection.y[rows], start + weights * delta)

    return check


class Experts(SweepSuite):
    name, title, metric = "experts", "Experts, Qwen3-30B-A3B block", MICROSECONDS

    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        super().__init__(like, options, saved)
        self._shape = hidden, inner, experts, _ = QWEN3_30B_A3B if like.is_cuda else _CPU_SHAPE
        self._weights = [
            random_weight((experts, *shape), like) for shape in ((2 * inner, hidden), (hidden, inner))
        ]
        self._bytes_per_rank = 3 * (hidden + inner) * like.itemsize  # of one expert
        self._adapters: dict[tuple[int, ...], list[tuple[Adapters, Adapters]]] = {}  # of the last case

    def _blocks(self, case: Case) -> list[ExpertBlock]:
        shape, ranks = self._shape, case.ranks
        if ranks not in self._adapters:
            self._adapters.clear()  # frees the old ones first
            block_bytes = case.num_slots * shape.experts * case.rank * self._bytes_per_rank
            count = max(1, min(BLOCKS if self.like.is_cuda else 1, _ADAPTER_BYTES // block_bytes))
            self._adapters[ranks] = [
                workload.random_expert_adapters(shape, ranks, case.rank, self.like) for _ in range(count)
            ]
        return [workload.random_expert_block(shape, case.rows, *pair) for pair in self._adapters[ranks]]

    def _base(self, batch: ExpertBatch, blocks: int) -> list[Step]:
        """Returns the base GEMMs. The blocks share weights, so each rotates the experts to miss the cache."""
        ids, experts = batch.topk_ids.flatten(), batch.num_experts
        inputs = [random_input((len(ids), weight.shape[2]), weight) for weight in self._weights]
        counts = ids.bincount(minlength=experts)
        return [
            grouped_gemm(x, weight, counts.roll(block * experts // blocks))
            for block in range(blocks)
            for x, weight in zip(inputs, self._weights, strict=True)
        ]

    def _floor_bytes(self, case: Case, block: ExpertBlock, batch: ExpertBatch) -> int:
        """Each A and B in use and each adapted row of x is read once; those of y are read and written."""
        groups = (batch.slots[:, None] * batch.num_experts + batch.topk_ids)[batch.slots >= 0].unique()
        ranks = case.ranks
        total_rank = sum(ranks[group // batch.num_experts] for group in groups.tolist())
        row_bytes = sum(x[0].nbytes + 2 * y[0].nbytes for x, y, _ in block)
        return total_rank * self._bytes_per_rank + (case.rows - case.bare_rows) * row_bytes

    def implementations(self, case: Case) -> tuple[Mapping[str, Implementation], int, int]:
        blocks = self._blocks(case)
        batch = workload.random_expert_batch(self._shape, case.slots(self.like.device), case.num_slots)
        check = checker(blocks[-1], batch)

        def plain(steps: Sequence[Step]) -> Variant:
            return Variant(functools.partial(in_turn, steps))

        def checked(configs: Mapping[str, Sequence[Step]], is_weighted: bool = True) -> dict[str, Variant]:
            return {
                name: plain(steps)._replace(check=functools.partial(check, steps[-1], is_weighted))
                for name, steps in configs.items()
            }

        found = {
            "base": Implementation(lambda: plain(self._base(batch, len(blocks))), may_fail=True),
            "torch.mm": Implementation(lambda: plain([single_adapter(p) for block in blocks for p in block])),
            "lora-ops": Implementation(lambda: checked({"": ours(blocks, batch)})),
        }
        if self.has_peers:
            found["vllm"] = Implementation(lambda: checked(vllm.experts(blocks, batch)), may_fail=True)
            found["sglang"] = Implementation(
                lambda: checked(sglang.experts(blocks, batch), False), may_fail=True
            )
        return found, len(blocks), self._floor_bytes(case, blocks[0], batch)
