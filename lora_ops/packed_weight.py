"""4-bit base weights: `pack_weight`, and the `PackedWeight` that it makes."""

import dataclasses

import torch
from torch import Tensor

from fake_impls import checks, weights
from fake_impls.weights import GROUP_SIZES, SCALE_DTYPES, Packing
from lora_ops import _compat, formats
from lora_ops.core.arguments import require, require_optional, require_tensors


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A 4-bit weight in the layout that the kernels read, from `pack_weight`.

    The layout may change with any release, so store what `unpack` returns instead.

    Attributes:
        words: The packed codes, which are the raw ops' `weight`.
        scales: The packed scales and zero points, which are their `weight_scale`.
        packing: Says how to read both, and is their `weight_format`.
    """

    words: Tensor
    scales: Tensor
    packing: str

    @property
    def shape(self) -> torch.Size:
        """`[N, K]`, or `[E, N, K]`."""
        return weights.shape_of(self.words, self.packing)

    @property
    def format(self) -> str:
        """As given to `pack_weight`."""
        return Packing.parse(self.packing).format

    @property
    def group_size(self) -> int:
        """How many inputs share a scale."""
        return Packing.parse(self.packing).group_size

    @property
    def device(self) -> torch.device:
        """Where its tensors are."""
        return self.words.device

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self.words.nbytes + self.scales.nbytes

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        """Returns the weight on another device."""
        require("device", device, (torch.device, str, int), "a device, since a PackedWeight has no dtype")
        return PackedWeight(self.words.to(device), self.scales.to(device), self.packing)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Computes the values that the weight stands for, rounded once to `dtype`."""
        if dtype not in (*checks.FLOAT_DTYPES, torch.float64):
            raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype}")
        return formats.weight_of(self.words, self.scales, self.packing).dequantize(dtype)

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the `codes`, `scales` and `zeros` that were packed, bit for bit."""
        weight = formats.weight_of(self.words, self.scales, self.packing)
        return formats.four_bit(self.format).unpacked(weight)

    def __repr__(self) -> str:
        sizes = f"shape={list(self.shape)}, format={self.format!r}, group_size={self.group_size}"
        return f"PackedWeight({sizes}, device='{self.device}')"


_compat.register_container(
    PackedWeight, "lora_ops.PackedWeight", tensors=("words", "scales"), constant="packing"
)
torch.serialization.add_safe_globals([PackedWeight])  # a saved program holds its example inputs


def pack_weight(
    codes: Tensor, scales: Tensor, zeros: Tensor | None = None, *, format: str = "int4"
) -> PackedWeight:
    """Copy a 4-bit weight into the layout that `linear` and `moe` read. Call it once, when loading.

    Args:
        codes: uint8 `[N, K]`, or `[E, N, K]` for experts, with one code from 0 to 15 in each element.
        scales: `[..., N, K / group]`, for groups of 16, 32, 64 or 128 inputs, or of all K. It may have any
            float dtype, E4M3 and E8M0 included. float64 is rounded to float32.
        zeros: For "int4", the zero points from 0 to 15: uint8, in the shape of `scales`. 8 if left out.
        format: With "int4", a value is `scale * (code - zero)`. With "fp4" it is the scale times the code's
            E2M1 value, and with "nf4" and "bnb_fp4" times its entry in bitsandbytes' table of that name.
    """
    require_tensors(codes=codes, scales=scales)
    require_optional("zeros", zeros)
    require("format", format, str, "a string")
    weight_format = formats.four_bit(format)
    if codes.dim() not in (2, 3) or codes.shape[-1] == 0:
        raise ValueError(f"codes must be [N, K] or [E, N, K] with K above 0, got {checks.shape_of(codes)}")
    _check_nibbles("codes", codes, codes.device)
    scales = scales.float() if scales.dtype == torch.float64 else scales
    _check_scales(scales, codes)
    if zeros is not None:
        if weight_format.default_zero is None:
            raise ValueError(f"zeros must be None, since the format {format!r} has no zero points")
        checks.shaped("zeros", zeros, "the shape of scales", scales.shape, torch.uint8, codes.device)
        _check_nibbles("zeros", zeros, codes.device)
    weight = weight_format.packed(codes, scales.detach(), zeros)
    return PackedWeight(weight.codes, weight.scale, str(weight.packing))


def _check_nibbles(name: str, tensor: Tensor, device: torch.device) -> None:
    checks.placed(name, tensor, torch.uint8, device)
    if tensor.numel() and not tensor.is_meta and (largest := int(tensor.max())) > 15:
        raise ValueError(f"{name} must be from 0 to 15, one in each element, got {largest}")


def _check_scales(scales: Tensor, codes: Tensor) -> None:
    if scales.dtype not in SCALE_DTYPES.values():
        raise TypeError(f"scales must be one of {', '.join(SCALE_DTYPES)}, got {scales.dtype}")
    checks.placed("scales", scales, scales.dtype, codes.device)
    if scales.requires_grad and torch.is_grad_enabled():
        raise ValueError("scales requires grad, and a packed weight has no gradient: pass scales.detach()")
    *rows, in_features = checks.shape_of(codes)
    if scales.dim() != codes.dim() or list(scales.shape[:-1]) != rows:
        form = ", ".join(map(str, rows))
        raise ValueError(f"scales must be [{form}, K / group] for these codes, got {checks.shape_of(scales)}")
    if all(scales.shape[-1] * size != in_features for size in (*GROUP_SIZES, in_features)):
        raise ValueError(
            f"scales must have one for each group of {', '.join(map(str, GROUP_SIZES))} or all K = "
            f"{in_features} inputs, got {scales.shape[-1]} for each output"
        )


def as_arguments(
    name: str, weight: Tensor | PackedWeight, scale: Tensor | None
) -> tuple[Tensor, Tensor | None, str]:
    """Checks the Python types of a base weight and its scale. Returns the op's arguments for them."""
    if isinstance(weight, Tensor):
        if scale is not None:
            require_optional(f"{name}_scale", scale)
        return weight, scale, ""
    require(name, weight, PackedWeight, "a tensor or a PackedWeight")
    if scale is not None:
        raise ValueError(f"{name}_scale must be None, since a PackedWeight holds its own scales")
    return weight.words, weight.scales, weight.packing
