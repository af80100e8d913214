"""The kernel: its shared memory and its partitions."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from lora_ops.kernels.bundles import KernelConfig, LoraB, Routing
from lora_ops.kernels.gemm.persistent.load import load
from lora_ops.kernels.gemm.persistent.multiply import multiply
from lora_ops.kernels.gemm.persistent.ring import STORE_COLUMNS, TILE_ROWS, Problem, Ring, Schedule
from lora_ops.kernels.gemm.scales import Scales

# Of a thread. The MMA of a wide tile needs 154 at the launch, which rules out a fourth warpgroup.
REGISTERS = gl.constexpr(168)


@gluon.jit(do_not_specialize=["num_slots", "whole_tiles"])
def persistent_gemm_kernel(
    hidden: gl.tensor,
    y: tma.tensor_descriptor,
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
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
    ring = Ring(
        gl.allocate_shared_memory(x.dtype, [STAGES, TILE_ROWS, x.block_shape[1]], x.layout),
        gl.allocate_shared_memory(
            x.dtype, [2 * STAGES, weight.block_shape[0], weight.block_shape[1]], weight.layout
        ),
        gl.allocate_shared_memory(gl.int32, [STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.ready.index(stage), 1)
        mbarrier.init(ring.empty.index(stage), 2)
    upper = gl.allocate_shared_memory(y.dtype, [BUFFERS, TILE_ROWS // 2, STORE_COLUMNS], y.layout)
    lower = gl.allocate_shared_memory(y.dtype, [BUFFERS, TILE_ROWS // 2, STORE_COLUMNS], y.layout)
    columns: gl.constexpr = (problem.out_features + config.block_size_n - 1) // config.block_size_n
    schedule = Schedule(y.shape[0], whole_tiles, 2 * gl.cdiv(y.shape[0], TILE_ROWS) * columns - whole_tiles)
    gl.warp_specialize(
        [
            (multiply, ((y, upper), bias, scales, b, ring, schedule, problem, config, gl.constexpr(0))),
            (multiply, ((y, lower), bias, scales, b, ring, schedule, problem, config, TILE_ROWS // 2)),
            (load, (x, weight, hidden, b, routing, num_slots, ring, schedule, problem, config)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
