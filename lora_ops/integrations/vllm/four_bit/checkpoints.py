"""Reads the 4-bit tensors of one of vLLM's layers, as loaded and not yet repacked, into packed weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora_ops import PackedWeight, pack_weight
from lora_ops.integrations.engine.check import Unsupported

# For each of eight adjacent outputs, its place in AWQ's word.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_EXPERTS_AT_ONCE = 8  # unpacked to a byte for each code


def _codes(words: Tensor) -> Tensor:
    """Unpacks the last dimension, the lowest bits first."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _awq_codes(words: Tensor) -> Tensor:
    """Unpacks [..., K, N / 8] to [..., N, K]."""
    return _codes(words).unflatten(-1, (-1, 8))[..., _AWQ_PLACES].flatten(-2).mT


def linear_weight(kernel: Any, layer: Any) -> PackedWeight:
    """Reads the parameters that vLLM gives an `MPLinearKernel`, whichever checkpoint they came from."""
    config = kernel.config
    if (codes_type := str(config.weight_type)) != ("uint4" if config.zero_points else "uint4b8"):
        raise Unsupported(f"weights in {codes_type}")
    if config.act_type != layer.params_dtype:
        raise Unsupported(f"4-bit weights with inputs in {config.act_type}")

    def outputs_first(name: str) -> Tensor:
        parameter = getattr(layer, name)
        return parameter.data if parameter.output_dim == 0 else parameter.data.mT

    inputs, outputs = config.partition_weight_shape
    zeros = _codes(outputs_first(kernel.w_zp_name).mT).mT[:outputs] if config.zero_points else None
    codes = _codes(outputs_first(kernel.w_q_name))[:, :inputs]
    return pack_weight(codes, outputs_first(kernel.w_s_name), zeros)


def _awq(words: Tensor, scales: Tensor, zeros: Tensor) -> PackedWeight:
    return pack_weight(_awq_codes(words), scales.mT, _awq_codes(zeros))


def _gptq(words: Tensor, scales: Tensor) -> PackedWeight:
    return pack_weight(_codes(words.mT), scales.mT)


def _compressed_tensors(words: Tensor, scales: Tensor, zeros: Tensor | None = None) -> PackedWeight:
    return pack_weight(_codes(words), scales, None if zeros is None else _codes(zeros.mT).mT)


def _mxfp4(pairs: Tensor, exponents: Tensor) -> PackedWeight:
    return pack_weight(_codes(pairs), exponents.view(torch.float8_e8m0fnu), format="fp4")


class _Layout(NamedTuple):
    read: Callable[..., PackedWeight]
    names: tuple[str, ...]  # of its arguments, after w13_ or w2_


# By the name of vLLM's method.
EXPERT_LAYOUTS = {
    "AutoAWQMoEMethod": _Layout(_awq, ("qweight", "scales", "qzeros")),
    "AutoGPTQMoEMethod": _Layout(_gptq, ("qweight", "scales")),
    "CompressedTensorsWNA16MoEMethod": _Layout(
        _compressed_tensors, ("weight_packed", "weight_scale", "weight_zero_point")
    ),
    "GptOssMxfp4MoEMethod": _Layout(_mxfp4, ("weight", "weight_scale")),
    "Mxfp4MoEMethod": _Layout(_mxfp4, ("weight", "weight_scale")),
}


def expert_weight(method: Any, layer: Any, projection: str) -> PackedWeight:
    """Reads "w13" or "w2" of a layer whose method is one of `EXPERT_LAYOUTS`."""
    bits = getattr(method, "num_bits", None) or getattr(
        getattr(method, "quant_config", None), "weight_bits", 4
    )
    if bits != 4:
        raise Unsupported(f"experts in {bits} bits")
    layout = EXPERT_LAYOUTS[type(method).__name__]
    tensors = (getattr(layer, f"{projection}_{name}", None) for name in layout.names)
    chunks = [tensor.data.split(_EXPERTS_AT_ONCE) for tensor in tensors if tensor is not None]
    parts = [layout.read(*chunk) for chunk in zip(*chunks, strict=True)]
    words, scales = torch.cat([part.words for part in parts]), torch.cat([part.scales for part in parts])
    return PackedWeight(words, scales, parts[0].packing)
