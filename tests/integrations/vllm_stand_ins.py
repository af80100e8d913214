"""PyTorch in place of the compiled CUDA ops that vLLM's experts and quantised layers call, for a CPU."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.mixed_precision.triton_w4a16 import TritonW4A16LinearKernel
from vllm.model_executor.layers.fused_moe import utils as expert_utils
from vllm.model_executor.layers.fused_moe.experts import int4_emulation_moe, ocp_mx_emulation_moe
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import int_wna16, mxfp4
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fp8
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.online.fp8 import Fp8PerTensorOnlineLinearMethod
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.platforms import PlatformEnum, current_platform

from lora_ops.integrations.vllm.four_bit import loading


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


def _gelu_gate(output, gate_up, approximate="none"):
    gate, up = gate_up.chunk(2, -1)
    output.copy_(F.gelu(gate, approximate=approximate) * up)


def _gpt_oss_gate(output, gate_up):
    gate, up = gate_up[:, ::2].clamp(max=7), gate_up[:, 1::2].clamp(-7, 7)
    output.copy_(gate * torch.sigmoid(1.702 * gate) * (up + 1))


def _top_k(weights, ids, _, logits, renormalize=False, *__, is_padding=None):
    top = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    ids.copy_(top.indices)


def _to_fp8(x, scale=None, *_, use_per_token_if_dynamic=False, **__):
    if scale is None:
        peak = x.abs().amax(-1, keepdim=True) if use_per_token_if_dynamic else x.abs().max().view(1)
        scale = peak.float().clamp(min=1e-10) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _scaled(matrix, scale):
    """Each scale covers an equal part of the rows and of the columns."""
    scale = scale.view(1, 1) if scale.numel() == 1 else scale
    for dim in (0, 1):
        scale = scale.repeat_interleave(matrix.shape[dim] // scale.shape[dim], dim)
    return matrix.float() * scale


def _scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    scale_b = scale_b.T if scale_b.shape == (b.shape[1], 1) else scale_b
    return (_scaled(a, scale_a) @ _scaled(b, scale_b) + (0 if bias is None else bias)).to(out_dtype)


@contextmanager
def _patched(*patches):
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch, create=True))
        yield


def experts_on_the_cpu():
    return _patched(
        (TritonExperts, "_supports_current_device", staticmethod(lambda: True)),
        (torch.accelerator, "current_device_index", lambda: 0),
        (_custom_ops, "moe_align_block_size", _align),
        (_custom_ops, "moe_lora_align_block_size", _align_by_slot),
        (_custom_ops, "moe_sum", _sum),
        (_custom_ops, "topk_softmax", _top_k),
        (torch.ops._C, "silu_and_mul", _gate),
        (torch.ops._C, "gelu_and_mul", _gelu_gate),
        (torch.ops._C, "gelu_tanh_and_mul", partial(_gelu_gate, approximate="tanh")),
        (torch.ops._C, "swigluoai_and_mul", _gpt_oss_gate),
    )


def _groups_to_fp8(x, group_size, **_):
    codes, scales = _to_fp8(x.unflatten(-1, (-1, group_size)), use_per_token_if_dynamic=True)
    return codes.flatten(-2), scales[..., 0]


def fp8_kernel(prefix, has_blocks=False):
    """One of vLLM's kernel classes for CUDA. The ends of their names change between releases."""
    kernels = linear._POSSIBLE_FP8_BLOCK_KERNELS if has_blocks else linear._POSSIBLE_FP8_KERNELS
    return next(kernel for kernel in kernels[PlatformEnum.CUDA] if kernel.__name__.startswith(prefix))


@contextmanager
def fp8_on_the_cpu(kernel=None, block_kernel=None):
    """By default with the kernel classes that vLLM picks on Hopper without DeepGEMM."""
    kernel, block_kernel = kernel or fp8_kernel("Cutlass"), block_kernel or fp8_kernel("Cutlass", True)
    supported, is_cutlass = classmethod(lambda *_: (True, None)), issubclass(kernel, fp8_kernel("Cutlass"))
    input_key = quant_utils.kFp8DynamicTokenSym if is_cutlass else quant_utils.kFp8DynamicTensorSym
    with (
        mock.patch.dict(linear._POSSIBLE_FP8_KERNELS, {PlatformEnum.CPU: [kernel]}),
        mock.patch.dict(linear._POSSIBLE_FP8_BLOCK_KERNELS, {PlatformEnum.CPU: [block_kernel]}),
        _patched(
            (kernel, "is_supported", supported),
            (block_kernel, "is_supported", supported),
            (type(current_platform), "supports_fp8", classmethod(lambda _: True)),
            (fp8, "cutlass_fp8_supported", lambda: is_cutlass),
            (Fp8PerTensorOnlineLinearMethod, "activation_quant_key", input_key),
            (_custom_ops, "scaled_fp8_quant", _to_fp8),
            (_custom_ops, "cutlass_scaled_mm", _scaled_mm),
            (expert_utils, "per_token_group_quant_fp8", _groups_to_fp8),
        ),
    ):
        yield


def _from_mxfp4(pairs, exponents, dtype):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(pairs.unflatten(-1, (-1, 16)), exponents, dtype=dtype).mT.contiguous()


@contextmanager
def four_bit_on_the_cpu():
    """vLLM's Triton GEMM, and its experts that dequantise, stand in for Machete and Marlin."""
    from_gptq, from_awq = int_wna16._unpack_and_dequant_int4_gptq, int_wna16._unpack_and_dequant_int4_awq
    with (
        mock.patch.dict(linear._POSSIBLE_KERNELS, {PlatformEnum.CPU: [TritonW4A16LinearKernel]}),
        _patched(
            (loading, "require_hopper", lambda *_, **__: None),
            (TritonW4A16LinearKernel, "can_implement", classmethod(lambda *_: (True, None))),
            (compressed_tensors.CompressedTensorsConfig, "_check_scheme_supported", lambda *_, **__: True),
            (auto_gptq, "verify_marlin_supported", lambda *_, **__: None),
            (auto_gptq, "check_moe_marlin_supports_layer", lambda *_, **__: True),
            (auto_awq, "check_moe_marlin_supports_layer", lambda *_, **__: True),
            (int_wna16, "_get_priority_backends", lambda: [int_wna16.WNA16MoEBackend.EMULATION]),
            (int4_emulation_moe.Int4EmulationTritonExperts, "_supports_current_device", lambda *_: True),
            (mxfp4, "_get_priority_backends_for_gpt_oss", lambda: [mxfp4.Mxfp4MoeBackend.EMULATION]),
            (ocp_mx_emulation_moe, "has_quark", lambda: True),
            (ocp_mx_emulation_moe, "activation_quant_dtype", lambda _: None),
            (int_wna16, "_unpack_and_dequant_int4_gptq", partial(from_gptq, output_dtype=torch.float16)),
            (int_wna16, "_unpack_and_dequant_int4_awq", partial(from_awq, output_dtype=torch.float16)),
            (ocp_mx_emulation_moe, "dequant_mxfp4", _from_mxfp4),
        ),
    ):
        yield


def _mla_decode(output, query, cache, scale, block_tables, lengths):
    for index, length in enumerate(lengths.tolist()):
        latents = cache[block_tables[index].long()].reshape(-1, query.shape[-1])[:length].float()
        weights = (query[index].float() @ latents.T * scale).softmax(-1)
        output[index] = weights @ latents[:, : output.shape[-1]]


def mla_on_the_cpu():
    from vllm.v1.attention.backends.mla import cpu_mla

    return _patched((cpu_mla.ops, "mla_decode_kvcache_cpu", _mla_decode))
