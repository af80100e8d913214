"""Finds an adapter's A and B inside a kernel, where a layer has several slices, each a tensor of its own."""

from collections.abc import Sequence

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from lora_ops.core.configs import RANK_RUN
from lora_ops.kernels.bundles import LoraA, LoraB
from lora_ops.kernels.lora import heuristics

_RANK_RUN = tl.constexpr(RANK_RUN)
interleaved_columns = triton.constexpr_function(heuristics.interleaved_columns)


@triton.jit
def slice_stride(a: LoraA, s: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Returns the stride along one axis of each of the slices `s`."""
    strides = tl.full(s.shape, a.strides[0][AXIS], tl.int64)
    for i in tl.static_range(1, len(a.pointers)):
        if a.strides[i][AXIS] != a.strides[0][AXIS]:
            strides = tl.where(s == i, a.strides[i][AXIS], strides)
    return strides


@triton.jit
def interleaved(first_column: tl.tensor, SLICES: tl.constexpr, BLOCK_SIZE_N: tl.constexpr) -> tl.tuple:
    """Maps a block of shrink's columns to each one's slice and rank. Also returns the lowest of the ranks."""
    columns = first_column + tl.arange(0, BLOCK_SIZE_N)
    s = columns // _RANK_RUN % SLICES
    r = columns // (_RANK_RUN * SLICES) * _RANK_RUN + columns % _RANK_RUN
    return s, r, first_column // (_RANK_RUN * SLICES) * _RANK_RUN


@triton.jit
def rows_of_a(a: LoraA, adapter: tl.tuple, s: tl.tensor, r: tl.tensor) -> tl.tuple:
    """Returns where row `r` of slice `s` starts in the A of a (slot, expert), and the stride along it."""
    # As integers, since AMD's compiler cannot choose between pointers. That hides their alignment.
    address = tl.broadcast_to(a.pointers[0].to(tl.int64), r.shape)
    for i in tl.static_range(1, len(a.pointers)):
        address = tl.where(s == i, a.pointers[i].to(tl.int64), address)
    pointers = address.to(a.pointers[0].dtype)
    if a.is_aligned:
        pointers = tl.multiple_of(pointers, 16)
    matrix = adapter[0] * slice_stride(a, s, 0) + adapter[1] * slice_stride(a, s, 1)
    return pointers + matrix + r * slice_stride(a, s, 2), slice_stride(a, s, 3)


@triton.constexpr_function
def count_blocks(out_features: Sequence[int], block_size_n: int) -> int:
    """Counts the blocks of y's columns, where each slice starts a new one."""
    return sum(-(-size // block_size_n) for size in out_features)


@triton.jit
def find_slice(b: LoraB, block: tl.tensor, BLOCK_SIZE_N: tl.constexpr) -> tl.tuple:
    """Returns the slice that a block of y's columns is in, and the block's columns within that slice."""
    s, block_in_slice, first_block = 0, block, 0
    for i in tl.static_range(1, len(b.pointers)):
        first_block += (b.out_features[i - 1] + BLOCK_SIZE_N - 1) // BLOCK_SIZE_N
        s = tl.where(block >= first_block, i, s)
        block_in_slice = tl.where(block >= first_block, block - first_block, block_in_slice)
    return s, block_in_slice * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)


@triton.jit
def _start_of_b(b: LoraB, adapter: tl.tuple, S: tl.constexpr) -> tl.tensor:
    slot, expert = adapter
    return b.pointers[S] + slot.to(tl.int64) * b.strides[S][0] + expert.to(tl.int64) * b.strides[S][1]


@triton.jit
def _choose_pointer(condition: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Is `tl.where` for pointers, which AMD's compiler lacks. Choosing integers hides their alignment."""
    if is_hip():
        return tl.where(condition, first.to(tl.int64), second.to(tl.int64)).to(first.dtype)
    else:
        return tl.where(condition, first, second)


@triton.jit
def slice_of_b(b: LoraB, adapter: tl.tuple, s: tl.tensor) -> tl.tuple:
    """Finds slice `s` of the B of a (slot, expert).

    Returns its start, its strides by column and by rank, its first column of y, and its number of columns.
    """
    matrix, out_features, offset, first_column = _start_of_b(b, adapter, 0), b.out_features[0], 0, 0
    column_stride, rank_stride = tl.cast(b.strides[0][2], tl.int64), tl.cast(b.strides[0][3], tl.int64)
    for i in tl.static_range(1, len(b.pointers)):
        first_column += b.out_features[i - 1]
        matrix = _choose_pointer(s == i, _start_of_b(b, adapter, i), matrix)
        out_features = tl.where(s == i, b.out_features[i], out_features)
        offset = tl.where(s == i, first_column, offset)
        column_stride = tl.where(s == i, b.strides[i][2], column_stride)
        rank_stride = tl.where(s == i, b.strides[i][3], rank_stride)
    return matrix, column_stride, rank_stride, offset, out_features
