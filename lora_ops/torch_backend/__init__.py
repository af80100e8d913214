"""The PyTorch back end, for every device without Triton. It has no use for the tuning scalars."""

from lora_ops.torch_backend.backward import (
    hidden_gradient,
    input_gradient,
    linear_input_gradient,
    weight_gradient,
)
from lora_ops.torch_backend.experts import expert_gemm, explain_moe, moe
from lora_ops.torch_backend.forward import add_beside, explain, replayed, run, shrink_embedding
from lora_ops.torch_backend.routing import route, route_moe

__all__ = [
    "add_beside",
    "expert_gemm",
    "explain",
    "explain_moe",
    "hidden_gradient",
    "input_gradient",
    "linear_input_gradient",
    "moe",
    "replayed",
    "route",
    "route_moe",
    "run",
    "shrink_embedding",
    "weight_gradient",
]
