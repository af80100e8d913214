"""A whole expert layer in float32. The base GEMMs go by tiles, as the adapters of a single slot would."""

import torch
from torch import Tensor

from lora_ops.core import activations
from lora_ops.core.autocast import without_autocast
from lora_ops.core.expert_layer import Assignment, ExpertLayer, Projection
from lora_ops.core.operands import Operands, batch_of
from lora_ops.core.shapes import Op
from lora_ops.core.steps import Steps
from lora_ops.core.weights import Weight
from lora_ops.torch_backend.forward import aligned_bmm, refuse_invariance, run
from lora_ops.torch_backend.routing import local_experts, route_moe, tile_batches


def _of_experts(weight: Weight, chosen: Tensor) -> Weight:
    """Copies the chosen experts' matrices.

    Not every device can index quantised codes, so those go as bytes.
    """
    if not weight.format.is_quantized:
        return weight._replace(codes=weight.codes.index_select(0, chosen))
    stored = weight.codes.view(torch.uint8) if weight.codes.is_floating_point() else weight.codes
    codes = stored[chosen].view(weight.codes.dtype)
    return weight._replace(codes=codes, scale=weight.scale[chosen])


def _base(x: Tensor, projection: Projection, assignment: Assignment, transposed: bool = False) -> Tensor:
    """Computes the base GEMM as float32 [pairs, N], which is zero for a pair with no expert."""
    refuse_invariance(x.device)
    (_, topk_ids, expert_map, _, experts, _), (weight, bias, *_) = assignment, projection
    routing = route_moe(topk_ids.new_zeros(len(topk_ids)), topk_ids, 1, experts, expert_map)
    batch = batch_of(Steps(), routing, 0, [weight.codes[None]])
    out_features, in_features = weight.shape[:0:-1] if transposed else weight.shape[1:]
    result = x.new_zeros((batch.rows + 1, out_features), dtype=torch.float32)
    for tiles in tile_batches(batch, max(1, out_features), in_features):
        chosen = tiles.experts % experts
        matrices = _of_experts(weight, chosen).dequantize(torch.float32)
        rows = x[tiles.sources // (batch.rows // len(x))].float()
        products = aligned_bmm(rows, matrices.mT if transposed else matrices)
        result[tiles.targets] = (products if bias is None else products + bias[chosen, None]).flatten(0, 1)
    return result[:-1]


def expert_gemm(x: Tensor, projection: Projection, assignment: Assignment, transposed: bool) -> Tensor:
    with without_autocast(x.device):
        return _base(x, projection, assignment, transposed).to(x.dtype)


def projected(x: Tensor, projection: Projection, activation: str, assignment: Assignment) -> Tensor:
    """Computes one projection with its adapters, as float32 [pairs, N], before any activation."""
    slots, topk_ids, expert_map, num_slots, experts, slot_weights = assignment
    result = _base(x, projection, assignment)
    if projection.a and result.numel():
        routing = torch.ops.lora.route_moe.default(
            slots, topk_ids, num_slots, experts, expert_map, slot_weights
        )
        columns = activations.split(result, activation, len(projection.a))
        for y, a, b in zip(columns, projection.a, projection.b, strict=True):
            batch = batch_of(Steps(), routing, 0, [a, b], projection.scaling, projection.ranks)
            run(Operands(Op.ADD, batch, [a], [b], x, y))
    return result


def moe(layer: ExpertLayer) -> Tensor:
    x, gate_up, down, activation, assignment, topk_weights = layer
    _, topk_ids, expert_map, _, experts, _ = assignment
    with without_autocast(x.device):
        inner = activations.activated(projected(x, gate_up, activation, assignment), activation).to(x.dtype)
        outputs = projected(inner, down, "", assignment).unflatten(0, topk_ids.shape)
        weights = topk_weights.masked_fill(local_experts(topk_ids, experts, expert_map) < 0, 0)
        y = torch.zeros_like(outputs[:, 0], memory_format=torch.contiguous_format)
        for part in (outputs * weights[..., None]).unbind(1):
            y += part
        return y.to(x.dtype)
