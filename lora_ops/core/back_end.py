"""What the ops ask of a back end."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lora_ops.core.expert_layer import Assignment, ExpertLayer, Projection
from lora_ops.core.operands import Batch, Operands
from lora_ops.core.steps import Steps
from lora_ops.core.weights import Weight


class BackEnd(Steps, abc.ABC):
    """The steps that differ between PyTorch and the Triton kernels.

    The arguments have been checked, and only a routing may have no rows. x and d_y are matrices, where `d_`
    marks a gradient. The gradients' `hidden` is [S, rows, R]. `scalars` are the op's tuning scalars, by name.
    """

    @abc.abstractmethod
    def route(self, slots: Tensor, num_slots: int) -> Tensor:
        """Builds a dense routing from slots [T]."""

    @abc.abstractmethod
    def route_moe(
        self, slots: Tensor, topk_ids: Tensor, num_slots: int, num_experts: int, expert_map: Tensor | None
    ) -> Tensor:
        """Builds a routing with experts from slots [T]."""

    @abc.abstractmethod
    def run(self, operands: Operands, scalars: Mapping[str, int]) -> Tensor | None:
        """Writes y, if there is one. Returns hidden, [S, rows, R], from a shrink or where it is kept."""

    @abc.abstractmethod
    def explain(self, operands: Operands, scalars: Mapping[str, int]) -> list[dict[str, Any]]:
        """Lists the kernels that `run` would launch."""

    @abc.abstractmethod
    def moe(self, layer: ExpertLayer, scalars: Mapping[str, int]) -> Tensor:
        """Computes a whole expert layer."""

    @abc.abstractmethod
    def explain_moe(self, layer: ExpertLayer, scalars: Mapping[str, int]) -> list[dict[str, Any]]:
        """Lists the kernels that `moe` would launch."""

    @abc.abstractmethod
    def expert_gemm(
        self, x: Tensor, projection: Projection, assignment: Assignment, transposed: bool
    ) -> Tensor:
        """Computes `lora::_expert_gemm`, as a contiguous matrix."""

    @abc.abstractmethod
    def shrink_embedding(self, token_ids: Tensor, a: Sequence[Tensor], batch: Batch) -> Tensor:
        """Computes hidden, [S, rows, R], from token ids [T]."""

    @abc.abstractmethod
    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        """Returns the values of a weight [N, K] in x's dtype. A plain weight is not copied."""

    @abc.abstractmethod
    def hidden_gradient(self, out: Tensor, d_y: Tensor, b: Tensor, batch: Batch) -> None:
        """Writes `out[0] = d_y @ b`, unscaled, for one slice. What no adapter uses may stay undefined."""

    @abc.abstractmethod
    def weight_gradient(
        self, x: Tensor, hidden: Tensor, a: Sequence[Tensor], batch: Batch, transposed: bool
    ) -> Tensor:
        """Computes `lora::_factor_gradient`. Token ids come as a column."""

    @abc.abstractmethod
    def input_gradient(self, hidden: Tensor, a: Sequence[Tensor], batch: Batch) -> Tensor:
        """Computes `lora::_input_gradient`, as a contiguous matrix."""

    @abc.abstractmethod
    def activation_gradient(
        self,
        z: tuple[Tensor, Tensor | None],
        d_inner: tuple[Tensor, Tensor | None],
        topk_weights: Tensor,
        activation: str,
        delta_slices: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Computes `lora::_activation_gradient`. A pair is a base GEMM's result and its adapters' part."""

    def linear_input_gradient(
        self, d_y: Tensor, weight: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], batch: Batch
    ) -> tuple[Tensor, Tensor] | None:
        """Computes `d_y @ weight` plus `input_gradient` in one kernel. The batch has no dropout.

        Returns x's gradient and hidden's, or None where the separate steps are faster.
        """
        return None
