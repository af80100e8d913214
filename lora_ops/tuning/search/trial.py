"""Runs, checks and times plans on random operands of one shape."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops import formats
from lora_ops.core.operands import Operands, batch_of
from lora_ops.core.shapes import Op, Shape
from lora_ops.core.steps import Steps
from lora_ops.core.weights import Weight
from lora_ops.kernels.launcher import launch_once
from lora_ops.kernels.strategy import Plan, prepare_plan
from lora_ops.measure.random_tensors import random_weight
from lora_ops.measure.timing import capture, replay_times
from lora_ops.torch_backend import forward, routing

# A plan must serve any traffic, so it is timed over one call for each of these numbers of adapters.
# No two calls share a weight, which would otherwise come from the L2 cache.
_ACTIVE = (8, 1, 8, 4)
SLOTS = sum(_ACTIVE)
# Of quantising x, which the PyTorch back end does not do.
_QUANTIZED_ERROR = 0.025


class Problem(NamedTuple):
    """What one entry of a table answers."""

    op: Op  # ADD, LINEAR or MOE
    shape: Shape

    def layer(self) -> "Problem":
        """Returns the problem without its row count, which is the same for all sizes of one layer."""
        return Problem(self.op, self.shape._replace(rows=0))

    def weight_bytes(self) -> int:
        """Counts the bytes of a trial's weights, which a layer's row counts share."""
        shape, out_features = self.shape, sum(self.shape.out_features)
        lora_weights = (
            SLOTS * shape.experts * shape.rank * (len(shape.out_features) * shape.in_features + out_features)
        )
        bases = {Op.LINEAR: len(_ACTIVE), Op.MOE: shape.experts}.get(self.op, 0)
        return (lora_weights + bases * out_features * shape.in_features) * shape.itemsize


def _base_weight(shape: Shape, like: Tensor) -> Weight:
    weight_format, sizes = formats.named(shape.quantization), (sum(shape.out_features), shape.in_features)
    return weight_format.pack(random_weight((*_experts(shape), *sizes), like))


def _experts(shape: Shape) -> tuple[int, ...]:
    return (shape.experts,) if shape.top_k else ()


def slots_of_calls(rows: int) -> list[Tensor]:
    """Draws each call's slots, on the CPU. No two calls share an adapter, and some rows have none."""
    turns = [torch.randperm(rows) for _ in _ACTIVE]
    return [
        torch.where(turn % 17 == 2, -1, stop - active + turn % active)
        for turn, active, stop in zip(turns, _ACTIVE, itertools.accumulate(_ACTIVE), strict=True)
    ]


@functools.lru_cache(maxsize=1)
def weights_of(
    layer: Problem, dtype: torch.dtype, device: str
) -> tuple[list[Weight], list[Tensor], list[Tensor]]:
    """Draws the base weights, A and B, which all of a layer's row counts share."""
    shape, like = layer.shape, torch.empty(0, dtype=dtype, device=device)
    groups, bases = (SLOTS, *_experts(shape)), {Op.LINEAR: len(_ACTIVE), Op.MOE: 1}.get(layer.op, 0)
    return (
        [_base_weight(shape, like) for _ in range(bases)],
        [random_weight((*groups, shape.rank, shape.in_features), like) for _ in shape.out_features],
        [random_weight((*groups, size, shape.rank), like) for size in shape.out_features],
    )


class Trial:
    """The random operands of one problem, on which plans are checked and timed."""

    def __init__(self, problem: Problem, dtype: torch.dtype, device: str) -> None:
        self._op, self._shape = problem
        self._bases, self._a, self._b = weights_of(problem.layer(), dtype, device)
        self._scaling = torch.ones(SLOTS, device=device)
        self._ranks = torch.full((SLOTS,), problem.shape.rank, dtype=torch.int32, device=device)
        self._draw_calls(dtype, device)

    def _draw_calls(self, dtype: torch.dtype, device: str) -> None:
        """Makes x, y and the routing of each call."""
        shape = self._shape
        rows = (shape.rows, shape.top_k) if shape.top_k else (shape.rows,)
        self._x = torch.randn(*rows[: 1 + shape.is_w2], shape.in_features, dtype=dtype, device=device)
        self._y = self._x.new_empty(*rows, sum(shape.out_features))
        weights = torch.rand(rows, device=device) if shape.is_w2 else None
        self._batches = [
            batch_of(
                Steps(),
                self._routing(slots).to(device),
                shape.rows,
                self._a,
                self._scaling,
                self._ranks,
                topk_weights=weights,
            )
            for slots in slots_of_calls(shape.rows)
        ]

    def _routing(self, slots: Tensor) -> Tensor:
        """Builds a routing on the CPU, where that needs no compile."""
        shape = self._shape
        if not shape.top_k:
            return routing.route(slots, SLOTS)
        topk_ids = torch.randint(shape.experts, (shape.rows, shape.top_k))
        return routing.route_moe(slots, topk_ids, SLOTS, shape.experts)

    def _operands(self, y: Tensor, call: int) -> Operands:
        weight = self._bases[call] if self._bases else None
        if weight is None:
            y.zero_()  # stands for the base GEMM, which leaves y in the L2 cache
        x, y = self._x.flatten(0, -2), y.flatten(0, -2)
        return Operands(self._op, self._batches[call], self._a, self._b, x, y, weight=weight)

    def run(self, plan: Plan, call: int = 0) -> Tensor:
        """Makes one of the calls under a plan, and returns y."""
        launch_once(prepare_plan, plan, self._operands(self._y, call))
        return self._y

    @functools.cached_property
    def _expected(self) -> Tensor:
        y = torch.empty_like(self._y)
        forward.run(self._operands(y, 0))
        return y

    def is_right(self, plan: Plan) -> bool:
        """Tells whether every row is within rounding of the PyTorch back end's."""
        self._y.fill_(torch.nan)
        error = torch.linalg.vector_norm(self.run(plan) - self._expected, dim=-1, dtype=torch.float32)
        size = torch.linalg.vector_norm(self._expected, dim=-1, dtype=torch.float32)
        # In a narrow layer a sum may cancel, so each row is also allowed a share of the typical one.
        is_fp8 = formats.named(self._shape.quantization).mma_dtype is not None
        share = _QUANTIZED_ERROR if is_fp8 else max(2 * torch.finfo(self._y.dtype).eps, 1e-5)
        limit = share * (size + size.mean())
        return bool((error <= limit).all())

    def times(self, candidates: Sequence[Plan]) -> dict[Plan, float]:
        """Measures each plan's microseconds for a call. An add-on's exclude the zeroing of y before it."""

        def calls(plan: Plan | None) -> None:
            for call in range(len(_ACTIVE)):
                self.run(plan, call) if plan else self._y.zero_()

        graphs: dict[str, torch.cuda.CUDAGraph] = {}
        for plan in [*candidates] if self._bases else [*candidates, None]:
            graphs[str(plan)] = capture(functools.partial(calls, plan), next(iter(graphs.values()), None))
        times = replay_times(graphs, rounds=9 if self._y.nbytes < 1 << 24 else 5)
        return {plan: (times[str(plan)] - times.get("None", 0)) / len(_ACTIVE) for plan in candidates}
