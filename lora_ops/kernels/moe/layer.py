"""The launches of an expert layer: sort, then shrink and GEMM for each projection, then the weighted sum.

On Hopper each launch starts before the one ahead of it has ended, and a GEMM runs beside its shrink.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lora_ops.kernels import bundles, device
from lora_ops.kernels.moe.combine import launch_combine
from lora_ops.kernels.moe.gemm import launch_gemm
from lora_ops.kernels.moe.shrink import launch_shrink
from lora_ops.kernels.moe.strategy import ExpertGemm
from lora_ops.kernels.moe.tiles import Sorted, sort
from lora_ops.kernels.quantize import quantized
from lora_ops.kernels.strategy import Plan
from lora_ops.ops import invariance
from lora_ops.ops.expert_layer import Assignment, ExpertLayer, Projection
from lora_ops.ops.operands import Batch
from lora_ops.tuning.configs import Target
from lora_ops.tuning.expert_heuristics import for_any_batch, quantizes_x


def project(
    x: Tensor, projection: Projection, activation: str, order: Sorted, plan: Plan, target: Target
) -> Tensor:
    """w13's result has a row for each place in the order, and w2's one for each pair."""
    y = x.new_empty((order.pairs, projection.weight.shape[1] // (1 if activation in ("", "relu2") else 2)))
    codes, x_scale, hidden, routing, pdl = x, None, None, None, target.has_dependent_launch
    if not y.numel():
        return y
    if projection.scale is not None and quantizes_x(x.itemsize, target) and x.numel():
        starts_early = pdl and (projection.is_w2 or order.is_sorted)
        codes, x_scale = quantized(x, projection.quantization() == "fp8_block", pdl, starts_early)
    if projection.a and x.numel():
        slots_only = Batch(order.given.slots, 0, None, 0, 0, 1, projection.scaling, projection.ranks, None)
        routing = bundles.routing(slots_only)
        hidden = launch_shrink(x, projection, order, routing, plan.shrink, pdl)
    launch_gemm(y, codes, projection, order, plan.own, target, activation, x_scale, hidden, routing)
    return y


def run_plans(plans: Sequence[Plan], layer: ExpertLayer, target: Target) -> Tensor:
    """With a plan for each projection, on the current device."""
    order, y = sort(layer.assignment, target.has_dependent_launch), layer.x.new_empty(layer.x.shape)
    inner = project(layer.x, layer.gate_up, layer.activation, order, plans[0], target)
    outputs = project(inner, layer.down, "", order, plans[1], target)
    launch_combine(y, outputs, layer.topk_weights, order, target.has_dependent_launch)
    return y


def expert_gemm(x: Tensor, projection: Projection, assignment: Assignment, transposed: bool) -> Tensor:
    target, shape = device.target_of(x.device), projection.shape(assignment, x.itemsize)
    if transposed:
        shape = shape._replace(in_features=shape.out_features[0], out_features=(shape.in_features,))
    y = x.new_zeros((assignment.topk_ids.numel(), shape.out_features[0]))
    shape = for_any_batch(shape) if invariance.is_on else shape.rounded()
    config = ExpertGemm.default_config(
        shape, target._replace(has_tma=target.has_tma and not shape.quantization)
    )
    with torch.cuda.device_of(x):
        order = sort(assignment, target.has_dependent_launch)
        launch_gemm(y, x, projection, order, config, target, transposed=transposed)
    return y
