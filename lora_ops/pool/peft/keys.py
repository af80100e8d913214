"""PEFT's keys, and the checks that every tensor under one must pass."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

PREFIX = "base_model.model."
A, B, BIAS, MAGNITUDE = "lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_magnitude_vector"
EMBEDDING_A, EMBEDDING_B = "lora_embedding_A", "lora_embedding_B"

_LORA_KEY = re.compile(re.escape(PREFIX) + r"(?P<path>.+?)\.(?P<part>lora_.+)")


class Entry(NamedTuple):
    key: str
    tensor: Tensor

    def checked(self, shape: Sequence[int], dtype: torch.dtype, reason: str = "this model") -> Tensor:
        """The tensor in its own dtype, if it has this shape and stays finite in `dtype`."""
        key, tensor = self
        if list(tensor.shape) != list(shape):
            raise ValueError(f"{key} must be {list(shape)} for {reason}, got {list(tensor.shape)}")
        if dtype.is_floating_point and not tensor.is_floating_point():
            raise ValueError(f"{key} must hold dense floating-point values, got {tensor.dtype}")
        # Both ends show a NaN, and one pass finds them.
        if tensor.numel() and not torch.stack(tensor.to(dtype).aminmax()).isfinite().all():
            raise ValueError(f"{key} has values that are not finite in {dtype}")
        return tensor.detach()


def entry_of(key: object, tensor: object) -> Entry:
    if not isinstance(key, str):
        raise ValueError(f"keys must be strings, got {key!r}")
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{key} must be a tensor, got {type(tensor).__name__}")
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized:
        came = f"{tensor.dtype}, {tensor.layout}, on {tensor.device}"
        raise ValueError(f"{key} must hold dense floating-point values, got {came}")
    return Entry(key, tensor)


def split_lora_key(key: str) -> tuple[str, str] | None:
    """The path and the part. A live PEFT model also has its adapter's name in the part."""
    if found := _LORA_KEY.fullmatch(key):
        return found["path"], found["part"].replace(".default", "").replace(f"{MAGNITUDE}.weight", MAGNITUDE)
    return None


class Parts:
    """The LoRA tensors under one path, as the file spells it. Each must be taken."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._entries: dict[str, Entry] = {}

    def add(self, part: str, entry: Entry) -> None:
        if part in self._entries:
            raise ValueError(f"{entry.key} and {self._entries[part].key} are the same tensor of one layer")
        self._entries[part] = entry

    def take(self, part: str, why: str = "the layer's other tensors are there") -> Entry:
        if part not in self._entries:
            raise ValueError(f"{PREFIX}{self.path}.{part} is missing, though {why}")
        return self._entries.pop(part)

    def check_taken(self) -> None:
        for entry in self._entries.values():
            raise ValueError(
                f"{entry.key} is not supported on this layer, or the config does not switch it on"
            )


def check_rank(path: str, rank: int, capacity: int, max_rank: int) -> None:
    if rank > capacity:
        limit = f"the pool's max_rank of {max_rank}"
        raise ValueError(
            f"{path} has rank {rank}, above "
            + (limit if capacity == max_rank else f"the {capacity} that {limit} gives gate and up together")
        )
