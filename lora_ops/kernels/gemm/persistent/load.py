"""The warpgroup that fills the ring.

The multiplying warpgroups wait for whatever the loader does after a tile's last step of K. So it prepares the
expand before that, in pieces that are short enough for the ring to outlast them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from lora_ops.kernels.bundles import KernelConfig, LoraB, Routing
from lora_ops.kernels.gemm.persistent.chunks import (
    NO_ADAPTER,
    first_chunk,
    next_chunk,
    open_tile,
    prefetch,
    slots_of,
)
from lora_ops.kernels.gemm.persistent.expand import Expand, send_expand
from lora_ops.kernels.gemm.persistent.hidden import Hidden, count_pieces, load_scales, scale_piece
from lora_ops.kernels.gemm.persistent.ring import (
    IN_ROWS,
    SCATTERED,
    Problem,
    Ring,
    Schedule,
    Tiled,
    barrier,
    count_steps,
    is_column_major,
    tile_origin,
)
from lora_ops.kernels.gemm.persistent.steps import Steps, rows_of_tile, send_steps

# Prefetching starts at most so many chunks before the pieces, and ends with the steps. Earlier ones would not
# stay in L2.
_MOST_CHUNKS_AHEAD = gl.constexpr(32)


@gluon.jit
def _send_base(
    steps: Steps,
    first_place: gl.tensor,
    hidden: Hidden,
    b: LoraB,
    routing: Routing,
    ring: Ring,
    schedule: Schedule,
    problem: Problem,
    config: KernelConfig,
    GATHERS: gl.constexpr,
) -> gl.tuple:
    """Sends a tile's steps of K, and prepares its expand. Returns the next turn, the tile and its slots."""
    WIDTH: gl.constexpr = config.block_size_n
    STEPS: gl.constexpr = count_steps(problem.in_features, ring.x.shape[2])
    GAP: gl.constexpr = 256 // WIDTH  # so many steps take as long as a trip to L2
    turn = send_steps(ring, steps, steps.first_turn, config.num_stages + 2, problem, GATHERS)
    scales = load_scales(first_place, hidden, b, routing, schedule, problem)
    slots = slots_of(steps.rows, 0, routing, schedule)
    origin = first_place, steps.first_column, gl.where(steps.is_whole, WIDTH, WIDTH // 2)
    tile = open_tile(origin, b, routing, schedule, problem)

    # B is fetched late, or the weight would push it out of L2 again. Hidden is read last of all, because the
    # shrink may still be running.
    pieces = count_pieces(tile, hidden, b)
    stop = STEPS - 2 * GAP * routing.blend * pieces
    if not is_column_major(b.strides):
        chunk = first_chunk(tile)
        pairs = gl.cdiv(gl.minimum(tile.chunks, _MOST_CHUNKS_AHEAD), 2)
        early = gl.maximum(stop - GAP * pairs, config.num_stages + 2)
        while (chunk.key != NO_ADAPTER) & (early < STEPS):
            turn = send_steps(ring, steps, turn, early, problem, GATHERS)
            for _i in gl.static_range(2):
                prefetch(chunk, tile, b, routing, problem, WIDTH)
                chunk = next_chunk(chunk, tile)
            early += GAP
    for piece in range(pieces + 1):
        turn = send_steps(ring, steps, turn, stop + 2 * GAP * routing.blend * piece, problem, GATHERS)
        # Without dependent launch this does nothing.
        gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)
        if piece < pieces:
            scale_piece(piece, tile, scales, hidden, b, routing, schedule.rows)
    barrier()  # other threads copy what this one has scaled
    return turn, tile, slots


@gluon.jit
def _in_rows(values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, IN_ROWS), assert_trivial=True)[:, None]


@gluon.jit
def load(
    x: Tiled,
    weight: tma.tensor_descriptor,
    hidden: Hidden,
    b: LoraB,
    routing: Routing,
    ring: Ring,
    schedule: Schedule,
    problem: Problem,
    config: KernelConfig,
) -> None:
    turn = gl.to_tensor(0)
    for number in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        first_place, first_column = tile_origin(number, schedule, problem.out_features, config)
        first_row, rows = rows_of_tile(first_place, ring.x.shape[2], routing, schedule, problem)
        steps = Steps(x, weight, first_row, rows, first_column, number < schedule.whole_tiles, turn)
        # The two ways are kept apart, or Triton would put a fence against the gather before every TMA load.
        if problem.can_gather and first_row == SCATTERED:
            turn, tile, slots = _send_base(
                steps, first_place, hidden, b, routing, ring, schedule, problem, config, True
            )
        else:
            turn, tile, slots = _send_base(
                steps, first_place, hidden, b, routing, ring, schedule, problem, config, False
            )
        turn = send_expand(
            ring, turn,
            Expand(tile, _in_rows(rows), _in_rows(slots), hidden.scaled, b, routing, schedule, problem),
            first_row, config.block_size_n,
        )  # fmt: skip
