"""The kernel: its shared memory and its partitions."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from lora_ops.kernels.bundles import KernelConfig, LoraB, Routing
from lora_ops.kernels.gemm.persistent.hidden import Hidden
from lora_ops.kernels.gemm.persistent.load import load
from lora_ops.kernels.gemm.persistent.multiply import multiply
from lora_ops.kernels.gemm.persistent.ring import (
    CHUNKS,
    STORE_COLUMNS,
    TILE_ROWS,
    Origin,
    Problem,
    Ring,
    Schedule,
    Tiled,
    read_word,
)
from lora_ops.kernels.gemm.persistent.steps import Inputs
from lora_ops.kernels.gemm.persistent.store import Output
from lora_ops.kernels.gemm.scales import Scales

# Of a thread. The MMA of a wide tile needs 154 at the launch, which rules out a fourth warpgroup.
REGISTERS = gl.constexpr(168)
_NOTES = gl.constexpr(len(Origin._fields) + 1)
# Each multiplying warpgroup's first row in a tile.
_UPPER, _LOWER = gl.constexpr(0), gl.constexpr(TILE_ROWS.value // 2)
# What the loader gives to each of the others, for a step's FP8 sums beside a wide tile's.
_LENT_REGISTERS = gl.constexpr(48)


@gluon.jit(do_not_specialize=["num_slots", "whole_tiles"])
def persistent_gemm_kernel(
    hidden: Hidden,
    claims: gl.tensor,
    y: gl.tensor,
    y_tiles: tma.tensor_descriptor,
    x: gl.tensor,
    x_tiles: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    half_weight: tma.tensor_descriptor,
    bias: gl.tensor,
    scales: Scales,
    b: LoraB,
    routing: Routing,
    num_slots: gl.tensor,
    whole_tiles: gl.tensor,
    problem: Problem,
    config: KernelConfig,
) -> None:
    STAGES: gl.constexpr = config.num_stages
    BUFFERS: gl.constexpr = 4 if STAGES <= 3 else 2
    LENT: gl.constexpr = _LENT_REGISTERS if scales.x is not None and config.block_size_n == 256 else 0
    WORD: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    notes: gl.tuple = ()
    for _i in gl.static_range(_NOTES):
        notes += (gl.allocate_shared_memory(gl.int32, [STAGES, 1], WORD),)
    ring = Ring(
        gl.allocate_shared_memory(x_tiles.dtype, [STAGES, TILE_ROWS, x_tiles.block_shape[1]], x_tiles.layout),
        gl.allocate_shared_memory(
            x_tiles.dtype, [STAGES, weight.block_shape[0], weight.block_shape[1]], weight.layout
        ),
        gl.allocate_shared_memory(gl.int32, [STAGES, CHUNKS], WORD),
        notes,
        gl.allocate_shared_memory(gl.int32, [2, 1], WORD),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    SHAPE: gl.constexpr = [BUFFERS, TILE_ROWS // 2, STORE_COLUMNS]
    upper = Output(Tiled(y_tiles, y), gl.allocate_shared_memory(y_tiles.dtype, SHAPE, y_tiles.layout))
    lower = Output(Tiled(y_tiles, y), gl.allocate_shared_memory(y_tiles.dtype, SHAPE, y_tiles.layout))
    columns: gl.constexpr = (problem.out_features + config.block_size_n - 1) // config.block_size_n
    rows = y_tiles.shape[0]
    tiles = 2 * gl.cdiv(rows, TILE_ROWS) * columns - whole_tiles
    schedule = Schedule(rows, num_slots, whole_tiles, tiles)
    inputs = Inputs(Tiled(x_tiles, x), weight, half_weight)
    # A second pass follows only if a NaN in B may have reached other adapters' rows: see spoilage.py.
    is_careful, runs_again = gl.to_tensor(False), gl.to_tensor(True)
    while runs_again:
        for stage in gl.static_range(STAGES):
            mbarrier.init(ring.ready.index(stage), 1)
            mbarrier.init(ring.empty.index(stage), 2)
        gl.warp_specialize(
            [
                (load, (inputs, claims, is_careful, hidden, b, routing, ring, schedule, problem, config)),
                (multiply, (upper, bias, scales, b, routing, ring, schedule, problem, config, _UPPER)),
                (multiply, (lower, bias, scales, b, routing, ring, schedule, problem, config, _LOWER)),
            ],
            [4, 4],
            [REGISTERS + LENT, REGISTERS + LENT],
        )
        is_spoiled = read_word(ring.is_spoiled.index(0)) + read_word(ring.is_spoiled.index(1)) > 0
        is_careful, runs_again = gl.to_tensor(True), is_spoiled & ~is_careful
        if runs_again:
            for stage in gl.static_range(STAGES):
                mbarrier.invalidate(ring.ready.index(stage))
                mbarrier.invalidate(ring.empty.index(stage))
