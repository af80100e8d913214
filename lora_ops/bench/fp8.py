"""The dense suite on FP8 weights. Its base has a scale for each output; some implementations have blocks."""

import functools
from collections.abc import Sequence

from torch import Tensor

import lora_ops
from fake_impls.checks import SCALE_BLOCK
from lora_ops.bench.cases import Case
from lora_ops.bench.dense import Binder, Dense, via_linear
from lora_ops.bench.peers import vllm
from lora_ops.bench.quantize import quantized
from lora_ops.bench.workload import DenseLayer, LayerCall


def _block_scales(layer: DenseLayer) -> Tensor:
    assert layer.weight_scale is not None
    return layer.weight_scale[::SCALE_BLOCK].repeat(1, layer.weight.shape[1] // SCALE_BLOCK)


def via_linear_with_block_scales(layers: Sequence[DenseLayer], slots: Tensor) -> list[LayerCall]:
    return via_linear([layer._replace(weight_scale=_block_scales(layer)) for layer in layers], slots)


def via_vllms_block_gemm(layers: Sequence[DenseLayer], slots: Tensor) -> list[LayerCall]:
    """vLLM's GEMM between our quantiser and our `add_lora_`."""
    routing = lora_ops.route(slots, layers[0].num_slots)

    def linear(layer: DenseLayer, weight_scale: Tensor, x: Tensor) -> Tensor:
        codes, scales = quantized(x, has_blocks=True)
        y = vllm.block_gemm(codes, layer.weight, scales.T, weight_scale, x.dtype)
        lora_ops.add_lora_(y, x, layer.adapters, routing)
        return y

    return [functools.partial(linear, layer, _block_scales(layer)) for layer in layers]


class Fp8(Dense):
    name, title, quantization = "fp8", "FP8", "fp8"

    def ours(self) -> dict[str, Binder]:
        return super().ours() | {"blocks": via_linear_with_block_scales}

    def peers(self, case: Case) -> dict[str, Binder]:
        return super().peers(case) | {"vllm blocks": via_vllms_block_gemm}
