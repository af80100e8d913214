"""vLLM's linear LoRA layers on `linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.lora import layers

import lora_ops
from lora_ops.integrations.vllm import linear_ops
from lora_ops.integrations.vllm.calls import weights_of
from lora_ops.integrations.vllm.layers import fp8
from lora_ops.integrations.vllm.layers.candidate import (
    Candidate,
    Unsupported,
    WithRanks,
    class_name,
    gain,
    refusal_as_reason,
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


def _fp8_layout_of(base: Any) -> fp8.Layout | None:
    """None for a 16-bit weight."""
    if class_name(base) not in _BASE_LAYERS:
        raise Unsupported(f"base layer {class_name(base)}")
    if getattr(base, "out_dtype", None) not in (None, base.params_dtype):
        raise Unsupported(f"output in {base.out_dtype}")
    if class_name(base.quant_method) != "UnquantizedLinearMethod":
        return fp8.layout_of(base)
    gemm = getattr(base.quant_method._gemm_impl, "__name__", None)
    if gemm not in _PLAIN_GEMMS or getattr(base, "use_skinny_gemm", False):
        raise Unsupported("vLLM has a GEMM of its own for it")
    return None


def _bias_of(layer: Any) -> Tensor | None:
    """What `forward` hands to `apply`. Of workers whose outputs are summed, only the first adds the bias."""
    is_added_elsewhere = isinstance(layer, layers.RowParallelLinearWithLoRA) and layer.tp_rank > 0
    return None if layer.skip_bias_add or is_added_elsewhere else layer.bias


class _Linear(WithRanks):
    base_layer: Any
    fp8_layout: fp8.Layout | None
    lora_a_views: list[Tensor]
    lora_b_views: list[Tensor]
    punica_wrapper: Any

    def apply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        base, layout, meta = self.base_layer, self.fp8_layout, self.punica_wrapper.token_mapping_meta
        lora = self.lora_a_views, self.lora_b_views, self.lora_ranks, meta.routing
        if layout is None:
            return torch.ops.lora_vllm._linear.default(x, base.weight, bias, *lora)
        rows, (weight, scale) = x.flatten(0, -2), layout.weight_and_scale(base)
        y = torch.ops.lora_vllm._fp8_linear.default(
            rows, weight, bias, *lora, scale, *layout.quantized(base, rows)
        )
        return y.view(*x.shape[:-1], weight.shape[0])

    def has_no_lora(self) -> bool:
        return bool(self.punica_wrapper.token_mapping_meta.no_lora_flag_cpu)

    def base_output(self, x: Tensor, bias: Tensor | None, quantized: tuple[Tensor, Tensor] | None) -> Tensor:
        return fp8.base_output(self.base_layer, x, bias, quantized)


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
        base = layer.base_layer
        self.original, self.layout = type(layer), _fp8_layout_of(base)
        weight, scale = (base.weight, None) if self.layout is None else self.layout.weight_and_scale(base)
        self.chooses_fp8_scales = self.layout is not None and not self.layout.quantizes_x
        self.bias = _bias_of(layer)
        with refusal_as_reason():
            a, b = weights_of("a", layer.lora_a_stacked), weights_of("b", layer.lora_b_stacked)
            self.adapters, x = lora_ops.Adapters(a, b), a[0].new_empty((0, a[0].shape[-1]))
            routing = self.meta.routing
            lora_ops.linear(x.to(layer.params_dtype), weight, self.adapters, routing, self.bias, scale)
        self.gain = gain(weight, scale)

    def take_over(self) -> None:
        self.layer.fp8_layout, self.layer.lora_ranks = self.layout, self.ranks
        self.layer.lora_a_views, self.layer.lora_b_views = self.adapters.a, self.adapters.b
        self.layer.__class__ = SUBCLASSES[self.original]
        linear_ops.add_layer(self.layer)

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
