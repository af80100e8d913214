"""Quantises x to FP8 by itself, for the base layers that other implementations build on."""

from typing import Any

from torch import Tensor

from lora_ops import formats
from lora_ops.ops import back_ends


def quantized(x: Tensor, has_blocks: bool) -> tuple[Tensor, Tensor]:
    """Returns x's codes, and their scales as [blocks of K, rows]. It needs a GPU, and a K that 16 divides."""
    return back_ends.run(_prepare, lambda *_: None, (x, "fp8_block" if has_blocks else "fp8"))


def _prepare(builder: Any, x: Tensor, format_name: str) -> tuple[Tensor, Tensor]:
    from lora_ops.kernels.gemm.quantize import prepare_quantize

    return prepare_quantize(builder, x, formats.named(format_name))
