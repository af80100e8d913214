"""The allocations and PyTorch calls that an op makes around its kernels.

The PyTorch back end makes them at once. The Triton back end runs the same code on placeholders, which have
shapes and strides but no memory, and adds each step to a launcher. So such code may take views of a tensor
freely, and must do everything else through `Steps`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Steps:
    """Makes each step at once."""

    def empty(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """Allocates a contiguous tensor on the device of `like`, by default in its dtype."""
        return like.new_empty(shape, dtype=dtype)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Calls a function that writes into some of its arguments. What it returns is dropped."""
        function(*arguments)

    def zeros(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.empty(like, shape, dtype)
        self.call(Tensor.zero_, tensor)
        return tensor

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Makes a contiguous copy."""
        copy = self.empty(tensor, tensor.shape, dtype)
        self.call(Tensor.copy_, copy, tensor)
        return copy

    def contiguous(self, tensor: Any) -> Any:
        """Returns a contiguous tensor or None as it is, and a contiguous copy of any other."""
        return tensor if tensor is None or tensor.is_contiguous() else self.copy(tensor)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor if tensor.dtype == dtype else self.copy(tensor, dtype)

    def sum(self, tensor: Tensor, dim: int, out: Tensor | None = None) -> Tensor:
        """Sums over one dimension. `out` may have another dtype, and the sum is then rounded to it once."""
        if out is None:
            out = self.empty(tensor, (*tensor.shape[:dim], *tensor.shape[dim + 1 :]))
        self.call(_sum_into, out, tensor, dim)
        return out

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns a view where the strides allow one, and else a copy."""
        view = _view(tensor, shape)
        return self.copy(tensor).view(shape) if view is None else view

    def as_rows(self, tensor: Tensor) -> Tensor:
        """Reshapes [..., features] to [T, features]."""
        return tensor if tensor.dim() == 2 else self.reshape(tensor, _as_matrix(tensor))

    @contextmanager
    def writable_rows(self, y: Tensor, offset: int, out_features: int) -> Iterator[Tensor]:
        """Yields `out_features` columns of y, from `offset`, as a matrix.

        What is written there ends up in y.
        """
        columns = y if out_features == y.shape[-1] else y.narrow(-1, offset, out_features)
        if (view := _view(columns, _as_matrix(columns))) is not None:
            yield view
        else:
            copy = self.copy(columns)
            yield self.as_rows(copy)
            self.call(Tensor.copy_, columns, copy)


def _as_matrix(tensor: Tensor) -> tuple[int, int]:
    return math.prod(tensor.shape[:-1]), tensor.shape[-1]


def _view(tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
    try:
        return tensor.view(shape)
    except RuntimeError:
        return None


def _sum_into(out: Tensor, tensor: Tensor, dim: int) -> None:
    if out.dtype == tensor.dtype:
        torch.sum(tensor, dim, out=out)
    else:
        out.copy_(tensor.sum(dim))
