"""vLLM's kernels. They know no rank but the slots' capacity."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fake_impls.checks import SCALE_BLOCK
from lora_ops import PackedWeight
from lora_ops.bench.peers.common import CONFIGS, load, rank_tile
from lora_ops.bench.workload import DenseLayer, ExpertBatch, ExpertBlock, LayerCall
from lora_ops.measure.timing import Step

OPS = "vllm.lora.ops.triton_ops"


def prepared(library: Any, slots: Tensor, num_slots: int, max_tokens: int = 0) -> Any:
    meta = library.LoRAKernelMeta.make(num_slots, max_tokens or len(slots), slots.device)
    meta.prepare_tensors(slots)
    return meta


def dense(layers: Sequence[DenseLayer], slots: Tensor, max_tokens: int = 0) -> list[LayerCall]:
    """Binds the layers to vLLM's shrink and expand, with their default configs."""
    ops, utils = load(OPS), load(f"{OPS}.utils")
    # These are keyed by address alone, so they go stale between cases.
    utils._LORA_A_PTR_DICT.clear()
    utils._LORA_B_PTR_DICT.clear()
    return shrink_then_expand(ops, layers, slots, max_tokens)


def shrink_then_expand(
    ops: Any, layers: Sequence[DenseLayer], slots: Tensor, max_tokens: int
) -> list[LayerCall]:
    """Binds the layers to the calls of `ops`, with vLLM's faster grid, which fits the active adapters."""
    routing = prepared(ops, slots, layers[0].num_slots, max_tokens).meta_args(len(slots), True)

    def linear(layer: DenseLayer, x: Tensor) -> Tensor:
        a, b, *_ = layer.adapters
        y = layer.base(x)
        hidden = x.new_empty((len(a), len(x), a[0].shape[1]), dtype=torch.float32)
        ops.lora_shrink(x, a, hidden, *routing, 1.0)
        ops.lora_expand(hidden, b, y, *routing, offset_start=0, add_inputs=True)
        return y

    return [functools.partial(linear, layer) for layer in layers]


def block_gemm(
    codes: Tensor, weight: Tensor, scales: Tensor, weight_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """Its Triton GEMM for FP8 with block scales."""
    gemm = load("vllm.model_executor.layers.quantization.utils.fp8_utils").w8a8_triton_block_scaled_mm
    return gemm(codes, weight, scales, weight_scale, [SCALE_BLOCK, SCALE_BLOCK], dtype)


def machete(weight: PackedWeight) -> LayerCall:
    """Its GEMM for an INT4 weight without zero points, on Hopper."""
    ops, kind = load("vllm._custom_ops"), load("vllm.scalar_type").scalar_types.uint4b8
    codes, scales, _ = weight.unpack()
    words, scales = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32).T, scales.T.contiguous()
    repacked = ops.machete_prepack_B(words, scales.dtype, kind, scales.dtype)
    return lambda x: ops.machete_mm(x, repacked, kind, b_group_scales=scales, b_group_size=weight.group_size)


def aligned_tables(batch: ExpertBatch, height: int) -> tuple[Tensor, Tensor, Tensor]:
    """What its alignment kernel would write for each slot: pairs in padded tiles, experts, and length."""
    pairs, experts = batch.topk_ids.numel(), batch.num_experts
    capacity = pairs * height if pairs < experts else pairs + experts * (height - 1)
    groups, members = (batch.slots[:, None].long() * experts + batch.topk_ids).flatten().sort(stable=True)
    groups, members = groups[groups >= 0], members[groups >= 0]
    counts = groups.bincount(minlength=batch.num_slots * experts)
    padded = ((counts + height - 1) // height * height).view(batch.num_slots, experts)
    shifts = (padded.cumsum(1) - padded).flatten() - (counts.cumsum(0) - counts)
    places = torch.arange(len(groups), device=groups.device) + shifts[groups]
    tile_pairs = batch.topk_ids.new_full((batch.num_slots, capacity), pairs)
    tile_experts = batch.topk_ids.new_full((batch.num_slots, -(-capacity // height)), -1)
    tile_pairs[groups // experts, places] = members.int()
    tile_experts[groups // experts, places // height] = (groups % experts).int()
    return tile_pairs, tile_experts, padded.sum(1).int()


def experts(blocks: Sequence[ExpertBlock], batch: ExpertBatch) -> dict[str, list[Step]]:
    """A step for each block, by config. Its routing needs a compiled kernel, so it gets the tables free."""
    ops = load(OPS)
    load(f"{OPS}.fused_moe_lora_op")._LORA_PTR_DICT.clear()
    meta = prepared(ops, batch.slots, batch.num_slots)
    mapping, _, _, _, slot_ids, _, active = meta.meta_args(len(batch.slots), True)
    enabled = batch.slots.new_ones(batch.num_slots + 1)
    rank, top_k = blocks[0][0].adapters.a[0].shape[2], batch.topk_ids.shape[1]
    is_sparse = 8 * batch.topk_ids.numel() <= batch.num_experts * batch.num_slots  # then it does not sort

    def steps(height: int, depth: int) -> list[Step]:
        tables = (None, batch.topk_ids.flatten(), None) if is_sparse else aligned_tables(batch, height)
        routing = (batch.topk_weights, *tables, mapping, rank, top_k, slot_ids, active, enabled)
        rest = (1, 4, 3, 1)  # group size, warps, stages, split of K
        tiles = (height, rank_tile(rank), depth, *rest, height, 128, rank_tile(rank), *rest)

        def step(block: ExpertBlock) -> None:
            for projection in block:
                x, y, (a, b, *_) = projection
                ops.fused_moe_lora(y, x.flatten(0, -2), a, b, *routing, *tiles, projection.is_w2)

        return [functools.partial(step, block) for block in blocks]

    return {f"{height}x{depth}": steps(height, depth) for height, depth in CONFIGS}
