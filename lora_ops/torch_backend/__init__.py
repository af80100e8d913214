"""The PyTorch back end, for every device without Triton. It has no use for the tuning scalars."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lora_ops.core.back_end import BackEnd
from lora_ops.core.expert_layer import ExpertLayer
from lora_ops.core.operands import Operands
from lora_ops.core.weights import Weight
from lora_ops.torch_backend import backward, experts, forward, routing


def explained() -> dict[str, Any]:
    """Returns what `explain` lists for work that is left to PyTorch."""
    return {"kernel": "pytorch", "tiles": {}, "source": None, "file": None, "key": None}


class TorchBackEnd(BackEnd):
    route = staticmethod(routing.route)
    route_moe = staticmethod(routing.route_moe)
    expert_gemm = staticmethod(experts.expert_gemm)
    shrink_embedding = staticmethod(forward.shrink_embedding)
    hidden_gradient = staticmethod(backward.hidden_gradient)
    weight_gradient = staticmethod(backward.weight_gradient)
    input_gradient = staticmethod(backward.input_gradient)
    activation_gradient = staticmethod(backward.activation_gradient)

    def run(self, operands: Operands, scalars: Mapping[str, int]) -> Tensor | None:
        return forward.run(operands)

    def moe(self, layer: ExpertLayer, scalars: Mapping[str, int]) -> Tensor:
        return experts.moe(layer)

    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return weight.dequantize(dtype)

    def explain(self, operands: Operands, scalars: Mapping[str, int]) -> list[dict[str, Any]]:
        forward.refuse_invariance(operands.batch.routing.device)
        return [explained()]

    def explain_moe(self, layer: ExpertLayer, scalars: Mapping[str, int]) -> list[dict[str, Any]]:
        forward.refuse_invariance(layer.x.device)
        return [explained()]
