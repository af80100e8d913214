"""What the pool must know of a library's way to store 4-bit weights, and the steps that those ways share."""

from typing import Any

import torch
from torch import Tensor

from fake_impls.weights import GROUP_SIZES
from lora_ops.packed_weight import PackedWeight

Weights = dict[str, PackedWeight]  # by their names in a module


class Layout:
    """Converts one module's weights to `PackedWeight`s and back.

    The codes come back from the packed weights. The scales wait on the host as they were, since most
    libraries compress those in ways that could not be repeated bit for bit.
    """

    hidden: tuple[str, ...]  # the module's attributes that cannot be read while it is packed
    # Its other attributes that hold device memory, each with the host's copy that it has meanwhile.
    on_host: dict[str, Any]
    host_bytes = 0

    def pack(self, module: Any) -> Weights | None:
        """Leaves the module as it is. Returns None if its values turn out not to fit in 4 bits."""
        raise NotImplementedError

    def originals(self, weights: Weights, device: torch.device) -> dict[str, Any]:
        """Rebuilds the attributes in `hidden` and `on_host`, on a device."""
        raise NotImplementedError


def is_class(module: object, *names: str) -> bool:
    """By the exact class, since a subclass may compute something else."""
    return f"{type(module).__module__}.{type(module).__name__}" in names


def nibbles_of(data: Tensor, is_high_first: bool = False) -> Tensor:
    """Splits each byte along the last dimension into two codes."""
    data = data.contiguous().view(torch.uint8)
    halves = [data & 15, data >> 4]
    return torch.stack(halves[::-1] if is_high_first else halves, -1).flatten(-2)


def bytes_of(codes: Tensor, is_high_first: bool = False) -> Tensor:
    """Undoes `nibbles_of`."""
    first, second = codes[..., 0::2], codes[..., 1::2]
    return first << 4 | second if is_high_first else second << 4 | first


def has_known_groups(in_features: int, group_size: int) -> bool:
    """Whether `in_known_groups` can turn groups of this size into ones that `pack_weight` takes."""
    is_known = group_size in (*GROUP_SIZES, in_features) or group_size % max(GROUP_SIZES) == 0
    return is_known and in_features % group_size == 0


def in_known_groups(by_group: Tensor, in_features: int) -> Tensor:
    """Repeats the scales or zero points of groups that are larger than `pack_weight` takes."""
    group_size = in_features // by_group.shape[-1]
    if group_size in (*GROUP_SIZES, in_features):
        return by_group
    return by_group.repeat_interleave(group_size // max(GROUP_SIZES), -1)
