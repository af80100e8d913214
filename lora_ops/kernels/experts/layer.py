"""The launches of an expert layer: sort, then shrink and GEMM for each projection, then the weighted sum.

With dependent launch, each starts before the one ahead of it has ended, and a GEMM runs beside its shrink.
"""

from collections.abc import Sequence

from torch import Tensor

from lora_ops.core import invariance
from lora_ops.core.expert_layer import Assignment, ExpertLayer, Projection
from lora_ops.core.operands import Batch
from lora_ops.core.shapes import Shape
from lora_ops.kernels import bundles
from lora_ops.kernels.experts.combine import prepare_combine
from lora_ops.kernels.experts.gemm import prepare_gemm
from lora_ops.kernels.experts.heuristics import for_any_batch, is_unpacked_first
from lora_ops.kernels.experts.shrink import prepare_shrink
from lora_ops.kernels.experts.strategy import ExpertGemm
from lora_ops.kernels.experts.tiles import Sorted, prepare_sort
from lora_ops.kernels.experts.unassigned import prepare_zero_unassigned
from lora_ops.kernels.gemm.dequantize import prepare_unpack
from lora_ops.kernels.gemm.quantize import prepare_quantize
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.strategy import Plan


def shape_as_read(projection: Projection, assignment: Assignment, itemsize: int) -> Shape:
    """Describes a GEMM as its kernel meets it, which is with a plain weight if that is unpacked first."""
    shape = projection.shape(assignment, itemsize)
    return shape._replace(quantization="") if is_unpacked_first(shape) and not invariance.is_on else shape


def _is_unpacked(projection: Projection, assignment: Assignment, itemsize: int) -> bool:
    return (
        projection.weight.format.is_packed
        and not shape_as_read(projection, assignment, itemsize).quantization
    )


def prepare_projection(
    builder: LauncherBuilder, x: Tensor, projection: Projection, activation: str, order: Sorted, plan: Plan
) -> Tensor:
    """Adds one GEMM with its shrink.

    w13's result has a row for each place in the order, and w2's for each pair.
    """
    weight, pdl = projection.weight, builder.target.has_dependent_launch
    y = builder.empty(x, (order.pairs, weight.shape[1] // (1 if activation in ("", "relu2") else 2)))
    codes, x_scales, hidden, routing = x, None, None, None
    if not y.numel():
        return y
    if weight.format.quantizes_x(x.itemsize, builder.target) and x.numel():
        starts_early = pdl and (projection.is_w2 or order.is_sorted)
        codes, x_scales = prepare_quantize(builder, x, weight.format, pdl, starts_early)
    if projection.a and x.numel():
        slots_only = Batch(order.given.slots, 0, None, 0, 0, 1, projection.scaling, projection.ranks, None)
        routing = bundles.routing(slots_only)
        hidden = prepare_shrink(builder, x, projection, order, routing, plan.shrink)
    prepare_gemm(builder, y, codes, projection, order, plan.main, activation, x_scales, hidden, routing)
    return y


def prepare_layer(builder: LauncherBuilder, plans: Sequence[Plan], layer: ExpertLayer) -> Tensor:
    """Adds a whole layer, with a plan for each projection. Returns its result."""
    x, gate_up, down, activation, assignment, _ = layer
    unpacks = [_is_unpacked(gemm, assignment, x.itemsize) for gemm in (gate_up, down)]
    if any(unpacks):  # both use the same scratch, since w2 is never the larger
        scratch = builder.empty(x, (gate_up if unpacks[0] else down).weight.shape)
    if unpacks[0]:
        gate_up = gate_up._replace(weight=prepare_unpack(builder, gate_up.weight, scratch))
    order, y = prepare_sort(builder, assignment), builder.empty(x, x.shape)
    inner = prepare_projection(builder, x, gate_up, activation, order, plans[0])
    if unpacks[1]:
        down = down._replace(weight=prepare_unpack(builder, down.weight, scratch))
    outputs = prepare_projection(builder, inner, down, "", order, plans[1])
    prepare_combine(builder, y, outputs, layer.topk_weights, order)
    return y


def prepare_expert_gemm(
    builder: LauncherBuilder, x: Tensor, projection: Projection, assignment: Assignment, transposed: bool
) -> Tensor:
    """Adds one base GEMM alone, on an x that is never quantised. Returns its result, a row for each pair."""
    target, shape = builder.target, projection.shape(assignment, x.itemsize)
    if _is_unpacked(projection, assignment, x.itemsize):
        plain = prepare_unpack(builder, projection.weight, builder.empty(x, projection.weight.shape))
        return prepare_expert_gemm(builder, x, projection._replace(weight=plain), assignment, transposed)
    if transposed:
        shape = shape._replace(in_features=shape.out_features[0], out_features=(shape.in_features,))
    if projection.weight.format.is_quantized:  # the kernel decodes it, as on a GPU with neither
        target = target._replace(has_tma=False, has_fp8_mma=False)
    shape = for_any_batch(shape) if invariance.is_on else shape.rounded()
    y = builder.empty(x, (assignment.topk_ids.numel(), shape.out_features[0]))
    order, config = prepare_sort(builder, assignment), ExpertGemm.default_config(shape, target)
    prepare_gemm(builder, y, x, projection, order, config, transposed=transposed)
    prepare_zero_unassigned(builder, y, order)
    return y
