"""A base weight, and what every format of one provides. The formats are in `lora_ops.formats`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora_ops.core.target import Target

# As a side of `Format.scale_block`: the whole dimension.
WHOLE = 1 << 30


class Format:
    """One way to store a base weight. Each format's file has a single instance, named `FORMAT`."""

    # In tuned tables, and in `Shape.quantization`.
    name: str
    # How many outputs, and how many inputs, share a scale.
    scale_block: tuple[int, int] = (WHOLE, WHOLE)
    # A Triton function from a tile of stored bytes to its unscaled float32 values.
    decode: Any = None
    # The same for the GEMM of a few rows: it also takes a 16-bit dtype for the values, and may use PTX.
    widen: Any = None
    # The dtype in which an MMA multiplies the stored codes as they are, with x quantised to it too.
    mma_dtype: torch.dtype | None = None

    @property
    def is_quantized(self) -> bool:
        return self.decode is not None

    @property
    def is_packed(self) -> bool:
        """Whether it has 4 bits, in the layout of `pack_weight`."""
        return False

    @property
    def scales_inputs(self) -> bool:
        """Whether the scale changes along K, so that a GEMM must apply it inside its loop."""
        return self.scale_block[1] != WHOLE

    def quantizes_x(self, itemsize: int, target: Target) -> bool:
        """Whether a GEMM on this GPU multiplies the stored codes by a quantised x, and decodes nothing."""
        return False

    def pack(self, values: Tensor) -> "Weight":
        """Quantises a matrix [N, K], or a stack of them, to this format."""
        raise NotImplementedError

    def dequantize(self, weight: "Weight", dtype: torch.dtype) -> Tensor:
        """Computes the values that a weight stands for, in PyTorch, on any device."""
        raise NotImplementedError


class Weight(NamedTuple):
    """A checked base weight of shape [N, K], or [E, N, K] for experts."""

    format: Format
    codes: Tensor
    scale: Any = None  # as many dimensions as the codes. One of size 1 is shared along that dimension
    packing: Any = None  # the `Packing` of a 4-bit weight, whose two tensors have shapes of their own

    @property
    def shape(self) -> torch.Size:
        if self.packing is None:
            return self.codes.shape
        *experts, _, out_features, _ = self.codes.shape
        return torch.Size((*experts, out_features, self.packing.in_features))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return self.format.dequantize(self, dtype)
