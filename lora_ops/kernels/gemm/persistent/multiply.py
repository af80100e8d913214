"""A warpgroup that sums half of each tile's rows, and stores them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from lora_ops.kernels.bundles import KernelConfig, LoraB
from lora_ops.kernels.gemm.persistent.ring import (
    CHUNKS,
    IS_LAST,
    ONE_TO_A_THREAD,
    STORE_COLUMNS,
    TILE_ROWS,
    Problem,
    Ring,
    Schedule,
    as_chunks,
    await_stage,
    barrier,
    reinterpret,
    tile_origin,
    tma_store,
)
from lora_ops.kernels.gemm.scales import Scales, add_step, scale_sums, scales_inputs, weight_scales_at


@gluon.jit
def _weight_tile(
    ring: Ring, stage: gl.tensor, WIDTH: gl.constexpr, problem: Problem, config: KernelConfig
) -> gl.shared_memory_descriptor:
    """[K, N]. A tile of half the width is in the first half of its stage."""
    PARTS: gl.constexpr = config.block_size_n // WIDTH
    COUNT: gl.constexpr = config.num_stages * PARTS
    DEPTH: gl.constexpr = ring.x.shape[2]
    if problem.is_transposed:
        return reinterpret(ring.weight, ring.x.dtype, [COUNT, DEPTH, WIDTH], ring.weight.layout).index(
            stage * PARTS
        )
    else:
        return (
            reinterpret(ring.weight, ring.x.dtype, [COUNT, WIDTH, DEPTH], ring.weight.layout)
            .index(stage * PARTS)
            .permute((1, 0))
        )


@gluon.jit
def _base_steps(
    total: gl.tensor,
    ring: Ring,
    turn: gl.tensor,
    scales: Scales,
    place: gl.tuple,
    problem: Problem,
    config: KernelConfig,
    OFFSET: gl.constexpr,
) -> gl.tuple:
    ROWS: gl.constexpr = total.shape[0]
    STEPS: gl.constexpr = (problem.in_features + ring.x.shape[2] - 1) // ring.x.shape[2]
    STAGES: gl.constexpr = config.num_stages
    if scales_inputs(scales.block):
        row, rows, first_column = place
        x_scales = scales.x + gl.minimum(row, rows - 1)
        weight_scales = weight_scales_at(scales, 0, gl.minimum(first_column, problem.out_features - 1), 0)
        x_scale, weight_scale, partial = gl.load(x_scales), gl.load(weight_scales), total
        for step in range(STEPS):
            stage = await_stage(ring.ready, turn + step, 0)
            weight_tile = _weight_tile(ring, stage, total.shape[1], problem, config)
            pending = hopper.warpgroup_mma(
                ring.x.index(stage).slice(OFFSET, ROWS), weight_tile, partial, use_acc=False, is_async=True
            )
            scale, following = x_scale * weight_scale, gl.minimum(step + 1, STEPS - 1)
            x_scale = gl.load(x_scales + following * rows.to(gl.int64))
            weight_scale = gl.load(weight_scales + following * scales.strides[2])
            partial = hopper.warpgroup_mma_wait(0, (pending,))
            mbarrier.arrive(ring.empty.index(stage))
            total = add_step(total, partial, scale[:, None])
    else:
        for step in range(STEPS):
            stage = await_stage(ring.ready, turn + step, 0)
            weight_tile = _weight_tile(ring, stage, total.shape[1], problem, config)
            pending = hopper.warpgroup_mma(
                ring.x.index(stage).slice(OFFSET, ROWS), weight_tile, total, use_acc=step > 0, is_async=True
            )
            total = hopper.warpgroup_mma_wait(1, (pending,))
            mbarrier.arrive(ring.empty.index((turn + step + STAGES - 1) % STAGES), pred=step > 0)
        total = hopper.warpgroup_mma_wait(0, (total,))
        mbarrier.arrive(ring.empty.index((turn + STEPS - 1) % STAGES))
    return total, turn + STEPS


@gluon.jit
def _expand_steps(
    total: gl.tensor, ring: Ring, turn: gl.tensor, b: LoraB, config: KernelConfig, OFFSET: gl.constexpr
) -> gl.tuple:
    PARTS: gl.constexpr = config.block_size_n // total.shape[1]
    h_chunks, b_chunks = (
        as_chunks(ring.x, TILE_ROWS, b, False),
        as_chunks(ring.weight, total.shape[1], b, True),
    )
    count = gl.to_tensor(0)
    while count < IS_LAST:
        stage = await_stage(ring.ready, turn, 0)
        count = gl.max(ring.chunks.index(stage).load(ONE_TO_A_THREAD), 0)
        for i in range(stage * CHUNKS, stage * CHUNKS + count % IS_LAST):
            h_chunk = h_chunks.index(i).slice(OFFSET, total.shape[0])
            total = hopper.warpgroup_mma(h_chunk, b_chunks.index(i * PARTS).permute((1, 0)), total)
        barrier()  # every warp has read the count
        mbarrier.arrive(ring.empty.index(stage))
        turn += 1
    return total, turn


@gluon.jit
def _store(
    values: gl.tensor,
    y: tma.tensor_descriptor,
    buffers: gl.shared_memory_descriptor,
    row: gl.tensor,
    column: gl.tensor,
    BLOCK: gl.constexpr,
) -> None:
    """Block by block through shared memory, while TMA still reads the blocks before."""
    BLOCKS: gl.constexpr = values.shape[1] // STORE_COLUMNS
    if BLOCKS == 1:
        buffer = buffers.index(BLOCK % buffers.shape[0])
        tma.store_wait(0 if BLOCK == 0 else buffers.shape[0] - 1)
        buffer.store(values)
        hopper.fence_async_shared()
        tma_store(y, [row, column + BLOCK * STORE_COLUMNS], buffer)
    else:
        left, right = values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()
        _store(left, y, buffers, row, column, BLOCK)
        _store(right, y, buffers, row, column, BLOCK + BLOCKS // 2)


@gluon.jit
def _multiply_tile(
    tile: gl.tensor,
    turn: gl.tensor,
    output: gl.tuple,
    bias: gl.tensor,
    scales: Scales,
    b: LoraB,
    ring: Ring,
    schedule: Schedule,
    problem: Problem,
    config: KernelConfig,
    OFFSET: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tensor:
    y, buffers = output
    ROWS: gl.constexpr = TILE_ROWS // 2
    BASE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, ring.x.shape[2] // 4])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    first_row, first_column = tile_origin(tile, schedule, problem.out_features, config)
    row = first_row + OFFSET + gl.arange(0, ROWS, gl.SliceLayout(1, BASE))
    # These wait out the steps spread over the threads, where they take few registers.
    column = first_column + gl.arange(0, WIDTH, ONE_TO_A_THREAD)
    is_column = column < problem.out_features
    if bias is not None:
        biases = gl.load(bias + column, mask=is_column, other=0.0).to(gl.float32)
    if scales.x is not None and not scales_inputs(scales.block):
        x_scales = gl.load(scales.x + row * scales.x_stride, mask=row < schedule.rows, other=0.0)
        weight_scales = gl.load(weight_scales_at(scales, 0, column, 0), mask=is_column, other=0.0)

    total = gl.zeros((ROWS, WIDTH), gl.float32, BASE)
    total, turn = _base_steps(
        total, ring, turn, scales, (row, schedule.rows, first_column), problem, config, OFFSET
    )
    if scales.x is not None and not scales_inputs(scales.block):
        total = scale_sums(
            total, gl.convert_layout(weight_scales, gl.SliceLayout(0, BASE))[None, :], x_scales[:, None]
        )
    if bias is not None:
        total += gl.convert_layout(biases, gl.SliceLayout(0, BASE))[None, :]
    total, turn = _expand_steps(
        gl.convert_layout(total, SUMS, assert_trivial=True), ring, turn, b, config, OFFSET
    )
    _store(total.to(y.dtype), y, buffers, first_row + OFFSET, first_column, 0)
    return turn


@gluon.jit
def multiply(
    output: gl.tuple,
    bias: gl.tensor,
    scales: Scales,
    b: LoraB,
    ring: Ring,
    schedule: Schedule,
    problem: Problem,
    config: KernelConfig,
    OFFSET: gl.constexpr,
) -> None:
    turn = gl.to_tensor(0)
    for tile in range(gl.program_id(0), schedule.whole_tiles, gl.num_programs(0)):
        turn = _multiply_tile(
            tile, turn, output, bias, scales, b, ring, schedule, problem, config, OFFSET, config.block_size_n
        )
    last = schedule.whole_tiles + gl.program_id(0)
    if last < schedule.tiles:
        HALF: gl.constexpr = config.block_size_n // 2
        _multiply_tile(last, turn, output, bias, scales, b, ring, schedule, problem, config, OFFSET, HALF)
    tma.store_wait(0)
