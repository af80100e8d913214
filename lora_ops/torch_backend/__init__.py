"""The PyTorch back end, for every device without Triton. It has no use for the tuning scalars."""

from lora_ops.torch_backend.embedding import shrink_embedding
from lora_ops.torch_backend.products import add_lora, expand, fused_moe_lora, linear, shrink
from lora_ops.torch_backend.routing import route, route_moe
from lora_ops.torch_backend.training import (
    _expanded,
    _factor_gradient,
    _input_gradient,
    _linear_gradients,
    _linear_with_hidden,
)

__all__ = [
    "_expanded",
    "_factor_gradient",
    "_input_gradient",
    "_linear_gradients",
    "_linear_with_hidden",
    "add_lora",
    "expand",
    "fused_moe_lora",
    "linear",
    "route",
    "route_moe",
    "shrink",
    "shrink_embedding",
]
