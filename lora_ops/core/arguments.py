"""Checks of types. The dispatcher's own would raise a RuntimeError that quotes a whole schema."""

from numbers import Integral

import torch
from torch import Tensor


def require(name: str, value: object, kinds: type | tuple[type, ...], expected: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")


def require_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            require(name, tensor, Tensor, "a tensor")


def require_optional(name: str, value: object) -> None:
    if not (value is None or isinstance(value, Tensor)):
        require(name, value, Tensor, "a tensor or None")


def require_int(name: str, value: object) -> None:
    require(name, value, (int, torch.SymInt, Integral), "an int")
    if isinstance(value, int) and not torch.compiler.is_dynamo_compiling() and value.bit_length() > 63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
