"""vLLM's FP8 linear layers: how they quantise x, and how they run with no adapter."""

from typing import Any

from torch import Tensor

from lora_ops.core import invariance
from lora_ops.integrations.vllm.interface import class_name


def method_of(base: Any) -> Any:
    """Returns what quantises a layer. compressed-tensors leaves that to a scheme."""
    return getattr(base, "scheme", None) or base.quant_method


def kernel_of(base: Any) -> Any:
    """Returns the kernel of a layer whose weight and x are both in FP8, and otherwise None."""
    return getattr(method_of(base), "fp8_linear", None)


def may_share_quantizer(base: Any) -> bool:
    """Whether vLLM's quantiser should give x in a form that our GEMMs read too.

    Its other kernels pad x or its scales. For batch invariance, x must round as it does in training.
    """
    kernel = kernel_of(base)
    quant_key = getattr(kernel, "input_quant_key", lambda: None)()
    return class_name(kernel).startswith("Cutlass") and quant_key is not None and not invariance.is_on


def quantized(base: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns x's codes and scales. Traced outside our op, it can be fused into the kernel that makes x."""
    quantizer = kernel_of(base).quant_fp8
    codes, scales = quantizer(x, getattr(base, "input_scale", None), getattr(base, "input_scale_ub", None))
    return codes, scales.reshape(1) if quantizer.static else scales


def base_output(base: Any, x: Tensor, bias: Tensor | None, quantized: tuple[Tensor, Tensor] | None) -> Tensor:
    """Runs vLLM's own GEMM, on x's codes and scales if there are any."""
    if quantized is None:
        return base.quant_method.apply(base, x, bias)
    # A release without it loses only the shared quantiser.
    from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation

    kernel = kernel_of(base)
    activation = QuantizedActivation(*quantized, x.dtype, x.shape, kernel.input_quant_key())
    return kernel.apply_weights(base, activation, bias)
