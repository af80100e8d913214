"""What a back end is told about a call of `moe`."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fake_impls import checks
from lora_ops.core.shapes import Shape
from lora_ops.core.weights import Weight


class Assignment(NamedTuple):
    """Each (token, expert) pair's slot and expert. The ids may be out of range."""

    slots: Tensor  # [T], or [T, M]
    topk_ids: Tensor  # contiguous
    expert_map: Tensor | None  # contiguous
    num_slots: int  # 0 if the layer has no adapters
    experts: int
    slot_weights: Tensor | None = None


class Projection(NamedTuple):
    """One of the layer's two GEMMs, with its adapters."""

    weight: Weight  # [E, N, K]
    bias: Tensor | None = None
    a: Sequence[Tensor] = ()  # empty if it has no adapters
    b: Sequence[Tensor] = ()
    scaling: Tensor | None = None
    ranks: Tensor | None = None
    is_w2: bool = False

    def shape(self, assignment: Assignment, itemsize: int) -> Shape:
        """Describes this GEMM for the choice of its configs.

        Under expert parallelism the shape counts the global experts, since the pairs are spread over those.
        """
        (tokens, top_k), (experts, out_features, in_features) = assignment.topk_ids.shape, self.weight.shape
        if assignment.expert_map is not None:
            experts = min(max(experts, len(assignment.expert_map)), checks.MAX_EXPERTS)
        slices, rank = (len(self.a), self.a[0].shape[2]) if self.a else (1, 0)
        sizes, quantization = (out_features // slices,) * slices, self.weight.format.name
        return Shape(tokens, in_features, sizes, rank, itemsize, top_k, experts, self.is_w2, quantization)


class ExpertLayer(NamedTuple):
    """A checked call of `moe`. T and H are not 0."""

    x: Tensor
    gate_up: Projection
    down: Projection
    activation: str
    assignment: Assignment
    topk_weights: Tensor  # contiguous
