"""The warpgroup that fills the ring.

The multiplying warpgroups wait for whatever the loader does after a tile's last step of K. So it prepares the
expand before that, in pieces that are short enough for the ring to outlast them. With one warp on each
scheduler it takes about five cycles for an instruction, so its loops are kept short.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lora_ops.kernels.bundles import KernelConfig, LoraB, Routing
from lora_ops.kernels.gemm.persistent.chunks import open_tile, slots_of
from lora_ops.kernels.gemm.persistent.claims import open_claims
from lora_ops.kernels.gemm.persistent.expand import Expand, send_expand
from lora_ops.kernels.gemm.persistent.hidden import (
    Hidden,
    count_pieces,
    load_piece,
    rows_of_pieces,
    store_piece,
)
from lora_ops.kernels.gemm.persistent.ring import (
    IN_ROWS,
    SCATTERED,
    Origin,
    Problem,
    Ring,
    Schedule,
    barrier,
    count_steps,
    tile_origin,
)
from lora_ops.kernels.gemm.persistent.steps import Inputs, Steps, rows_of_tile, send_steps


@gluon.jit
def _await_shrink() -> None:
    """Does nothing without dependent launch."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def _send_base(
    steps: Steps,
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
    GAP: gl.constexpr = 1024 // WIDTH  # so many steps outlast a trip to L2
    turn = send_steps(ring, steps, steps.first_turn, config.num_stages + 2, problem, GATHERS)
    slots = slots_of(steps.rows, 0, routing, schedule)
    tile = open_tile(steps.origin, gl.where(steps.is_whole, WIDTH, WIDTH // 2), b, routing, schedule, problem)
    # Hidden is read as late as can be, because the shrink may still be running.
    if hidden.partials is not None:
        row = rows_of_pieces(steps.origin.place, hidden, b, routing, schedule, problem)
        pieces = count_pieces(tile, hidden, b, routing)
        for number in range(pieces):
            stop = STEPS - 2 * GAP * (pieces - number)
            turn = send_steps(ring, steps, turn, stop, problem, GATHERS)
            _await_shrink()
            piece = load_piece(number, row, tile, hidden, b, routing, schedule)
            turn = send_steps(ring, steps, turn, stop + GAP, problem, GATHERS)
            store_piece(piece, row, hidden, b, routing, schedule)
    turn = send_steps(ring, steps, turn, STEPS, problem, GATHERS)
    _await_shrink()
    barrier()  # other threads copy what this one has scaled
    return turn, tile, slots


@gluon.jit
def _in_rows(values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, IN_ROWS), assert_trivial=True)[:, None]


@gluon.jit
def load(
    inputs: Inputs,
    claim_words: gl.tensor,
    is_careful: gl.tensor,
    hidden: Hidden,
    b: LoraB,
    routing: Routing,
    ring: Ring,
    schedule: Schedule,
    problem: Problem,
    config: KernelConfig,
) -> None:
    turn, number = gl.to_tensor(0), gl.program_id(0)
    claims = open_claims(claim_words, is_careful, routing, schedule, problem)
    while number < schedule.tiles:
        first_place, first_column = tile_origin(number, schedule, problem.out_features, config)
        first_row, rows = rows_of_tile(first_place, ring.x.shape[2], routing, schedule, problem)
        origin = Origin(first_place, first_row, first_column)
        steps = Steps(inputs, origin, rows, number < schedule.whole_tiles, turn)
        # The two ways are kept apart, or Triton would put a fence against the gather before every TMA load.
        if problem.can_gather and first_row == SCATTERED:
            turn, tile, slots = _send_base(steps, hidden, b, routing, ring, schedule, problem, config, True)
        else:
            turn, tile, slots = _send_base(steps, hidden, b, routing, ring, schedule, problem, config, False)
        turn, number = send_expand(
            ring, turn,
            Expand(tile, _in_rows(rows), _in_rows(slots), hidden.scaled, b, routing, schedule, problem),
            number, origin, claims, is_careful, config.block_size_n,
        )  # fmt: skip
