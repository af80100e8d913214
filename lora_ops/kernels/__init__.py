"""The Triton back end. Importing it imports Triton, so the registry does that at the first GPU call."""

from lora_ops.kernels.backward.input_gradient import _input_gradient
from lora_ops.kernels.backward.weight_gradient import _factor_gradient
from lora_ops.kernels.embedding import shrink_embedding
from lora_ops.kernels.linear_gradients import _linear_gradients
from lora_ops.kernels.ops import (
    _expanded,
    _linear_with_hidden,
    add_lora,
    expand,
    fused_moe_lora,
    linear,
    shrink,
)
from lora_ops.kernels.route.dense import route
from lora_ops.kernels.route.experts import route_moe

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
