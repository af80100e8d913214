"""Reads a 4-bit weight inside a kernel, a step of 128 inputs at a time. formats/_four_bit.py has the layout.

A step's words unpack into four quarters of 32 inputs each. On NVIDIA's GPUs that is done two values to a
register, by the format's PTX. Others choose each value from the format's table.

The functions that make no tensor of their own serve Gluon too.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import is_hip

from fake_impls import weights
from lora_ops import formats
from lora_ops.core.weights import Weight
from lora_ops.formats._four_bit import Unpacker, lookup_ptx
from lora_ops.formats.fp8 import decode as decode_e4m3
from lora_ops.kernels.bundles import constant

STEP, QUARTER = tl.constexpr(weights.STEP), tl.constexpr(weights.STEP_WORDS)


class Packed(NamedTuple):
    """A 4-bit weight, and how to unpack it."""

    words: Any
    scales: Any
    word_strides: tl.constexpr  # by expert, step, output and word
    scale_strides: tl.constexpr  # by expert, word and output
    out_features: tl.constexpr
    groups: tl.constexpr  # in a step
    record_words: tl.constexpr
    has_one_record: tl.constexpr  # for all steps
    scale_dtype: tl.constexpr  # PyTorch's name for it
    scale_bits: tl.constexpr
    has_zeros: tl.constexpr  # or else all are `default_zero`
    default_zero: tl.constexpr
    table: tl.constexpr  # the values of the 16 codes
    ptx: tl.constexpr  # see `packed_of`
    offset: tl.constexpr  # of its results
    lower_ptx: tl.constexpr
    factor: tl.constexpr  # by so much the scale is multiplied, and then the sums again: see `finished`


def packed_of(weight: Weight, dtype: torch.dtype) -> Packed:
    """Bundles a weight whose codes' values are wanted in `dtype`.

    For float32, `ptx` gives a value's upper 16 bits. `lower_ptx` gives the rest, unless those are all zero.
    """
    packing = weight.packing
    weight_format = formats.four_bit(packing.format)
    unpacker = weight_format.unpacker(torch.bfloat16 if dtype == torch.float32 else dtype)
    lower_ptx = ""
    halves = torch.tensor(weight_format.values, dtype=torch.float32, device="cpu").view(torch.int16)
    if dtype == torch.float32 and (halves[0::2].any() or unpacker.exponent):
        unpacker = Unpacker(lookup_ptx(halves[1::2].tolist()))
        lower_ptx = lookup_ptx(halves[0::2].tolist()) if halves[0::2].any() else ""
    constants = (
        (0, *weight.codes.stride())[-4:], (0, *weight.scale.stride())[-3:], weight.shape[-2],
        packing.record_groups, packing.record_words, packing.records == 1,
        packing.scale_dtype_name, 8 * packing.scale_dtype.itemsize, packing.has_zeros,
        weight_format.default_zero or 0, weight_format.values, unpacker.ptx, unpacker.offset, lower_ptx,
        2.0 ** (unpacker.exponent / 2),
    )  # fmt: skip
    return Packed(weight.codes, weight.scale, *map(constant, constants))


@triton.jit
def open_scales(packed: Packed, expert: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Points to these outputs' first word of scales. One past the last reads the last, and needs no mask."""
    first = packed.scales + tl.cast(expert, tl.int64) * packed.scale_strides[0]
    return first + tl.minimum(column, packed.out_features - 1) * packed.scale_strides[2]


@triton.jit
def open_words(packed: Packed, expert: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Points to these outputs' words in the first step, [outputs, 32], in the same way."""
    first = packed.words + tl.cast(expert, tl.int64) * packed.word_strides[0]
    rows = tl.minimum(column, packed.out_features - 1)[:, None] * packed.word_strides[2]
    return first + (rows + tl.arange(0, QUARTER)[None, :] * packed.word_strides[3])


@triton.jit
def load_words(packed: Packed, pointers: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.load(pointers + tl.cast(step, tl.int64) * packed.word_strides[1])


@triton.jit
def load_record(packed: Packed, pointers: tl.tensor, step: tl.tensor) -> tl.tuple:
    """Loads the words, each [outputs], that hold a step's scales and zero points."""
    first = 0 if packed.has_one_record else step * packed.record_words
    record: tl.tuple = ()
    for i in tl.static_range(packed.record_words):
        record += (tl.load(pointers + (first + i) * packed.scale_strides[1]),)
    return record


@triton.jit
def _field(record: tl.tuple, BIT: tl.constexpr) -> tl.tensor:
    """Shifts the field at that bit of a record into the low bits, as [outputs, 1]. Others may lie above."""
    return record[BIT // 32].to(tl.uint32, bitcast=True)[:, None] >> BIT % 32


@triton.jit
def _scale_from(bits: tl.tensor, DTYPE: tl.constexpr, IS_EXACT: tl.constexpr) -> tl.tensor:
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
    elif not IS_EXACT:
        return ((bits & 0xFF) << 23).to(tl.float32, bitcast=True)
    else:
        # E8M0 has no zero and no infinity: those exponents are 2 ** -127 and NaN.
        scale = tl.maximum((bits & 0xFF) << 23, 0x400000).to(tl.float32, bitcast=True)
        return tl.fma(scale, 0.0, scale)


@triton.jit
def _scales(packed: Packed, record: tl.tuple, IS_EXACT: tl.constexpr) -> tl.tuple:
    """Computes the float32 scale of each group of a step, [outputs, 1], times `packed.factor`.

    Unless it is exact, E8M0's least scale counts as zero, and its NaN as infinity.
    """
    scales: tl.tuple = ()
    for group in tl.static_range(packed.groups):
        scales += (
            _scale_from(_field(record, packed.scale_bits * group), packed.scale_dtype, IS_EXACT)
            * packed.factor,
        )
    return scales


@triton.jit
def _addends(packed: Packed, record: tl.tuple, OFFSET: tl.constexpr) -> tl.tuple:
    """Computes, for each group of a step, the float32 that takes away its zero point and `OFFSET`."""
    if not packed.has_zeros:
        return (tl.cast(-(OFFSET + packed.default_zero), tl.float32),)
    else:
        addends: tl.tuple = ()
        for group in tl.static_range(packed.groups):
            field = _field(record, packed.scale_bits * packed.groups + 4 * group)
            # These bits are 2 ** 23 plus the zero point, which saves a slow conversion.
            shifted = (field & 15 | 0x4B000000).to(tl.float32, bitcast=True)
            addends += (-shifted + (2.0**23 - OFFSET),)
        return addends


@triton.jit
def _of_quarter(groups: tl.tuple, INDEX: tl.constexpr, inputs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Picks what applies to a quarter, from a tensor for each group of the step.

    `inputs` counts to 32. It is None for an operand of Triton's MMA, which any use of it would take out of
    registers.
    """
    if len(groups) == 8:
        left, right = groups[2 * INDEX].to(DTYPE), groups[2 * INDEX + 1].to(DTYPE)
        if inputs is None:
            HALF: tl.constexpr = QUARTER // 2
            return side_by_side(
                left.broadcast_to(left.shape[0], HALF), right.broadcast_to(left.shape[0], HALF)
            )
        else:
            return tl.where(inputs[None, :] < QUARTER // 2, left, right)
    else:
        return groups[INDEX * len(groups) // 4].to(DTYPE)


@triton.jit
def _run(words: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return tl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,r", [words], (tl.uint16,) * 4, True, 2)


@triton.jit
def _chosen(codes: tl.tensor, packed: Packed) -> tl.tensor:
    """Chooses from the format's values by the codes' low four bits, with no PTX."""
    values = tl.zeros(codes.shape, tl.float32)
    for code in tl.static_range(16):
        values = tl.where(codes & 15 == code, packed.table[code], values)
    return values


@triton.jit
def exact_quarters(packed: Packed, words: tl.tensor, record: tl.tuple) -> tl.tuple:
    """Computes the values of a step's four quarters, each [outputs, 32], in float32.

    `packed` is bundled for that dtype, and `record` is from `load_record`.
    """
    scales, inputs = _scales(packed, record, True), tl.arange(0, QUARTER)
    addends = _addends(packed, record, 0.0 if is_hip() else packed.offset)
    if not is_hip():
        upper = _run(words, packed.ptx)
        if packed.lower_ptx != "":
            lower = _run(words, packed.lower_ptx)
    quarters: tl.tuple = ()
    for i in tl.static_range(4):
        if is_hip():
            values = _chosen(words >> 4 * i, packed)
        else:
            bits = upper[i].to(tl.uint32) << 16
            if packed.lower_ptx != "":
                bits |= lower[i].to(tl.uint32)
            values = bits.to(tl.float32, bitcast=True)
        if packed.offset + packed.default_zero != 0:
            values += _of_quarter(addends, i, inputs, tl.float32)
        quarters += (values * _of_quarter(scales, i, inputs, tl.float32),)
    return quarters


@triton.constexpr_function
def _pair_ptx(is_product: bool, dtype: tl.dtype) -> str:
    """Writes the product or the sum of two pairs as an `fma`, the only one that Ampere has in bfloat16."""
    kind, one = ("bf16x2", "0x3f803f80") if dtype.is_bf16() else ("f16x2", "0x3c003c00")
    neutral, operands = ("0x80008000", "$2, neutral") if is_product else (one, "neutral, $2")
    return f"{{ .reg .b32 neutral; mov.b32 neutral, {neutral}; fma.rn.{kind} $0, $1, {operands}; }}"


@triton.jit
def _in_pairs(values: tl.tensor, other: tl.tensor, IS_PRODUCT: tl.constexpr) -> tl.tensor:
    PTX: tl.constexpr = _pair_ptx(IS_PRODUCT, values.dtype)
    return tl.inline_asm_elementwise(PTX, "=r,r,r", [values, other], values.dtype, True, 2)


@triton.jit
def fast_quarters(
    packed: Packed,
    words: tl.tensor,
    record: tl.tuple,
    inputs: tl.tensor,
    DTYPE: tl.constexpr,
    IS_SCALED: tl.constexpr,
) -> tl.tuple:
    """Computes a step's quarters in the 16-bit dtype that `packed` is bundled for.

    A scale is rounded to that dtype before it multiplies. `inputs` is as in `_of_quarter`.
    """
    unpacked, addends = _run(words, packed.ptx), _addends(packed, record, packed.offset)
    scales = _scales(packed, record, False)
    quarters: tl.tuple = ()
    for i in tl.static_range(4):
        values = unpacked[i].to(DTYPE, bitcast=True)
        if packed.offset + packed.default_zero != 0:
            values = _in_pairs(values, _of_quarter(addends, i, inputs, DTYPE), False)
        if IS_SCALED:
            values = _in_pairs(values, _of_quarter(scales, i, inputs, DTYPE), True)
        quarters += (values,)
    return quarters


@triton.jit
def side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Joins two tiles along their inputs, which moves no value between threads."""
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def whole_step(quarters: tl.tuple) -> tl.tensor:
    return side_by_side(side_by_side(quarters[0], quarters[1]), side_by_side(quarters[2], quarters[3]))


@triton.jit
def add_packed_step(
    total: tl.tensor,
    packed: Packed,
    words: tl.tensor,
    record: tl.tuple,
    x_tile: tl.tensor,
    IN_PLACE: tl.constexpr,
) -> tl.tensor:
    """Adds a step's products to `total`, [outputs, rows]. x_tile is [rows, 128].

    A step has sums of its own, so a scale for all of it costs nothing. `IN_PLACE` saves their registers
    instead. No MMA stays in flight past its step: ptxas 12.8 would either run them one by one, or unpack the
    next step into registers that they still read.
    """
    SCALES_SUMS: tl.constexpr = packed.groups == 1 and packed.factor == 1 and not IN_PLACE
    quarters = fast_quarters(packed, words, record, None, x_tile.dtype, not SCALES_SUMS)
    scale = _scales(packed, record, False)[0] if SCALES_SUMS else 1.0
    if IN_PLACE:
        total = tl.dot(whole_step(quarters), x_tile.T, total)
        # This copy, which ptxas drops, makes Triton wait for the MMAs.
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    else:
        return tl.fma(tl.dot(whole_step(quarters), x_tile.T), scale, total)


@triton.jit
def finished(total: tl.tensor, packed: Packed) -> tl.tensor:
    """Completes sums of the products of `fast_quarters`.

    A format may leave a power of two out of its values. No scale could take all of it without overflowing, so
    the scales take half and the sums the rest, which costs nothing in the loop.
    """
    return total * packed.factor
