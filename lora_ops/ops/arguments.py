"""Checks of types. The dispatcher's own would raise a RuntimeError that quotes a whole schema."""

from numbers import Integral

import torch
from torch import Tensor


def require(name: str, value: object, kinds: type | tuple[type, ...], expected: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")


def require_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        require(name, tensor, Tensor, "a tensor")


def require_optional(name: str, value: object) -> None:
    require(name, value, (Tensor, type(None)), "a tensor or None")


def require_int(name: str, value: object) -> None:
    require(name, value, (int, torch.SymInt, Integral), "an int")
