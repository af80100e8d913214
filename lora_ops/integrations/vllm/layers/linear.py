"""vLLM's linear LoRA layers on `linear`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.lora import layers

import lora_ops
from fake_impls.checks import SCALE_BLOCK
from lora_ops.integrations.vllm import serving
from lora_ops.integrations.vllm.calls import weights_of
from lora_ops.integrations.vllm.layers.candidate import (
    Candidate,
    Unsupported,
    WithRanks,
    class_name,
    gain,
    refusal_as_reason,
    require_fast_fp8,
)

_BASE_LAYERS = (
    "ColumnParallelLinear",
    "MergedColumnParallelLinear",
    "QKVParallelLinear",
    "RowParallelLinear",
    "ReplicatedLinear",
    "GateLinear",
)
# Each is `F.linear`, which is what a batch with no adapter gets here.
_PLAIN_GEMMS = ("cuda_unquantized_gemm", "cpu_unquantized_gemm")
# Each only hands x to its `fp8_linear`.
_FP8_METHODS = (
    "Fp8LinearMethod",
    "Fp8PerTensorOnlineLinearMethod",
    "Fp8PerBlockOnlineLinearMethod",
    "Fp8PtpcOnlineLinearMethod",
    "CompressedTensorsW8A8Fp8",
)
# These keep the weight as [K, N], with a scale for the tensor or for each output.
_FP8_KERNELS = (
    "CutlassFP8ScaledMMLinearKernel",
    "PerTensorTorchFP8ScaledMMLinearKernel",
    "ChannelWiseTorchFP8ScaledMMLinearKernel",
)
# These keep it as [N, K].
_FP8_BLOCK_KERNELS = (
    "CutlassFp8BlockScaledMMKernel",
    "DeepGemmFp8BlockScaledMMKernel",
    "FlashInferFp8DeepGEMMDynamicBlockScaledKernel",
    "TritonFp8BlockScaledMMKernel",
)


class _Layout(NamedTuple):
    """Where a base layer keeps its tensors. A reload may replace them, so each call looks them up."""

    is_transposed: bool = False
    scale_name: str | None = None

    def weight_and_scale(self, base: Any) -> tuple[Tensor, Tensor | None]:
        weight = base.weight.t() if self.is_transposed else base.weight
        return weight, None if self.scale_name is None else getattr(base, self.scale_name)


def _layout_of(base: Any) -> _Layout:
    if class_name(base) not in _BASE_LAYERS:
        raise Unsupported(f"base layer {class_name(base)}")
    if getattr(base, "out_dtype", None) not in (None, base.params_dtype):
        raise Unsupported(f"output in {base.out_dtype}")
    method = base.quant_method
    if class_name(method) == "UnquantizedLinearMethod":
        gemm = getattr(method._gemm_impl, "__name__", None)
        if gemm not in _PLAIN_GEMMS or getattr(base, "use_skinny_gemm", False):
            raise Unsupported("vLLM has a GEMM of its own for it")
        return _Layout()
    if class_name(method) == "CompressedTensorsLinearMethod":
        method = base.scheme
    if class_name(method) not in _FP8_METHODS:
        raise Unsupported(f"quantised by {class_name(method)}")
    kernel = method.fp8_linear
    if class_name(kernel) not in _FP8_KERNELS + _FP8_BLOCK_KERNELS:
        raise Unsupported(f"FP8 in the layout of {class_name(kernel)}")
    require_fast_fp8(base.weight.device)
    if class_name(kernel) in _FP8_KERNELS:
        return _Layout(True, "weight_scale")
    if (block := tuple(kernel.weight_group_shape)) != (SCALE_BLOCK, SCALE_BLOCK):
        raise Unsupported(f"FP8 in blocks of {block}")
    has_inverse_name = getattr(base, "weight_scale_inv", None) is not None
    return _Layout(False, "weight_scale_inv" if has_inverse_name else "weight_scale")


def _bias_of(layer: Any) -> Tensor | None:
    """What `forward` hands to `apply`. Of workers whose outputs are summed, only the first adds the bias."""
    is_added_elsewhere = isinstance(layer, layers.RowParallelLinearWithLoRA) and layer.tp_rank > 0
    return None if layer.skip_bias_add or is_added_elsewhere else layer.bias


class _Linear(WithRanks):
    base_layer: Any
    base_layout: _Layout
    lora_a_views: list[Tensor]
    lora_b_views: list[Tensor]
    punica_wrapper: Any

    def apply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, scale = self.base_layout.weight_and_scale(self.base_layer)
        a, b, meta = self.lora_a_views, self.lora_b_views, self.punica_wrapper.token_mapping_meta
        return serving.linear(x, weight, scale, bias, a, b, self.lora_ranks, meta)


class _Column(_Linear, layers.ColumnParallelLinearWithLoRA): ...


class _Merged(_Linear, layers.MergedColumnParallelLinearWithLoRA): ...


class _ManyMerged(_Linear, layers.MergedColumnParallelLinearVariableSliceWithLoRA): ...


class _QKV(_Linear, layers.QKVParallelLinearWithLoRA): ...


class _MergedQKV(_Linear, layers.MergedQKVParallelLinearWithLoRA): ...


class _Row(_Linear, layers.RowParallelLinearWithLoRA): ...


class _Replicated(_Linear, layers.ReplicatedLinearWithLoRA): ...


SUBCLASSES = {
    own.__bases__[1]: own for own in (_Column, _Merged, _ManyMerged, _QKV, _MergedQKV, _Row, _Replicated)
}


class LinearCandidate(Candidate):
    op = "linear"

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.original, self.layout = type(layer), _layout_of(layer.base_layer)
        weight, scale = self.layout.weight_and_scale(layer.base_layer)
        self.is_fp8, self.bias = scale is not None, _bias_of(layer)
        with refusal_as_reason():
            a, b = weights_of("a", layer.lora_a_stacked), weights_of("b", layer.lora_b_stacked)
            self.adapters, x = lora_ops.Adapters(a, b), a[0].new_empty((0, a[0].shape[-1]))
            routing = self.meta.routing
            lora_ops.linear(x.to(layer.params_dtype), weight, self.adapters, routing, self.bias, scale)
        self.gain = gain(weight, scale)

    def take_over(self) -> None:
        self.layer.base_layout, self.layer.lora_ranks = self.layout, self.ranks
        self.layer.lora_a_views, self.layer.lora_b_views = self.adapters.a, self.adapters.b
        self.layer.__class__ = SUBCLASSES[self.original]

    def give_back(self) -> None:
        self.layer.__class__ = self.original

    def projections(self) -> list[tuple[lora_ops.Adapters, float]]:
        return [(self.adapters, self.gain)]

    def sample_call(self, rows: int, generator: torch.Generator) -> Callable[[], Tensor]:
        a, static_scale = self.adapters.a[0], getattr(self.layer.base_layer, "input_scale", None)
        if static_scale is not None:
            size = 32 * static_scale.item()  # well within the range of FP8
        else:  # so that the bias does not hide the product
            size = (
                max(1, 0 if self.bias is None else self.bias.float().square().mean().sqrt().item())
                / self.gain
            )
        x = a.new_empty((rows, a.shape[-1])).normal_(std=size, generator=generator)
        return lambda: self.layer.apply(x, self.bias)
