"""The base weights that the ops accept: the check of each format's shapes, and its name.

A weight crosses a schema as its codes, [N, K] or [E, N, K], and its scale. Only this file tells a format from
those tensors. Everything behind the ops is given the format. A 4-bit weight crosses as the two tensors of a
`PackedWeight`, with the text of its `Packing` for a format.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fake_impls import checks
from fake_impls.checks import SCALE_BLOCK

# A 4-bit weight is packed in steps of so many inputs, which take so many 16-bit words for each output.
STEP, STEP_WORDS = 128, 32
GROUP_SIZES = (16, 32, 64, 128)
SCALE_DTYPES = {
    name: getattr(torch, name)
    for name in ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
}


class Packing(NamedTuple):
    """What the tensors of a 4-bit weight do not show. Its text is as in "int4 4096 128 bfloat16 zeros"."""

    format: str
    in_features: int
    group_size: int
    scale_dtype: torch.dtype
    has_zeros: bool

    def __str__(self) -> str:
        zeros = " zeros" * self.has_zeros
        return f"{self.format} {self.in_features} {self.group_size} {self.scale_dtype_name}{zeros}"

    @staticmethod
    def parse(text: str) -> "Packing":
        fields = text.split(" ")
        if len(fields) >= 4 and fields[1].isdecimal() and fields[2].isdecimal() and fields[3] in SCALE_DTYPES:
            in_features, group_size = int(fields[1]), int(fields[2])
            is_group = in_features > 0 and group_size in (*GROUP_SIZES, in_features)
            if is_group and in_features % group_size == 0 and fields[4:] in ([], ["zeros"]):
                return Packing(fields[0], in_features, group_size, SCALE_DTYPES[fields[3]], len(fields) == 5)
        raise ValueError(f"a weight's format must be empty, or the `packing` of a PackedWeight, got {text!r}")

    @property
    def scale_dtype_name(self) -> str:
        return str(self.scale_dtype).removeprefix("torch.")

    @property
    def steps(self) -> int:
        return (self.in_features + STEP - 1) // STEP

    @property
    def records(self) -> int:
        """Each output has a record of scales and zero points for each step, or one if they cover all of K."""
        return 1 if self.group_size == self.in_features else self.steps

    @property
    def record_groups(self) -> int:
        return 1 if self.group_size == self.in_features else STEP // self.group_size

    @property
    def record_words(self) -> int:
        """A record's size in words of 32 bits."""
        return (self.record_groups * (8 * self.scale_dtype.itemsize + 4 * self.has_zeros) + 31) // 32


def shape_of(weight: Tensor, weight_format: str) -> torch.Size:
    """Returns [N, K] or [E, N, K] of a weight in any format."""
    if not weight_format:
        return weight.shape
    return torch.Size((*weight.shape[:-3], *weight.shape[-2:-1], Packing.parse(weight_format).in_features))


def _check_packed(
    name: str, words: Tensor, scales: Tensor | None, text: str, form: str, shape: tuple[int, ...], x: Tensor
) -> None:
    packing, found, (*experts, out_features, _) = Packing.parse(text), shape_of(words, text), shape
    if found != shape:
        expected, found_sizes = ([int(size) for size in sizes] for sizes in (shape, found))
        raise ValueError(f"{name} must be {form} = {expected}, got {found_sizes}")
    sizes = *experts, packing.steps, out_features, STEP_WORDS
    checks.shaped(name, words, "the words of a PackedWeight", sizes, torch.int16, x.device)
    if scales is None:
        raise TypeError(f"{name} is packed, so it needs the scales of its PackedWeight as {name}_scale")
    sizes = *experts, packing.records * packing.record_words, out_features
    checks.shaped(f"{name}_scale", scales, "the scales of a PackedWeight", sizes, torch.int32, x.device)


def check(
    name: str,
    weight: Tensor,
    scale: Tensor | None,
    weight_format: str,
    form: str,
    shape: tuple[int, ...],
    x: Tensor,
) -> None:
    """Checks a weight against `shape`, which a message calls `form`, and its scale against the weight."""
    if weight_format:
        return _check_packed(name, weight, scale, weight_format, form, shape, x)
    is_fp8 = weight.dtype == torch.float8_e4m3fn
    if is_fp8 and scale is None:
        raise TypeError(f"{name} is torch.float8_e4m3fn, so it needs a {name}_scale")
    if scale is not None and not is_fp8:
        raise TypeError(f"{name} must be torch.float8_e4m3fn to have a {name}_scale, got {weight.dtype}")
    checks.shaped(name, weight, form, shape, weight.dtype if is_fp8 else x.dtype, x.device)
    if scale is None:
        return
    checks.placed(f"{name}_scale", scale, torch.float32, x.device)
    *experts, out_features, _ = shape
    by_output, by_block = [*experts, out_features, 1], [*experts, *blocks_of(weight)]
    given = list(scale.shape)
    is_by_matrix = scale.numel() == math.prod(experts) and given[: len(experts)] == experts
    if not is_by_matrix and given not in (by_output, by_block):
        by_output, by_block = ([int(size) for size in sizes] for sizes in (by_output, by_block))
        coarser = (
            f"be [E] = [{int(experts[0])}], or [E, N, 1]" if experts else "have one element, or be [N, 1]"
        )
        raise ValueError(
            f"{name}_scale must {coarser} = {by_output}, or one for each {SCALE_BLOCK} x {SCALE_BLOCK} "
            f"block = {by_block}, got {checks.shape_of(scale)}"
        )


def blocks_of(weight: Tensor) -> tuple[int, ...]:
    """Counts the blocks of scales along N and along K."""
    return tuple((size + SCALE_BLOCK - 1) // SCALE_BLOCK for size in weight.shape[-2:])


def format_of(weight: Tensor, scale: Tensor | None) -> str:
    """Names the format of a checked weight that is not packed: "", "fp8" or "fp8_block"."""
    if scale is None:
        return ""
    is_by_matrix = scale.numel() == math.prod(weight.shape[:-2])
    return "fp8" if is_by_matrix or scale.shape[-2:] == (weight.shape[-2], 1) else "fp8_block"
