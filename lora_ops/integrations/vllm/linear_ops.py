"""The ops of the linear layers that the plugin takes over: `linear`, or with no adapter vLLM's own GEMM.

They choose when they run, so that one compiled model serves both kinds of batch. `a` and `b` are [L, R, K]
and [L, N_s, R]. `routing` is as in ops.py.

An op finds its layer by the address of `ranks`. A name would be a constant, so each block would be compiled
anew. A tensor on the CPU would make Inductor take the op's result for unaligned, and read it in scalars.
"""

import weakref
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls import checks, dense, weights
from lora_ops import formats
from lora_ops.core.arithmetic import cdiv
from lora_ops.core.back_end import BackEnd
from lora_ops.integrations.vllm.ops import register
from lora_ops.ops import back_ends, forward


class Layer(Protocol):
    lora_ranks: Tensor

    def has_no_lora(self) -> bool:
        """Whether no token of this batch has an adapter."""

    def base_output(self, x: Tensor, bias: Tensor | None, quantized: tuple[Tensor, Tensor] | None) -> Tensor:
        """Runs an FP8 layer on vLLM's own GEMM, without the adapters."""


_layers: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()


def add_layer(layer: Layer) -> None:
    _layers[layer.lora_ranks.data_ptr()] = layer


def remove_layer(layer: Layer) -> None:
    _layers.pop(layer.lora_ranks.data_ptr(), None)


def _idle_layer(ranks: Tensor) -> Layer | None:
    """Returns the layer that owns `ranks` if no token has an adapter. With None, `linear` serves."""
    layer = _layers.get(ranks.data_ptr())
    return layer if layer is not None and layer.has_no_lora() else None


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    ranks: Tensor,
    routing: Tensor,
) -> Tensor:
    if _idle_layer(ranks) is not None:
        return F.linear(x, weight, bias)
    return torch.ops.lora.linear.default(x, weight, a, b, routing, bias, None, ranks)


def _fp8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    ranks: Tensor,
    routing: Tensor,
    weight_scale: Tensor,
    codes: Tensor | None,
    scales: Tensor | None,
) -> Tensor:
    """x is a matrix. `codes` and `scales`, [T, blocks of K] or [1], are x in FP8 if vLLM has quantised it."""
    quantized = None if codes is None or scales is None else (codes, scales)
    if (layer := _idle_layer(ranks)) is not None:
        return layer.base_output(x, bias, quantized)
    arguments = x, weight, a, b, routing, bias, None, ranks, weight_scale
    if quantized is None:
        return torch.ops.lora.linear.default(*arguments)
    return back_ends.run(_run_quantized, _check_quantized, (*quantized, *arguments))


def _packed_linear(
    x: Tensor,
    words: Tensor,
    bias: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    ranks: Tensor,
    routing: Tensor,
    scales: Tensor,
    packing: str,
) -> Tensor:
    """It takes the parts of a `PackedWeight`. vLLM has no copy of that, so this serves every batch."""
    return torch.ops.lora.linear.default(
        x, words, a, b, routing, bias, None, ranks, scales, None, None, packing
    )


def _check_quantized(codes: Tensor, scales: Tensor, x: Tensor, weight: Tensor, *others: Any) -> None:
    dense.linear(x, weight, *others)
    (rows, in_features), has_blocks = x.shape, formats.weight_of(weight, others[-1]).format.scales_inputs
    checks.shaped("x's codes", codes, "[T, K]", (rows, in_features), weight.dtype, x.device)
    shape = (rows, cdiv(in_features, checks.SCALE_BLOCK) if has_blocks else 1)
    is_shared = scales.dim() == 1 and not has_blocks
    checks.shaped(
        "x's scales", scales, "[T, blocks of K]", (1,) if is_shared else shape, torch.float32, x.device
    )


def _run_quantized(back_end: BackEnd, codes: Tensor, scales: Tensor, x: Tensor, *others: Any) -> Tensor:
    y, operands = forward.linear_operands(back_end, x, *others)
    if y.numel():
        back_end.run(operands._replace(quantized=(codes, back_end.contiguous(scales.t()))), {})
    return y


def _fake(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _packed_fake(x: Tensor, words: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weights.shape_of(words, others[-1])[0]))


register(_packed_linear, _packed_linear, _packed_fake)
for _op in (_linear, _fp8_linear):
    register(_op, _op, _fake)
