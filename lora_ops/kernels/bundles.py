"""The named tuples in which kernels take their arguments.

Triton specialises on every integer in a tuple, whatever `do_not_specialize` says. So the integers that vary
with T or L are parameters of their own: see schedule.py.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from lora_ops.ops.operands import Batch
from lora_ops.tuning.configs import Config

constant = functools.lru_cache(maxsize=1 << 12, typed=True)(tl.constexpr)


class Matrix(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any
    fan_out: tl.constexpr  # so many consecutive rows of the routing share each of its rows


class LoraA(NamedTuple):
    pointers: Any  # one for each slice
    strides: tl.constexpr
    is_aligned: tl.constexpr
    rank: tl.constexpr
    in_features: tl.constexpr


class LoraB(NamedTuple):
    pointers: Any  # one for each slice
    strides: tl.constexpr
    rank: tl.constexpr
    out_features: tl.constexpr  # of each slice


class Partials(NamedTuple):
    """Contiguous split-K partials, which their reader sums in a fixed order."""

    pointer: Any
    count: tl.constexpr


class Scales(NamedTuple):
    """Of an FP8 base GEMM. Without one, the pointers are None."""

    x: Any  # contiguous [blocks of K, rows]
    weight: Any
    weight_strides: tl.constexpr  # both 0 for one scale
    has_blocks: tl.constexpr
    x_stride: tl.constexpr  # 0 where all rows share one scale, which blocks never do


NO_SCALES = Scales(None, None, constant((0, 0)), constant(False), constant(0))


class Routing(NamedTuple):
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
    """For a routing of so many rows."""
    row_stride, column_stride = tensor.stride()
    return Matrix(tensor, row_stride, column_stride, constant(rows // tensor.shape[0]))


def _strides(weights: Sequence[Tensor]) -> tl.constexpr:
    """Each slice's strides by slot, expert, row and column; 0 by expert where all have the same matrix.

    A layer's never change. As constants they let the compiler use vector loads where an argument would
    hide that it may, as in B of rank 8.
    """
    found = []
    for own in weights:
        strides = own.stride()
        found.append(strides if len(strides) == 4 and own.shape[1] > 1 else (strides[0], 0, *strides[-2:]))
    return constant(tuple(found))


def lora_a(a: Sequence[Tensor]) -> LoraA:
    *_, rank, in_features = a[0].shape
    is_aligned = all(own.data_ptr() % 16 == 0 for own in a)
    return LoraA(tuple(a), _strides(a), constant(is_aligned), constant(rank), constant(in_features))


def lora_b(b: Sequence[Tensor]) -> LoraB:
    return LoraB(tuple(b), _strides(b), constant(b[0].shape[-1]), constant(tuple(own.shape[-2] for own in b)))


def partials(tensor: Tensor | None) -> Partials:
    return Partials(tensor, constant(0 if tensor is None else tensor.shape[0]))


def routing(batch: Batch, is_scaled: bool = True) -> Routing:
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
