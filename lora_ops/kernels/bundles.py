"""The named tuples in which kernels take their arguments.

Triton specialises on every integer in a tuple, whatever `do_not_specialize` says. So the integers that vary
with T or L are parameters of their own: see routing/tiles.py.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from lora_ops.core.configs import Config
from lora_ops.core.operands import Batch

constant = functools.lru_cache(maxsize=1 << 12, typed=True)(tl.constexpr)


class Matrix(NamedTuple):
    """x, y or a weight, in any strides."""

    pointer: Any
    row_stride: Any
    column_stride: Any
    fan_out: tl.constexpr  # so many consecutive rows of the routing share each of its rows


class LoraA(NamedTuple):
    """The slices of A, for all slots."""

    pointers: Any  # one for each slice
    strides: tl.constexpr
    is_aligned: tl.constexpr
    rank: tl.constexpr
    in_features: tl.constexpr


class LoraB(NamedTuple):
    """The slices of B, for all slots."""

    pointers: Any  # one for each slice
    strides: tl.constexpr
    rank: tl.constexpr
    out_features: tl.constexpr  # of each slice


class Partials(NamedTuple):
    """Contiguous split-K partials, which their reader sums in a fixed order."""

    pointer: Any
    count: tl.constexpr


class Routing(NamedTuple):
    """A routing, and the tensors that go by slot or by row."""

    words: Any
    capacity: Any  # None unless it is fixed
    scaling: Any
    ranks: Any
    row_weights: Any
    scaling_stride: tl.constexpr
    ranks_stride: tl.constexpr
    has_experts: tl.constexpr
    experts: tl.constexpr
    is_weighted: tl.constexpr
    blend: tl.constexpr  # so many consecutive rows share a row of y


class KernelConfig(NamedTuple):
    """The fields of a `Config` that a kernel is compiled for."""

    block_size_m: tl.constexpr
    block_size_n: tl.constexpr
    block_size_k: tl.constexpr
    group_size_m: tl.constexpr
    num_stages: tl.constexpr
    split: tl.constexpr


def matrix(tensor: Tensor, rows: int) -> Matrix:
    """Bundles a matrix for a routing of `rows` rows, which may be a multiple of its own."""
    row_stride, column_stride = tensor.stride()
    return Matrix(tensor, row_stride, column_stride, constant(rows // tensor.shape[0]))


def _strides(slices: Sequence[Tensor]) -> tl.constexpr:
    """Lists each slice's strides by slot, expert, row and column; 0 by expert where all have the same matrix.

    A layer's never change. As constants they let the compiler use vector loads where an argument would
    hide that it may, as in B of rank 8.
    """
    found = []
    for matrix in slices:
        strides = matrix.stride()
        found.append(strides if len(strides) == 4 and matrix.shape[1] > 1 else (strides[0], 0, *strides[-2:]))
    return constant(tuple(found))


def lora_a(a: Sequence[Tensor]) -> LoraA:
    *_, rank, in_features = a[0].shape
    is_aligned = all(matrix.data_ptr() % 16 == 0 for matrix in a)
    return LoraA(tuple(a), _strides(a), constant(is_aligned), constant(rank), constant(in_features))


def lora_b(b: Sequence[Tensor]) -> LoraB:
    return LoraB(
        tuple(b), _strides(b), constant(b[0].shape[-1]), constant(tuple(matrix.shape[-2] for matrix in b))
    )


def partials(tensor: Tensor | None) -> Partials:
    return Partials(tensor, constant(0 if tensor is None else tensor.shape[0]))


def routing(batch: Batch, is_scaled: bool = True) -> Routing:
    """Bundles a batch. Without `is_scaled`, the kernel leaves out the scaling and the rows' weights."""
    scaling, ranks, row_weights = (
        (batch.scaling, batch.ranks, batch.row_weights) if is_scaled else (None, batch.ranks, None)
    )
    return Routing(
        batch.routing,
        batch.capacity,
        scaling,
        ranks,
        row_weights,
        constant(1 if scaling is None else scaling.stride(0)),
        constant(1 if ranks is None else ranks.stride(0)),
        constant(batch.top_k > 0),
        constant(batch.experts),
        constant(batch.is_weighted),
        constant(batch.blend),
    )


@functools.lru_cache(maxsize=1 << 12)
def kernel_config(config: Config) -> KernelConfig:
    return KernelConfig(*(constant(getattr(config, name)) for name in KernelConfig._fields))
