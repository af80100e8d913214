"""The contract of every op under `torch.ops.lora`: one function per op, named as the op.

Each holds the op's signature, equation, argument checks and output shapes, and computes nothing.
The schema is inferred from it, and it runs under tracing, and before the first real call of each kind.
This package is internal to lora-ops: call the ops, not these functions. So are the ops with a leading
underscore.
"""

from fake_impls.dense import add_lora, expand, linear, shrink
from fake_impls.embedding import shrink_embedding
from fake_impls.expert_layer import _expert_gemm, moe
from fake_impls.experts import fused_moe_lora
from fake_impls.routing import route, route_moe
from fake_impls.training import (
    _activation_gradient,
    _delta,
    _expanded,
    _factor_gradient,
    _input_gradient,
    _linear_gradients,
    _linear_with_hidden,
)

__all__ = [
    "_activation_gradient",
    "_delta",
    "_expanded",
    "_expert_gemm",
    "_factor_gradient",
    "_input_gradient",
    "_linear_gradients",
    "_linear_with_hidden",
    "add_lora",
    "expand",
    "fused_moe_lora",
    "linear",
    "moe",
    "route",
    "route_moe",
    "shrink",
    "shrink_embedding",
]
