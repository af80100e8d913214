"""Reads a 4-bit weight inside a kernel, a step of 128 inputs at a time. formats/_four_bit.py has the layout.

A step's words unpack into four quarters of 32 inputs each. On NVIDIA's GPUs that is done two values to a
register, by the format's PTX. Others choose each value from the format's table.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import is_hip

from fake_impls import weights
from lora_ops import formats
from lora_ops.core.weights import WHOLE, Weight
from lora_ops.formats._four_bit import lookup_ptx
from lora_ops.formats.fp8 import decode as decode_e4m3
from lora_ops.kernels.bundles import constant

STEP, QUARTER = tl.constexpr(weights.STEP), tl.constexpr(weights.STEP_WORDS)
_WHOLE = tl.constexpr(WHOLE)


class Packed(NamedTuple):
    """A 4-bit weight, and how to unpack it."""

    words: Any
    scales: Any
    word_strides: tl.constexpr  # by expert, step, output and word
    scale_strides: tl.constexpr  # by expert, word and output
    out_features: tl.constexpr
    group_size: tl.constexpr  # WHOLE if it is all of K
    scale_dtype: tl.constexpr  # PyTorch's name for it
    scale_bits: tl.constexpr
    zeros_start: tl.constexpr  # the first word of zero points, or 0 if all are `default_zero`
    default_zero: tl.constexpr
    values: tl.constexpr  # of the 16 codes
    ptx: tl.constexpr  # see `packed_of`
    offset: tl.constexpr  # of its results
    lower_ptx: tl.constexpr


def packed_of(weight: Weight, dtype: torch.dtype) -> Packed:
    """Bundles a weight whose codes' values are wanted in `dtype`.

    For float32, `ptx` gives a value's upper 16 bits. `lower_ptx` gives the rest, unless those are all zero.
    """
    packing = weight.packing
    weight_format = formats.four_bit(packing.format)
    unpacker = weight_format.unpacker(torch.bfloat16 if dtype == torch.float32 else dtype)
    ptx, offset, lower_ptx = unpacker.ptx, unpacker.offset, ""
    halves = torch.tensor(weight_format.values, dtype=torch.float32, device="cpu").view(torch.int16)
    if dtype == torch.float32 and halves[0::2].any():
        ptx, offset, lower_ptx = lookup_ptx(halves[1::2].tolist()), 0.0, lookup_ptx(halves[0::2].tolist())
    constants = (
        (0, *weight.codes.stride())[-4:], (0, *weight.scale.stride())[-3:], weight.shape[-2],
        WHOLE if packing.group_size == packing.in_features else packing.group_size,
        packing.scale_dtype_name, 8 * packing.scale_dtype.itemsize, packing.scale_words * packing.has_zeros,
        weight_format.default_zero or 0, weight_format.values, ptx, offset, lower_ptx,
    )  # fmt: skip
    return Packed(weight.codes, weight.scale, *map(constant, constants))


@triton.jit
def open_outputs(packed: Packed, expert: tl.tensor, column: tl.tensor) -> tl.tuple:
    """Points to the first step's words, [outputs, 32], and to the first word of scales, [outputs].

    An output past the last reads the last, so that no load needs a mask.
    """
    expert, column = tl.cast(expert, tl.int64), tl.minimum(column, packed.out_features - 1)
    places = (
        column[:, None] * packed.word_strides[2] + tl.arange(0, QUARTER)[None, :] * packed.word_strides[3]
    )
    return (
        packed.words + expert * packed.word_strides[0] + places,
        packed.scales + expert * packed.scale_strides[0] + column * packed.scale_strides[2],
    )


@triton.jit
def load_words(packed: Packed, outputs: tl.tuple, step: tl.tensor) -> tl.tensor:
    return tl.load(outputs[0] + tl.cast(step, tl.int64) * packed.word_strides[1])


@triton.jit
def _load_fields(
    packed: Packed, outputs: tl.tuple, step: tl.tensor, START: tl.constexpr, BITS: tl.constexpr
) -> tl.tuple:
    """Loads a field for each group of a step, [outputs], into the low bits. Other fields may lie above it."""
    GROUPS: tl.constexpr = (STEP + packed.group_size - 1) // packed.group_size
    PER_WORD: tl.constexpr = 32 // BITS
    first = tl.cast(0 if packed.group_size == _WHOLE else step * GROUPS, tl.uint32)
    fields: tl.tuple = ()
    for i in tl.static_range((GROUPS + PER_WORD - 1) // PER_WORD):
        place = (first // PER_WORD).to(tl.int32) + (START + i)
        word = tl.load(outputs[1] + place * packed.scale_strides[1]).to(tl.uint32, bitcast=True)
        if GROUPS < PER_WORD:
            word = word >> first % PER_WORD * BITS
        for j in tl.static_range(GROUPS if GROUPS < PER_WORD else PER_WORD):
            fields += (word >> BITS * j,)
    return fields


@triton.jit
def _scale_from(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == "float32":
        return bits.to(tl.float32, bitcast=True)
    elif DTYPE == "bfloat16":
        return (bits << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float16":
        return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "float8_e5m2":
        return (bits << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "float8_e4m3fn":
        return decode_e4m3(bits.to(tl.uint8))
    else:
        # E8M0 has no zero and no infinity: those exponents are 2 ** -127 and NaN.
        exponent = (bits & 0xFF) << 23
        is_extreme = (bits + 1) & 0xFE == 0
        return tl.where(is_extreme, exponent | 0x400000, exponent).to(tl.float32, bitcast=True)


@triton.jit
def load_scales(packed: Packed, outputs: tl.tuple, step: tl.tensor) -> tl.tuple:
    """Loads the float32 scale of each group of a step, [outputs, 1]."""
    fields = _load_fields(packed, outputs, step, 0, packed.scale_bits)
    scales: tl.tuple = ()
    for group in tl.static_range(len(fields)):
        scales += (_scale_from(fields[group], packed.scale_dtype)[:, None],)
    return scales


@triton.jit
def _load_addends(packed: Packed, outputs: tl.tuple, step: tl.tensor, OFFSET: tl.constexpr) -> tl.tuple:
    """Returns, for each group of a step, the float32 that takes away its zero point and `OFFSET`."""
    if packed.zeros_start == 0:
        return (tl.full((1, 1), -(OFFSET + packed.default_zero), tl.float32),)
    else:
        fields = _load_fields(packed, outputs, step, packed.zeros_start, 4)
        addends: tl.tuple = ()
        for group in tl.static_range(len(fields)):
            # These bits are 2 ** 23 plus the zero point, which saves a slow conversion.
            shifted = (fields[group] & 15 | 0x4B000000).to(tl.float32, bitcast=True)
            addends += (-shifted[:, None] + (2.0**23 - OFFSET),)
        return addends


@triton.jit
def _of_quarter(groups: tl.tuple, INDEX: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Picks what applies to a quarter's inputs from a tensor for each group of the step."""
    if len(groups) == 8:
        is_first = tl.arange(0, QUARTER)[None, :] < QUARTER // 2
        return tl.where(is_first, groups[2 * INDEX].to(DTYPE), groups[2 * INDEX + 1].to(DTYPE))
    else:
        return groups[INDEX * len(groups) // 4].to(DTYPE)


@triton.jit
def _run(words: tl.tensor, PTX: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    return tl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,r", [words], (DTYPE, DTYPE, DTYPE, DTYPE), True, 2)


@triton.jit
def _chosen(codes: tl.tensor, packed: Packed, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Chooses among `COUNT` of the format's values by the codes' low bits."""
    if COUNT == 1:
        return tl.full(codes.shape, packed.values[FIRST], tl.float32)
    else:
        HALF: tl.constexpr = COUNT // 2
        upper, lower = _chosen(codes, packed, FIRST + HALF, HALF), _chosen(codes, packed, FIRST, HALF)
        return tl.where(codes & HALF != 0, upper, lower)


@triton.jit
def exact_quarters(packed: Packed, outputs: tl.tuple, step: tl.tensor) -> tl.tuple:
    """Computes a step's four quarters, [outputs, 32], in float32. `packed` is bundled for that dtype."""
    words, scales = load_words(packed, outputs, step), load_scales(packed, outputs, step)
    addends = _load_addends(packed, outputs, step, 0.0 if is_hip() else packed.offset)
    if not is_hip():
        upper = _run(words, packed.ptx, tl.uint16)
        if packed.lower_ptx != "":
            lower = _run(words, packed.lower_ptx, tl.uint16)
    quarters: tl.tuple = ()
    for i in tl.static_range(4):
        if is_hip():
            values = _chosen(words >> 4 * i, packed, 0, 16)
        else:
            bits = upper[i].to(tl.uint32) << 16
            if packed.lower_ptx != "":
                bits |= lower[i].to(tl.uint32)
            values = bits.to(tl.float32, bitcast=True)
        if packed.offset + packed.default_zero != 0:
            values += _of_quarter(addends, i, tl.float32)
        quarters += (values * _of_quarter(scales, i, tl.float32),)
    return quarters
