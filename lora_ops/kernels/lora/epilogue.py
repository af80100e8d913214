"""The adapters' epilogue: how hidden @ B joins a tile's base sums, in every Triton kernel.

It has two orders, which round differently. `apart` computes the product by itself, and then scales and adds
it. Otherwise the MMA goes on from the base's sums, as in the persistent GEMM, and needs no registers of its
own.
"""

import triton
import triton.language as tl

from lora_ops.kernels.routing.tiles import in_runs

_FLOAT16_MAX = tl.constexpr(65504.0)


@triton.jit
def add_adapter(
    total: tl.tensor,
    hidden_tile: tl.tensor,
    b_tile: tl.tensor,
    scale: tl.tensor,
    APART: tl.constexpr,
    rest: tl.tuple = None,
    RANK: tl.constexpr = 0,
    PARTIALS: tl.constexpr = 1,
    IS_RAGGED: tl.constexpr = False,
) -> tl.tensor:
    """Returns `total + scale * hidden @ B`, given the tiles of the first ranks. `scale` may be None.

    `rest` says where the later ranks are, if RANK is more than a tile: it is the adapter's rank, and the
    first arguments of `load_hidden` and of `load_b`.
    """
    STEP: tl.constexpr = b_tile.shape[0]
    sums = _product(hidden_tile, b_tile, None if APART else total, None if APART else scale)
    if RANK > STEP:
        rank, hidden_rows, b_columns = rest
        for first in range(STEP, rank, STEP):
            r = first + tl.arange(0, STEP)
            next_b = load_b(b_columns, r, rank, RANK, IS_RAGGED)
            next_hidden = load_hidden(hidden_rows, r, rank, RANK, PARTIALS)
            sums = _product(next_hidden, next_b, sums, None if APART else scale)
    if APART:
        # The multiply-add is spelled out, so that every copy of this code rounds alike. It also keeps Triton
        # from folding the addition into the MMA. If the sums that went into Hopper's MMA are needed again,
        # ptxas 12.8 can read them from the registers that it has overwritten.
        sums = tl.fma(sums, 1.0 if scale is None else scale, total.to(tl.float32))
    return sums


@triton.jit
def _product(hidden: tl.tensor, b: tl.tensor, total: tl.tensor, scale: tl.tensor) -> tl.tensor:
    if scale is not None:
        hidden_scale, b_scale = split_scale(scale, b.dtype)
        hidden, b = (hidden.to(tl.float32) * hidden_scale).to(b.dtype), scaled_b(b, b_scale)
    if b.dtype == tl.float16 and hidden.dtype == tl.float32:
        return tl.dot(rounded_like_float16(hidden), b.to(tl.float32), total, input_precision="tf32")
    else:
        return tl.dot(hidden.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def rounded_like_float16(values: tl.tensor) -> tl.tensor:
    """Rounds float32 to float16's precision and keeps its range, which is what an MMA in TF32 takes."""
    return tl.where(tl.abs(values) < _FLOAT16_MAX, values.to(tl.float16).to(tl.float32), values)


@triton.jit
def split_scale(scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Divides a scale between hidden and B, for an MMA that goes on from the base's sums.

    In float16, hidden may be too large to scale up and B too small to scale down. Otherwise hidden takes all.
    """
    if tl.float16 == DTYPE:
        b_scale = tl.maximum(tl.abs(scale), 1.0)
        return scale / b_scale, b_scale
    else:
        return scale, scale


@triton.jit
def scaled_b(b: tl.tensor, b_scale: tl.tensor) -> tl.tensor:
    """Applies B's part of `split_scale`, which only float16 has."""
    if b.dtype == tl.float16:
        b = (b * b_scale).to(tl.float16)
    return b


@triton.jit
def is_not_finite(values: tl.tensor) -> tl.tensor:
    """Finds infinities and NaNs by their exponent's bits, which saves widening them."""
    if values.dtype == tl.float32:
        return values.to(tl.int32, bitcast=True) & 0x7F800000 == 0x7F800000
    else:
        EXPONENT: tl.constexpr = 0x7C00 if values.dtype == tl.float16 else 0x7F80
        return values.to(tl.int16, bitcast=True) & EXPONENT == EXPONENT


@triton.jit
def contain(hidden: tl.tensor, b: tl.tensor, is_spoiled: tl.tensor) -> tl.tuple:
    """Guards an MMA in which the rows have different adapters, and hidden is zero under the others' ranks.

    Zero times a NaN is NaN. So what is not finite is taken out of B, and its owners' hidden becomes NaN where
    `is_spoiled`. Returns both tiles.
    """
    hidden = tl.where(is_spoiled, float("nan"), hidden.to(tl.float32)).to(hidden.dtype)
    return hidden, tl.where(is_not_finite(b), 0.0, b.to(tl.float32)).to(b.dtype)


@triton.jit
def load_b(
    b_columns: tl.tuple, r: tl.tensor, rank: tl.tensor, RANK: tl.constexpr, IS_RAGGED: tl.constexpr
) -> tl.tensor:
    """Loads the ranks `r` of one adapter's B, as [ranks, columns], with zeros past `rank`.

    `b_columns` is where each column starts, the stride along the ranks, and which columns exist.
    IS_RAGGED says that a rank may end inside a run, whose rest must then be cleared.
    """
    starts, rank_stride, is_column = b_columns
    mask = in_runs(r, rank, RANK)[:, None] & is_column[None, :]
    tile = tl.load(starts[None, :] + r[:, None].to(tl.int64) * rank_stride, mask=mask, other=0.0)
    return tl.where(r[:, None] < rank, tile, tl.zeros_like(tile)) if IS_RAGGED else tile


@triton.jit
def load_hidden(
    hidden_rows: tl.tuple, r: tl.tensor, rank: tl.tensor, RANK: tl.constexpr, PARTIALS: tl.constexpr
) -> tl.tensor:
    """Loads the ranks `r` of hidden, as [rows, ranks], summed over its partials and zero past `rank`.

    `hidden_rows` is where each row starts, which rows to read, and the elements in one partial.
    """
    starts, is_row, size = hidden_rows
    mask = is_row[:, None] & in_runs(r, rank, RANK)[None, :]
    tile = sum_partials(starts[:, None] + r[None, :], mask, size, PARTIALS)
    return tl.where(r[None, :] < rank, tile, tl.zeros_like(tile))


@triton.jit
def sum_partials(pointers: tl.tensor, mask: tl.tensor, size: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Loads COUNT tiles that lie `size` elements apart, and sums them in a fixed order.

    It is a tree of joins. Given plain additions, the compiler changes each partial's layout as it arrives,
    and the barrier in that makes every load wait for the one before.
    """
    if COUNT == 1:
        return tl.load(pointers, mask=mask, other=0.0)
    else:
        HALF: tl.constexpr = COUNT // 2
        low = sum_partials(pointers, mask, size, HALF)
        high = sum_partials(pointers + HALF * size, mask, size, COUNT - HALF)
        return tl.sum(tl.join(low, high), 2)
