"""E4M3 codes, with one float32 scale for the whole matrix or one for each output."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.core.target import Target
from lora_ops.core.weights import WHOLE, Format, Weight
from lora_ops.formats._language import jit, tl

# Rows that PyTorch widens to float32 at a time.
_ROWS_AT_ONCE = 1024


@jit
def decode(codes: "tl.tensor") -> "tl.tensor":  # quoted, since Triton may be missing
    """Widens E4M3 bytes by way of float16's bits, since some GPUs have no such type."""
    bits = codes.to(tl.uint16)
    values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return tl.where(bits & 0x7F == 0x7F, float("nan"), values)


class Fp8(Format):
    name = "fp8"
    scale_block = (1, WHOLE)
    decode = decode
    mma_dtype = torch.float8_e4m3fn

    def quantizes_x(self, itemsize: int, target: Target) -> bool:
        return itemsize == 2 and target.has_fp8_mma

    def pack(self, values: Tensor) -> Weight:
        rows, columns = map(min, self.scale_block, values.shape[-2:])
        sizes = F.pad(values.abs(), (0, -values.shape[-1] % columns, 0, -values.shape[-2] % rows))
        peaks = sizes.unflatten(-1, (-1, columns)).amax(-1).unflatten(-2, (-1, rows)).amax(-2)
        scale = peaks.float().clamp(min=torch.finfo(torch.float32).tiny) / torch.finfo(self.mma_dtype).max
        codes = torch.empty_like(values, dtype=self.mma_dtype)
        for part, scales in self._bands(scale, values.shape):
            codes[..., part, :] = values[..., part, :] / scales
        return Weight(self, codes, scale)

    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        values = weight.codes.new_empty(weight.shape, dtype=dtype)
        for part, scales in self._bands(weight.scale, weight.shape):
            values[..., part, :] = weight.codes[..., part, :].float().mul_(scales)
        return values

    def _bands(self, scale: Tensor, shape: torch.Size) -> Iterator[tuple[slice, Tensor]]:
        """Yields a few rows at a time, as a slice, with scales that broadcast to those rows."""
        (rows, columns), (block_rows, block_columns) = shape[-2:], self.scale_block
        for start in range(0, rows, _ROWS_AT_ONCE):
            stop, scales = min(start + _ROWS_AT_ONCE, rows), scale
            if scale.shape[-2] > 1:
                scales = scale.index_select(-2, torch.arange(start, stop, device=scale.device) // block_rows)
            if scale.shape[-1] > 1:
                scales = scales.repeat_interleave(block_columns, -1)[..., :columns]
            yield slice(start, stop), scales


FORMAT = Fp8()
