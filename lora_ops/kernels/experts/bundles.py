"""The named tuples that the parts of the experts' GEMM share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class ExpertWeight(NamedTuple):
    """The base weight and the bias of all experts."""

    pointer: Any  # [E, N, K]. FP8 comes as bytes if the kernel decodes it, and 4 bits as a `Packed`
    bias: Any
    strides: tl.constexpr
    bias_strides: tl.constexpr
    out_features: tl.constexpr
    in_features: tl.constexpr
    is_packed: tl.constexpr
    is_transposed: (
        tl.constexpr
    )  # the sizes are those of the transpose. Strides say the rest, unless it is packed


class Variant(NamedTuple):
    """Which projection the GEMM computes, what its epilogue does, and how it orders its work."""

    activation: tl.constexpr  # "" for none: the result then has a row for each pair, in the pairs' order
    is_split: tl.constexpr  # gate is the first half of the weight's rows, and up the second
    is_interleaved: tl.constexpr  # they alternate
    reads_places: tl.constexpr  # x is what w13's GEMM wrote
    is_swapped: tl.constexpr  # the weight takes the tall side of the MMA, so a few rows waste none of it
    streams_b: tl.constexpr  # B goes through a ring of stages: for many chunks, or where FP8 has no registers
    waits_first: tl.constexpr  # for the shrink, so that hidden too arrives during the base GEMM
    has_halves: tl.constexpr  # a tile that is at most half full takes a loop of half the height


@triton.jit
def columns_of(block: tl.tensor, weight: ExpertWeight, variant: Variant, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Maps a tile's columns to rows of the weight. A block of gate lies beside the same block of up.

    Returns each column's row, whether it exists, whether it is up's, and its number within gate or up.
    """
    index, HALF = tl.arange(0, BLOCK_N), weight.out_features // 2
    if variant.is_split:
        is_up, unit = index // (BLOCK_N // 2), block * (BLOCK_N // 2) + index % (BLOCK_N // 2)
        return is_up * HALF + unit, unit < HALF, is_up, unit
    else:
        n = block * BLOCK_N + index
        return n, n < weight.out_features, n % 2, n // 2
