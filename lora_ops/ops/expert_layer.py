"""What a back end is told about a call of `moe`."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fake_impls import checks
from lora_ops.ops import fp8
from lora_ops.tuning.configs import Shape


class Assignment(NamedTuple):
    """Each (token, expert) pair's slot and expert. The ids may be out of range."""

    slots: Tensor  # [T], or [T, M]
    topk_ids: Tensor  # contiguous
    expert_map: Tensor | None  # contiguous
    num_slots: int  # 0 if the layer has no adapters
    experts: int
    slot_weights: Tensor | None = None


class Projection(NamedTuple):
    """One of the layer's two GEMMs."""

    weight: Tensor  # [E, N, K]
    bias: Tensor | None = None
    scale: Tensor | None = None  # in three dimensions
    a: Sequence[Tensor] = ()  # empty if it has no adapters
    b: Sequence[Tensor] = ()
    scaling: Tensor | None = None
    ranks: Tensor | None = None
    is_w2: bool = False

    def quantization(self) -> str:
        if self.scale is None:
            return ""
        return "fp8_block" if fp8.has_blocks(self.weight, self.scale) else "fp8"

    def shape(self, assignment: Assignment, itemsize: int) -> Shape:
        """Under expert parallelism it counts the global experts, since the pairs are spread over those."""
        (tokens, top_k), (experts, out_features, in_features) = assignment.topk_ids.shape, self.weight.shape
        if assignment.expert_map is not None:
            experts = min(max(experts, len(assignment.expert_map)), checks.MAX_EXPERTS)
        slices, rank = (len(self.a), self.a[0].shape[2]) if self.a else (1, 0)
        sizes = (out_features // slices,) * slices
        return Shape(
            tokens, in_features, sizes, rank, itemsize, top_k, experts, self.is_w2, self.quantization()
        )


class ExpertLayer(NamedTuple):
    """A checked call. T and H are not 0."""

    x: Tensor
    gate_up: Projection
    down: Projection
    activation: str
    assignment: Assignment
    topk_weights: Tensor  # contiguous


def assignment_of(
    slots: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    num_slots: int,
    experts: int,
    slot_weights: Tensor | None = None,
) -> Assignment:
    expert_map = None if expert_map is None else expert_map.contiguous()
    return Assignment(slots, topk_ids.contiguous(), expert_map, num_slots, experts, slot_weights)


def in_three_dimensions(scale: Tensor | None) -> Tensor | None:
    return scale if scale is None or scale.dim() == 3 else scale.view(-1, 1, 1)
