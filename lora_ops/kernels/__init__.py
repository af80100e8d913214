"""The Triton back end. Importing it imports Triton, so the registry does that at the first GPU call."""

from lora_ops.kernels.embedding import shrink_embedding
from lora_ops.kernels.ops import add_lora, expand, fused_moe_lora, linear, shrink
from lora_ops.kernels.pair_routing import route_moe
from lora_ops.kernels.routing import route

__all__ = [
    "add_lora",
    "expand",
    "fused_moe_lora",
    "linear",
    "route",
    "route_moe",
    "shrink",
    "shrink_embedding",
]
