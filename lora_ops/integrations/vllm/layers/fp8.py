"""vLLM's FP8 linear layers: where they keep their tensors, and how they quantise x."""

from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation

from fake_impls.checks import SCALE_BLOCK
from lora_ops.core import invariance
from lora_ops.integrations.vllm.layers.candidate import Unsupported, class_name, require_fast_fp8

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


class Layout(NamedTuple):
    """A reload may replace a base layer's tensors, so each call looks them up."""

    is_transposed: bool
    scale_name: str
    quantizes_x: bool  # vLLM's quantiser gives x in a form that our GEMMs read too

    def weight_and_scale(self, base: Any) -> tuple[Tensor, Tensor]:
        return base.weight.t() if self.is_transposed else base.weight, getattr(base, self.scale_name)

    def quantized(self, base: Any, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """x's codes and scales. Traced outside our op, this can be fused into the kernel that makes x."""
        if not self.quantizes_x:
            return None, None
        quantizer = _method_of(base).fp8_linear.quant_fp8
        given = getattr(base, "input_scale", None), getattr(base, "input_scale_ub", None)
        codes, scales = quantizer(x, *given)
        return codes, scales.reshape(1) if quantizer.static else scales


def _method_of(base: Any) -> Any:
    return (
        base.scheme if class_name(base.quant_method) == "CompressedTensorsLinearMethod" else base.quant_method
    )


def layout_of(base: Any) -> Layout:
    method = _method_of(base)
    if class_name(method) not in _FP8_METHODS:
        raise Unsupported(f"quantised by {class_name(method)}")
    kernel = method.fp8_linear
    if class_name(kernel) not in _FP8_KERNELS + _FP8_BLOCK_KERNELS:
        raise Unsupported(f"FP8 in the layout of {class_name(kernel)}")
    require_fast_fp8(base.weight.device)
    # The other kernels pad x or its scales. For batch invariance, x must round as it does in training.
    quantizes_x = (
        class_name(kernel).startswith("Cutlass")
        and kernel.input_quant_key() is not None
        and not invariance.is_on
    )
    if class_name(kernel) in _FP8_KERNELS:
        return Layout(True, "weight_scale", quantizes_x)
    if (block := tuple(kernel.weight_group_shape)) != (SCALE_BLOCK, SCALE_BLOCK):
        raise Unsupported(f"FP8 in blocks of {block}")
    has_inverse_name = getattr(base, "weight_scale_inv", None) is not None
    return Layout(False, "weight_scale_inv" if has_inverse_name else "weight_scale", quantizes_x)


def base_output(base: Any, x: Tensor, bias: Tensor | None, quantized: tuple[Tensor, Tensor] | None) -> Tensor:
    """By vLLM's own GEMM."""
    if quantized is None:
        return base.quant_method.apply(base, x, bias)
    kernel = _method_of(base).fp8_linear
    return kernel.apply_weights(
        base, QuantizedActivation(*quantized, x.dtype, x.shape, kernel.input_quant_key()), bias
    )
