"""Keeps a long sum of FP8 products precise.

Hopper's FP8 MMA cuts each product to about 14 bits below the running sum. Where the products have a mean, the
error grows with K: to 9% at 14,336 inputs. So every few hundred inputs the sum is promoted, out of the MMA's
accumulator. A second accumulator in float32 would not fit the registers. One in bfloat16 does, and loses
nothing, since what its rounding leaves over stays behind as the start of the next sum.

All GEMMs promote after the same inputs, so they give the same bits.
"""

import torch
import triton
import triton.language as tl


def promotion_interval(dtype: torch.dtype) -> int:
    """Returns after how many inputs a sum is promoted, to keep its error near one rounding to `dtype`."""
    return 512 if dtype == torch.bfloat16 else 256


@triton.jit
def promote(promoted: tl.tensor, accumulator: tl.tensor) -> tl.tuple:
    """Moves all that bfloat16 can hold from the accumulator to `promoted`. Returns both."""
    total = joined(promoted, accumulator)
    promoted = total.to(tl.bfloat16)
    return promoted, total - promoted.to(tl.float32)


@triton.jit
def promote_if_due(sums: tl.tuple, inputs: tl.tensor, INTERVAL: tl.constexpr) -> tl.tuple:
    """Promotes each pair in `sums` if an interval ends after so many inputs. An interval of 0 never does."""
    if INTERVAL > 0:
        if inputs % INTERVAL == 0:
            after: tl.tuple = ()
            for i in tl.static_range(len(sums)):
                after += (promote(*sums[i]),)
            sums = after
    return sums


@triton.jit
def joined(promoted: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Returns the whole sum, in float32."""
    return promoted.to(tl.float32) + accumulator
