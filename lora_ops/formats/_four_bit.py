"""What the 4-bit formats share: the packed layout, and a lookup of their 16 values in registers.

K is padded to whole steps of 128 inputs. The words are int16 [K / 128, N, 32], and word c of a step holds the
inputs c, c + 32, c + 64 and c + 96, from its low bits up. Two neighbouring words then unpack into pairs of
neighbouring inputs, as an MMA holds its left operand, so no value has to move between threads.

The scales are int32 [words, N]. An output has a record for each step: its groups' scales in their own dtype,
then their zero points in four bits each, padded to whole words. Triton loads nothing narrower ahead of its
use, and it sends the weight through shared memory if a field's place in its word depends on the step.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls.weights import STEP, STEP_WORDS, Packing
from lora_ops.core.arithmetic import cdiv
from lora_ops.core.weights import Format, Weight

# Values that PyTorch works on at a time, which bounds its scratch.
_BAND_ELEMENTS = 1 << 22


@dataclasses.dataclass(frozen=True)
class Unpacker:
    """PTX that turns two words, in $4, into four pairs of 16-bit floats, in $0 to $3, low bits first."""

    ptx: str
    offset: float = 0.0  # by so much each result exceeds its code's value
    exponent: int = 0  # or it is that value over this power of two


class FourBit(Format):
    """A weight is `scale * (values[code] - zero)`. A format gives its name and its values."""

    values: tuple[float, ...]
    # The zero point where none is given. Without one, the format takes no zero points.
    default_zero: int | None = None
    # What its checkpoints most often have, and so what the tuner and the benchmark use.
    usual_group_size = 64
    usual_scale_dtype = torch.float32

    @property
    def is_quantized(self) -> bool:
        return True

    @property
    def is_packed(self) -> bool:
        return True

    def unpacker(self, dtype: torch.dtype) -> Unpacker:
        """Returns the fastest way to the values in a 16-bit dtype. A lookup serves any format."""
        return Unpacker(
            lookup_ptx(torch.tensor(self.values, dtype=dtype, device="cpu").view(torch.int16).tolist())
        )

    def pack(self, values: Tensor) -> Weight:
        in_features, scale_dtype = values.shape[-1], self.usual_scale_dtype
        group_size = in_features if in_features % self.usual_group_size else self.usual_group_size
        levels, order = (torch.tensor(self.values, device=values.device) - (self.default_zero or 0)).sort()
        codes = torch.empty_like(values, dtype=torch.uint8)
        scales = values.new_empty((*values.shape[:-1], in_features // group_size), dtype=scale_dtype)
        for band in _bands(values.shape, values.device):
            groups = values[band].float().unflatten(-1, (-1, group_size))
            scales[band] = (groups.abs().amax(-1) / levels[-1]).clamp(min=1e-30)
            nearest = torch.bucketize(
                groups / scales[band].float()[..., None], (levels[1:] + levels[:-1]) / 2
            )
            codes[band] = order[nearest].flatten(-2)
        return self.packed(codes, scales, None)

    def packed(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Weight:
        """Lays out the checked arguments of `pack_weight`."""
        *experts, out_features, in_features = codes.shape
        group_size = in_features // scales.shape[-1]
        packing = Packing(self.name, in_features, group_size, scales.dtype, zeros is not None)
        words = codes.new_empty((*experts, packing.steps, out_features, STEP_WORDS), dtype=torch.int16)
        for band in _bands(codes.shape, codes.device):
            nibbles = _padded(codes[band], packing.steps * STEP).unflatten(-1, (-1, 2, 2, STEP_WORDS))
            pairs = (nibbles[..., 0, :] | nibbles[..., 1, :] << 4).mT
            words.transpose(-3, -2)[band] = _viewed(pairs, torch.int16)[..., 0]
        fields = [_by_record(_bytes_of(scales), packing, scales.itemsize)]
        if zeros is not None:
            zeros = _padded(_by_record(zeros, packing), 2 * cdiv(packing.record_groups, 2))
            fields.append(zeros[..., 0::2] | zeros[..., 1::2] << 4)
        records = _padded(torch.cat(fields, -1), 4 * packing.record_words)
        scale_words = _viewed(records, torch.int32).flatten(-2).mT
        return Weight(self, words, scale_words.clone(memory_format=torch.contiguous_format), packing)

    def unpacked(self, weight: Weight) -> tuple[Tensor, Tensor, Tensor | None]:
        """Undoes `packed`, bit for bit."""
        codes = weight.codes.new_empty(weight.shape, dtype=torch.uint8)
        for band in _bands(weight.shape, codes.device):
            codes[band] = _codes_of(weight, band)
        return codes, *_scales_of(weight, (...,))

    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        result = weight.codes.new_empty(weight.shape, dtype=dtype)
        # Filling takes no copy from the host, which a CUDA graph could not capture.
        table = result.new_empty(16, dtype=torch.promote_types(dtype, torch.float32))
        for code, value in enumerate(self.values):
            table[code].fill_(value)
        for band in _bands(weight.shape, result.device):
            codes, (scales, zeros) = _codes_of(weight, band), _scales_of(weight, band)
            groups = table.index_select(0, codes.flatten().int()).view(
                *scales.shape, weight.packing.group_size
            )
            if self.default_zero is not None:
                groups -= self.default_zero if zeros is None else zeros[..., None]
            result[band] = groups.mul_(scales.to(table.dtype)[..., None]).flatten(-2)
        return result


def _bands(shape: Sequence[int], device: torch.device) -> Iterator[tuple[slice, ...]]:
    """Yields indices that cover a weight, a few rows or a few whole experts at a time."""
    if device.type == "meta":
        return
    rows = max(1, _BAND_ELEMENTS // shape[-1])
    counts = (max(1, rows // max(1, shape[-2])), rows)[3 - len(shape) :]
    yield from itertools.product(
        *(
            [slice(start, start + count) for start in range(0, size, count)]
            for size, count in zip(shape[:-1], counts, strict=True)
        )
    )


def _padded(tensor: Tensor, width: int) -> Tensor:
    return F.pad(tensor, (0, width - tensor.shape[-1]))


def _by_record(field: Tensor, packing: Packing, itemsize: int = 1) -> Tensor:
    """Splits the bytes of each output's groups into [records, bytes]."""
    size = packing.record_groups * itemsize
    return _padded(field, packing.records * size).unflatten(-1, (packing.records, size))


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Reads a copy as another dtype. `contiguous` would keep a stray stride at a size of 1."""
    return tensor.clone(memory_format=torch.contiguous_format).view(dtype)


def _bytes_of(tensor: Tensor) -> Tensor:
    return _viewed(tensor, torch.uint8)


def _codes_of(weight: Weight, band: tuple[slice, ...]) -> Tensor:
    pairs = _bytes_of(weight.codes.transpose(-3, -2)[band]).unflatten(-1, (STEP_WORDS, 2)).mT
    return torch.stack([pairs & 15, pairs >> 4], -2).flatten(-4)[..., : weight.shape[-1]]


def _scales_of(weight: Weight, band: tuple[object, ...]) -> tuple[Tensor, Tensor | None]:
    packing = weight.packing
    records = _bytes_of(weight.scale.mT[band]).unflatten(-1, (packing.records, 4 * packing.record_words))
    groups, size = (
        packing.in_features // packing.group_size,
        packing.record_groups * packing.scale_dtype.itemsize,
    )
    scales = _viewed(
        records[..., :size].flatten(-2)[..., : groups * packing.scale_dtype.itemsize], packing.scale_dtype
    )
    if not packing.has_zeros:
        return scales, None
    zeros = torch.stack([records[..., size:] & 15, records[..., size:] >> 4], -1).flatten(-2)
    return scales, zeros[..., : packing.record_groups].flatten(-2)[..., :groups].contiguous()


def lookup_ptx(table: Sequence[int]) -> str:
    """Writes an `Unpacker`'s PTX for any 16 patterns of 16 bits.

    `prmt` picks four bytes out of eight. So four codes' low three bits pick from each half of the table,
    their top bits pick between the halves, and all that is done once for the low bytes and once for the high
    ones.
    """

    def four_bytes(first: int, shift: int) -> str:
        return hex(sum((entry >> shift & 0xFF) << 8 * i for i, entry in enumerate(table[first : first + 4])))

    lines = [
        ".reg .b32 codes, index, half, first, second, low, high",
        "prmt.b32 codes, $4, 0, 0x3120",
        "and.b32 index, codes, 0x77777777",
        "shr.b32 half, codes, 1",
        "lop3.b32 half, half, 0x44444444, 0x32103210, 0xea",
    ]
    for output in (0, 2):
        if output:
            lines += ["shr.b32 index, index, 16", "shr.b32 half, half, 16"]
        for result, shift in (("low", 0), ("high", 8)):
            lines += [
                f"prmt.b32 first, {four_bytes(0, shift)}, {four_bytes(4, shift)}, index",
                f"prmt.b32 second, {four_bytes(8, shift)}, {four_bytes(12, shift)}, index",
                f"prmt.b32 {result}, first, second, half",
            ]
        lines += [f"prmt.b32 ${output}, low, high, 0x6240", f"prmt.b32 ${output + 1}, low, high, 0x7351"]
    return block_of(lines)


def block_of(lines: Sequence[str]) -> str:
    """Joins lines of PTX into a block with registers of its own."""
    return "{ " + " ".join(f"{line};" for line in lines) + " }"
