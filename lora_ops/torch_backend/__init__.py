"""The PyTorch back end, for every device without Triton. It has no use for the tuning scalars."""

from lora_ops.torch_backend.backward import hidden_gradient, input_gradient, weight_gradient
from lora_ops.torch_backend.forward import explain, run, shrink_embedding
from lora_ops.torch_backend.routing import route, route_moe

__all__ = [
    "explain",
    "hidden_gradient",
    "input_gradient",
    "route",
    "route_moe",
    "run",
    "shrink_embedding",
    "weight_gradient",
]
