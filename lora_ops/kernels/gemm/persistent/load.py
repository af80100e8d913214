"""The warpgroup that fills the ring.

Preparing a stage of the expand takes longer than the ring lasts. So a tile's first is prepared in registers,
a little at a time, between the steps of K.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from lora_ops.kernels.bundles import KernelConfig, LoraB, Routing
from lora_ops.kernels.gemm.persistent import chunks
from lora_ops.kernels.gemm.persistent.chunks import NO_ADAPTER
from lora_ops.kernels.gemm.persistent.ring import (
    CHUNKS,
    IS_LAST,
    ONE_TO_A_THREAD,
    TILE_ROWS,
    Problem,
    Ring,
    Schedule,
    as_chunks,
    await_stage,
    barrier,
    is_column_major,
    tile_origin,
    tma_load,
)
from lora_ops.kernels.routing.tiles import load_slot


class _Steps(NamedTuple):
    """A tile's steps of K."""

    x: tma.tensor_descriptor
    weight: tma.tensor_descriptor  # in blocks of half a tile
    first_row: gl.tensor
    first_column: gl.tensor
    is_whole: gl.tensor
    first_turn: gl.tensor


@gluon.jit
def _send_steps(
    ring: Ring, steps: _Steps, turn: gl.tensor, count: gl.tensor, LIMIT: gl.constexpr, problem: Problem
) -> gl.tensor:
    """So many more, but none past the first LIMIT. Returns the next turn."""
    x, weight = steps.x, steps.weight
    DEPTH: gl.constexpr = x.block_shape[1]
    done = turn - steps.first_turn
    # The loop has a copy for either width: a step's instructions take nearly as long as its MMA.
    for halves in gl.static_range(1, 3):
        if steps.is_whole == (halves == 2):
            for k in range(done * DEPTH, gl.minimum(done + count, LIMIT) * DEPTH, DEPTH):
                stage = await_stage(ring.empty, turn, 1)
                ready = ring.ready.index(stage)
                mbarrier.expect(ready, x.block_type.nbytes + halves * weight.block_type.nbytes)
                tma_load(x, [steps.first_row, k], ready, ring.x.index(stage))
                for half in gl.static_range(halves):
                    column = steps.first_column + half * (weight.block_type.numel // DEPTH)
                    place = ring.weight.index(2 * stage + half)
                    tma_load(weight, [k, column] if problem.is_transposed else [column, k], ready, place)
                turn += 1
    return turn


@gluon.jit
def load(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    hidden: gl.tensor,
    b: LoraB,
    routing: Routing,
    num_slots: gl.tensor,
    ring: Ring,
    schedule: Schedule,
    problem: Problem,
    config: KernelConfig,
) -> None:
    """A tile has at least one stage of the expand, which may be empty."""
    WIDTH: gl.constexpr = config.block_size_n
    STEPS: gl.constexpr = (problem.in_features + x.block_shape[1] - 1) // x.block_shape[1]
    GAP: gl.constexpr = 256 // WIDTH  # the steps between two pieces of the preparation
    EARLY: gl.constexpr = max(STEPS - 2 * CHUNKS * GAP, 0)
    h_places, b_places = as_chunks(ring.x, TILE_ROWS, b, False), as_chunks(ring.weight, WIDTH, b, True)
    turn = gl.to_tensor(0)
    for number in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        first_row, first_column = tile_origin(number, schedule, problem.out_features, config)
        steps = _Steps(x, weight, first_row, first_column, number < schedule.whole_tiles, turn)
        slots = chunks.load_slots(routing, schedule.rows, num_slots, first_row)
        turn = _send_steps(ring, steps, turn, EARLY // 4, EARLY, problem)
        ranks = load_slot(routing, slots[0], (slots[0] >= 0) & (slots[0] < num_slots), b.rank)[1]
        turn = _send_steps(ring, steps, turn, EARLY // 8, EARLY, problem)
        place = first_row, first_column, gl.where(steps.is_whole, WIDTH, WIDTH // 2)
        chunk, tile = chunks.first_chunk(place, slots, ranks, b, problem)
        if not is_column_major(b.strides):
            ahead = chunk
            while ahead.key != NO_ADAPTER:
                turn = _send_steps(ring, steps, turn, 2, EARLY, problem)
                chunks.prefetch(ahead, tile, b, problem, WIDTH)
                ahead = chunks.next_chunk(ahead, tile)
        turn = _send_steps(ring, steps, turn, EARLY, EARLY, problem)

        # For the shrink, which may still be running. Without dependent launch this does nothing.
        gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)
        is_last = gl.to_tensor(False)
        while not is_last:
            # All loads come first, so that a later stage, with no steps left to send, waits for memory once.
            first, count = chunk, 0
            loaded: gl.tuple = ()
            for _i in gl.static_range(CHUNKS):
                loaded += (chunks.load_chunk(chunk, tile, hidden, b, routing, schedule.rows, problem, WIDTH),)
                count += (chunk.key != NO_ADAPTER).to(gl.int32)
                chunk = chunks.next_chunk(chunk, tile)
                turn = _send_steps(ring, steps, turn, GAP, STEPS, problem)
            h_chunks: gl.tuple = ()
            b_chunks: gl.tuple = ()
            for i in gl.static_range(CHUNKS):
                h_chunk, b_chunk = chunks.finish(loaded[i], tile, routing.scaling is not None)
                h_chunks += (h_chunk,)
                b_chunks += (b_chunk,)
                if i % 2 == 1:
                    turn = _send_steps(ring, steps, turn, 2 * GAP, STEPS, problem)
            is_finite, is_last = chunks.is_finite(b_chunks), chunk.key == NO_ADAPTER

            stage = await_stage(ring.empty, turn, 1)
            for i in gl.static_range(CHUNKS):
                if i < count:
                    h_places.index(stage * CHUNKS + i).store(h_chunks[i])
                    b_places.index(stage * CHUNKS + i).store(b_chunks[i])
            if not is_finite:
                for index in range(stage * CHUNKS, stage * CHUNKS + count):
                    chunks.contain(h_places.index(index), b_places.index(index), first, tile, b)
                    first = chunks.next_chunk(first, tile)
            count += gl.where(is_last, IS_LAST, 0)
            ring.chunks.index(stage).store(gl.full([1], count, gl.int32, ONE_TO_A_THREAD))
            hopper.fence_async_shared()
            barrier()
            mbarrier.arrive(ring.ready.index(stage))
            turn += 1
