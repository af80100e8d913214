"""vLLM's 4-bit linear layers on `linear`."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

import lora_ops
from lora_ops.integrations.engine.check import Unsupported
from lora_ops.integrations.vllm.four_bit import loading
from lora_ops.integrations.vllm.four_bit.loading import Projection
from lora_ops.integrations.vllm.layers import mla
from lora_ops.integrations.vllm.layers.candidate import WithRanks
from lora_ops.integrations.vllm.layers.linear import WholeLinear
from lora_ops.integrations.vllm.metadata import Metadata


class _PackedLinear(WithRanks):
    projection: Projection
    lora_a_views: list[Tensor]
    lora_b_views: list[Tensor]
    punica_wrapper: Any

    def apply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _linear(self, self.punica_wrapper.tokens.routing, x, bias)


def _linear(layer: _PackedLinear, routing: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """`bias` is vLLM's, and only says whether to add ours."""
    weight, bias = layer.projection.weight, None if bias is None else layer.projection.bias
    lora = layer.lora_a_views, layer.lora_b_views, layer.lora_ranks, routing
    return torch.ops.lora_vllm._packed_linear.default(
        x, weight.words, bias, *lora, weight.scales, weight.packing
    )


def _without_adapters(layer: _PackedLinear, _base: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """Stands in for vLLM's GEMM, for a model that calls the base layer itself."""
    slots = x.new_full((x.numel() // x.shape[-1],), -1, dtype=torch.int32)
    return _linear(layer, lora_ops.route(slots, len(layer.lora_ranks)), x, bias)


class PackedLinearTakeover(WholeLinear):
    mixin = _PackedLinear

    def __init__(self, layer: Any, metadata: Metadata) -> None:
        super().__init__(layer, metadata)
        if mla.is_absorbed(layer):
            raise Unsupported("a 4-bit kv_b_proj")
        (self.projection,) = loading.claim(self.base, self.device)
        self.require_accepted(*self.projection)
        self.variant = self.projection.weight.packing

    def install(self) -> None:
        self.layer.projection = self.projection
        super().install()

    def uninstall(self) -> None:
        del self.layer.projection
        super().uninstall()

    def commit(self) -> None:
        self.base.quant_method = copy.copy(self.base.quant_method)  # other layers may share it
        self.base.quant_method.apply = functools.partial(_without_adapters, self.layer)
        loading.make_only_copy(self.base, [self.projection])
