"""E4M3 codes, with one float32 scale for the whole matrix or one for each output."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.core.target import Target
from lora_ops.core.weights import WHOLE, Format, Weight
from lora_ops.formats._language import constexpr_function, jit, tl

# Rows that PyTorch widens to float32 at a time.
_ROWS_AT_ONCE = 1024


@jit
def decode(codes: "tl.tensor") -> "tl.tensor":  # quoted, since Triton may be missing
    """Widens E4M3 bytes by way of float16's bits, since some GPUs have no such type."""
    bits = codes.to(tl.uint16)
    values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return tl.where(bits & 0x7F == 0x7F, float("nan"), values)


@constexpr_function
def _widening_ptx(is_bfloat16: bool) -> str:
    """Writes PTX that moves four codes' bits to their places in 16-bit floats, and corrects the exponents."""
    kind, shift, factor = ("bf16x2", 4, "0x7b807b80") if is_bfloat16 else ("f16x2", 1, "0x5c005c00")
    ptx = (
        "{ .reg .b32 codes, nans, pair, bits, nan, factor, zero; mov.b32 codes, $2; "
        f"mov.b32 factor, {factor}; mov.b32 zero, 0x80008000; "
        # Only the NaN carries into its byte's top bit, which `prmt` then spreads over an exponent.
        "and.b32 nans, codes, 0x7f7f7f7f; add.u32 nans, nans, 0x01010101; "
    )
    for output, places in enumerate((0x1404, 0x3424)):
        ptx += (
            f"prmt.b32 pair, codes, 0, {places:#x}; prmt.b32 nan, nans, 0, {places | 0x8080:#x}; "
            f"shr.b32 bits, pair, {shift}; lop3.b32 bits, bits, {0x7F007F00 >> shift:#x}, nan, 0xea; "
            f"lop3.b32 bits, pair, 0x80008000, bits, 0xea; fma.rn.{kind} ${output}, bits, factor, zero; "
        )
    return ptx + "}"


@jit
def widen(codes: "tl.tensor", DTYPE: "tl.constexpr") -> "tl.tensor":
    """Gives what `decode` does in a 16-bit dtype, in a quarter of the instructions, on NVIDIA's GPUs."""
    PTX: tl.constexpr = _widening_ptx(tl.bfloat16 == DTYPE)
    return tl.inline_asm_elementwise(PTX, "=r,=r,r", [codes], tl.uint16, True, 4).to(DTYPE, bitcast=True)


class Fp8(Format):
    name = "fp8"
    scale_block = (1, WHOLE)
    decode = decode
    widen = widen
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
