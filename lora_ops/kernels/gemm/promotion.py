"""Keeps a long sum of FP8 products precise.

Hopper's FP8 MMA cuts each product to about 14 bits below the running sum. Where the products have a mean, the
error grows with K: to 9% at 14,336 inputs. So every few hundred inputs the sum is promoted: it is added to a
second one in float32, and the MMA starts again from zero.

The persistent GEMM has no registers for a whole second sum, so it promotes half a tile at a time, after every
step. Under batch invariance the other GEMMs do so as often, and give the same bits.
"""

import torch
import triton
import triton.language as tl

from lora_ops.core import invariance
from lora_ops.core.configs import Config

# The inputs in a step of the persistent GEMM.
STEP = 128
# Over so few inputs, the cuts weigh less than the quantisation of x.
MOST_UNPROMOTED = 768


def promotion_interval(in_features: int, dtype: torch.dtype) -> int:
    """Returns after how many inputs a sum is promoted, or 0. The error stays near a rounding to `dtype`."""
    if invariance.is_on:
        return STEP
    return 0 if in_features <= MOST_UNPROMOTED else 512 if dtype == torch.bfloat16 else 256


def with_room_for_two_sums(config: Config) -> Config:
    """Limits a tile to 64 sums in a thread, by more warps and then by fewer rows or columns."""
    m, n, warps = config.block_size_m, config.block_size_n, config.num_warps
    if m * n <= 64 * 32 * warps:
        return config
    if m * n > 128 * 128:
        m, n = min(m, 128), min(n, 128)
    return config._replace(
        block_size_m=m, block_size_n=n, num_warps=max(warps, m * n // (64 * 32)), registers=0
    )


@triton.jit
def promote_if_due(sums: tl.tuple, inputs: tl.tensor, INTERVAL: tl.constexpr) -> tl.tuple:
    """Promotes if an interval ends after so many inputs. An interval of 0 never does.

    Each of `sums` is a pair: what has been promoted, and the MMA's accumulator.
    """
    if INTERVAL > 0:
        if tl.cast(inputs, tl.int32) % INTERVAL == 0:
            after: tl.tuple = ()
            for i in tl.static_range(len(sums)):
                after += ((sums[i][0] + sums[i][1], tl.zeros_like(sums[i][1])),)
            sums = after
    return sums
