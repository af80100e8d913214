"""Runs, checks and times plans on random operands of one shape."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import lora_ops
from lora_ops import torch_backend
from lora_ops.bench.timing import capture, replay_times
from lora_ops.bench.workload import random_weight
from lora_ops.kernels import plans
from lora_ops.ops.batch import batch_of
from lora_ops.tuning.configs import Op, Plan, Shape, Target

# A plan must serve any traffic, so it is timed over one call for each of these numbers of adapters.
# No two calls share a weight, which would otherwise come from the L2 cache.
_ACTIVE = (8, 1, 8, 4)
_SLOTS = sum(_ACTIVE)


class Problem(NamedTuple):
    """What one entry of a table answers."""

    op: Op  # ADD or LINEAR
    shape: Shape

    def layer(self) -> "Problem":
        return Problem(self.op, self.shape._replace(rows=0))

    def weight_bytes(self) -> int:
        """Of a trial. A layer's row counts share them."""
        shape, width = self.shape, sum(self.shape.widths)
        factors = _SLOTS * shape.experts * shape.rank * (len(shape.widths) * shape.inputs + width)
        return (factors + (self.op is Op.LINEAR) * len(_ACTIVE) * width * shape.inputs) * shape.itemsize


@functools.lru_cache(maxsize=1)
def _weights(layer: Problem, dtype: torch.dtype, device: str) -> tuple[list[Tensor], ...]:
    """The base weights, A and B, which all of a layer's row counts share."""
    shape, like = layer.shape, torch.empty(0, dtype=dtype, device=device)
    groups = (_SLOTS, shape.experts) if shape.top_k else (_SLOTS,)
    return (
        [random_weight((sum(shape.widths), shape.inputs), like) for _ in _ACTIVE if layer.op is Op.LINEAR],
        [random_weight((*groups, shape.rank, shape.inputs), like) for _ in shape.widths],
        [random_weight((*groups, width, shape.rank), like) for width in shape.widths],
    )


class Trial:
    def __init__(self, problem: Problem, dtype: torch.dtype, device: str, target: Target) -> None:
        shape = self._shape = problem.shape
        self._pdl = target.has_dependent_launch
        self._bases, self._a, self._b = _weights(problem.layer(), dtype, device)
        rows = (shape.rows, shape.top_k) if shape.top_k else (shape.rows,)
        self._x = torch.randn(*rows[: 1 + shape.is_w2], shape.inputs, dtype=dtype, device=device)
        self._y = self._x.new_empty(*rows, sum(shape.widths))
        scaling = torch.ones(_SLOTS, device=device)
        ranks = torch.full((_SLOTS,), shape.rank, dtype=torch.int32, device=device)
        weights = torch.rand(rows, device=device) if shape.is_w2 else None
        self._batches = [
            batch_of(self._routing(stop - active, active).to(device), self._a, scaling, ranks, weights)
            for active, stop in zip(_ACTIVE, itertools.accumulate(_ACTIVE), strict=True)
        ]

    def _routing(self, first_slot: int, active: int) -> Tensor:
        """On the CPU, where it needs no compile."""
        shape = self._shape
        turn = torch.randperm(shape.rows)
        slots = torch.where(turn % 17 == 2, -1, first_slot + turn % active)
        if not shape.top_k:
            return lora_ops.route(slots, _SLOTS)
        topk_ids = torch.randint(shape.experts, (shape.rows, shape.top_k))
        return lora_ops.route_moe(slots, topk_ids, _SLOTS, shape.experts)

    def run(self, plan: Plan, call: int = 0) -> Tensor:
        x, y, batch = self._x.flatten(0, -2), self._y.flatten(0, -2), self._batches[call]
        if self._bases:
            plans.run_linear(plan, y, x, self._bases[call], None, self._a, self._b, batch, self._pdl)
        else:
            y.zero_()  # stands for the base product, which leaves y in the L2 cache
            plans.run_add(plan, y, x, self._a, self._b, batch, self._pdl)
        return self._y

    @functools.cached_property
    def _expected(self) -> Tensor:
        x, a, b, batch = self._x, self._a, self._b, self._batches[0]
        if self._bases:
            return torch_backend.linear(x, self._bases[0], a, b, batch.routing)
        y = torch.zeros_like(self._y)
        if batch.top_k:
            torch_backend.fused_moe_lora(y, x, a, b, batch.routing, batch.row_weights)
        else:
            torch_backend.add_lora(y, x, a, b, batch.routing)
        return y

    def is_right(self, plan: Plan) -> bool:
        """Whether every row is within rounding of the PyTorch back end's."""
        self._y.fill_(torch.nan)
        error = torch.linalg.vector_norm(self.run(plan) - self._expected, dim=-1, dtype=torch.float32)
        size = torch.linalg.vector_norm(self._expected, dim=-1, dtype=torch.float32)
        # In a narrow layer a sum may cancel, so each row is also allowed a share of the typical one.
        limit = max(2 * torch.finfo(self._y.dtype).eps, 1e-5) * (size + size.mean())
        return bool((error <= limit).all())

    def times(self, candidates: Sequence[Plan]) -> dict[Plan, float]:
        """Microseconds for a call, less what stands for the base product."""

        def calls(plan: Plan | None) -> None:
            for call in range(len(_ACTIVE)):
                self.run(plan, call) if plan else self._y.zero_()

        graphs: dict[str, torch.cuda.CUDAGraph] = {}
        for plan in [*candidates] if self._bases else [*candidates, None]:
            graphs[str(plan)] = capture(functools.partial(calls, plan), next(iter(graphs.values()), None))
        times = replay_times(graphs, rounds=9 if self._y.nbytes < 1 << 24 else 5)
        return {plan: (times[str(plan)] - times.get("None", 0)) / len(_ACTIVE) for plan in candidates}
