"""Chooses a program's next tile.

Tiles at a fixed stride keep the programs in step, which suits L2 best. But where some tiles have dozens of
adapters, programs drift apart, and each then reads the weight from memory for itself. So in such a batch they
claim the tiles in order, from a counter.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lora_ops.kernels.bundles import Routing
from lora_ops.kernels.gemm.persistent.ring import Problem, Schedule
from lora_ops.kernels.routing.tiles import count_adapters


class Claims(NamedTuple):
    """How a program finds its tiles in one pass."""

    words: gl.tensor  # the count of claims, then for each tile the next of its program
    is_on: gl.tensor
    is_repeated: gl.tensor  # the pass takes the tiles of the one before


@gluon.jit
def open_claims(
    words: gl.tensor, is_repeated: gl.tensor, routing: Routing, schedule: Schedule, problem: Problem
) -> Claims:
    is_busy = count_adapters(routing, schedule.rows, schedule.num_slots) > problem.most_at_a_stride
    return Claims(words, is_busy & (schedule.tiles > 2 * gl.num_programs(0)), is_repeated)


@gluon.jit
def next_tile(tile: gl.tensor, claims: Claims) -> gl.tensor:
    """Returns the tile after this one, which may be past the last. The shrink must have zeroed the count."""
    following = gl.num_programs(0) + tile
    if claims.is_on:
        if claims.is_repeated:
            following = gl.load(claims.words + 1 + tile)
        else:
            following = gl.num_programs(0) + gl.atomic_add(claims.words, 1, sem="relaxed")
            gl.store(claims.words + 1 + tile, following)
    return following
