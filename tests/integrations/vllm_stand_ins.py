"""PyTorch in place of the compiled CUDA ops that vLLM's experts and FP8 layers call, for a CPU."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts


def _tile(experts, height, pairs, tile_experts, length, expert_map):
    """Lists the pairs expert by expert, in whole tiles. An expert of -1 leaves a pair out."""
    pairs.fill_(len(experts))
    tile_experts.fill_(-1)
    tiles = [
        (expert, tile)
        for expert in experts[experts >= 0].unique().tolist()
        for tile in (experts == expert).nonzero()[:, 0].split(height)
    ]
    for index, (expert, tile) in enumerate(tiles):
        pairs[index * height :][: len(tile)] = tile
        tile_experts[index] = expert if expert_map is None else expert_map[expert]
    length.fill_(len(tiles) * height)


def _align(topk_ids, _, height, pairs, tile_experts, length, expert_map=None, scatter_idx=None):
    _tile(topk_ids.flatten(), height, pairs, tile_experts, length, expert_map)


def _align_by_slot(topk_ids, slots, _, height, num_slots, *rest):
    _, _, pairs, tile_experts, lengths, _, _, expert_map = rest
    pairs, tile_experts = pairs.view(num_slots, -1), tile_experts.view(num_slots, -1)
    for slot in range(num_slots):
        experts = torch.where(slots[:, None] == slot, topk_ids, -1).flatten()
        _tile(experts, height, pairs[slot], tile_experts[slot], lengths[slot], expert_map)


def _sum(pairs, output, topk_ids=None, expert_map=None):
    if expert_map is not None:
        pairs = torch.where(expert_map[topk_ids][..., None] >= 0, pairs, 0)
    output.copy_(pairs.sum(1))


def _gate(output, gate_up):
    gate, up = gate_up.chunk(2, -1)
    output.copy_(F.silu(gate) * up)


def _top_k(weights, ids, _, logits, renormalize=False, *__, is_padding=None):
    top = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    ids.copy_(top.indices)


def _to_fp8(x, scale=None, *_, use_per_token_if_dynamic=False, **__):
    if scale is None:
        peak = x.abs().amax(-1, keepdim=True) if use_per_token_if_dynamic else x.abs().max().view(1)
        scale = peak.float().clamp(min=1e-10) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@contextmanager
def _patched(*patches):
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch, create=True))
        yield


def experts_on_the_cpu():
    return _patched(
        (TritonExperts, "_supports_current_device", staticmethod(lambda: True)),
        (_custom_ops, "moe_align_block_size", _align),
        (_custom_ops, "moe_lora_align_block_size", _align_by_slot),
        (_custom_ops, "moe_sum", _sum),
        (_custom_ops, "topk_softmax", _top_k),
        (torch.ops._C, "silu_and_mul", _gate),
    )


def fp8_on_the_cpu():
    return _patched((_custom_ops, "scaled_fp8_quant", _to_fp8))
