"""Writes a warpgroup's rows of a tile to y, block by block through shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from lora_ops.kernels.bundles import Routing
from lora_ops.kernels.gemm.persistent.ring import (
    IN_ROWS,
    SCATTERED,
    STORE_COLUMNS,
    Origin,
    Problem,
    Schedule,
    Tiled,
    halves_of,
    rows_at,
    tma_store,
)


class Output(NamedTuple):
    """y, and one warpgroup's buffers for it."""

    y: Tiled
    buffers: gl.shared_memory_descriptor


@gluon.jit
def _blocks_of(values: gl.tensor) -> gl.tuple:
    if values.shape[1] == STORE_COLUMNS:
        return (values,)
    else:
        left, right = halves_of(values)
        return _blocks_of(left) + _blocks_of(right)


@gluon.jit
def store(
    values: gl.tensor,
    output: Output,
    origin: Origin,
    OFFSET: gl.constexpr,
    routing: Routing,
    schedule: Schedule,
    problem: Problem,
) -> None:
    """Writes values to y, from OFFSET rows down a tile: by TMA, or scattered if its rows are."""
    y, buffers = output
    first_place, first_row, first_column = origin
    BUFFERS: gl.constexpr = buffers.shape[0]
    blocks = _blocks_of(values)
    tma.store_wait(0)
    if first_row != SCATTERED:
        for i in gl.static_range(len(blocks)):  # while TMA still reads the blocks before
            if i >= BUFFERS:
                tma.store_wait(BUFFERS - 1)
            buffers.index(i % BUFFERS).store(blocks[i])
            hopper.fence_async_shared()
            tma_store(
                y.tiles, [first_row + OFFSET, first_column + i * STORE_COLUMNS], buffers.index(i % BUFFERS)
            )
    elif problem.can_gather:
        place = first_place + OFFSET + gl.arange(0, values.shape[0], gl.SliceLayout(1, IN_ROWS))
        starts = gl.multiple_of(
            rows_at(place, routing, schedule, problem).to(gl.int64) * y.tiles.strides[0], 8
        )
        # Shared memory hides from the compiler that the column is a multiple of a block.
        column = (
            first_column // STORE_COLUMNS * STORE_COLUMNS
            + gl.arange(0, STORE_COLUMNS, gl.SliceLayout(0, IN_ROWS))[None, :]
        )
        pointers = (y.pointer + starts)[:, None] + column
        for i in gl.static_range(len(blocks)):
            buffers.index(i % BUFFERS).store(blocks[i])
            is_column = column < problem.out_features - i * STORE_COLUMNS
            gl.store(pointers + i * STORE_COLUMNS, buffers.index(i % BUFFERS).load(IN_ROWS), mask=is_column)
