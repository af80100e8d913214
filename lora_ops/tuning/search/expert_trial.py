"""Runs, checks and times plans for one GEMM of `moe`, with its shrink."""

import functools

import torch
from torch import Tensor

from lora_ops.core.activations import activated
from lora_ops.core.expert_layer import Assignment, Projection
from lora_ops.core.shapes import Op
from lora_ops.kernels.experts.layer import prepare_projection
from lora_ops.kernels.experts.tiles import prepare_sort
from lora_ops.kernels.launcher import LauncherBuilder, launch_once
from lora_ops.kernels.strategy import Plan
from lora_ops.measure.random_tensors import random_weight
from lora_ops.torch_backend import experts
from lora_ops.tuning.search.trial import SLOTS, Problem, Trial, slots_of_calls


class ExpertTrial(Trial):
    """A trial of one of `moe`'s GEMMs.

    Its calls can share the base weights: they choose other experts, or read more than the L2 cache holds.
    """

    def _draw_calls(self, dtype: torch.dtype, device: str) -> None:
        shape, a, b = self._shape, self._a, self._b
        pairs = shape.rows, shape.top_k
        self._projection = Projection(self._bases[0], None, a, b, self._scaling, self._ranks, shape.is_w2)
        self._activation = "" if shape.is_w2 else "silu" if len(a) == 2 else "relu2"
        rows = shape.rows * (shape.top_k if shape.is_w2 else 1)
        self._x = random_weight((rows, shape.in_features), a[0]) * shape.in_features**0.5
        self._y = self._x.new_empty((shape.rows * shape.top_k, shape.out_features[0]))
        self._assignments = [
            Assignment(
                slots.to(device), torch.randint(shape.experts, pairs).to(device), None, SLOTS, shape.experts
            )
            for slots in slots_of_calls(shape.rows)
        ]

    def run(self, plan: Plan, call: int = 0) -> Tensor:
        return launch_once(self._prepare, plan, self._x, self._projection, self._assignments[call])

    def _prepare(
        self, builder: LauncherBuilder, plan: Plan, x: Tensor, projection: Projection, assignment: Assignment
    ) -> Tensor:
        return prepare_projection(
            builder, x, projection, self._activation, prepare_sort(builder, assignment), plan
        )

    @functools.cached_property
    def _expected(self) -> Tensor:
        """Computes the result in PyTorch. w13's result and w2's input have their rows in the sorted order."""
        assignment, x = self._assignments[0], self._x
        words = launch_once(lambda builder, given: prepare_sort(builder, given).tiles.words, assignment)
        pairs = torch.arange(len(self._y), device=x.device) if words is None else words[: len(self._y)]
        if self._shape.is_w2:
            x = x[pairs.argsort()]
        y = experts.projected(x, self._projection, self._activation, assignment)
        return y if self._shape.is_w2 else activated(y, self._activation)[pairs]


def trial_of(problem: Problem, dtype: torch.dtype, device: str) -> Trial:
    """Makes the kind of trial that suits a problem's op."""
    return (ExpertTrial if problem.op is Op.MOE else Trial)(problem, dtype, device)
