"""A warpgroup that sums half of each tile's rows, and stores them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from lora_ops.kernels.bundles import KernelConfig, LoraB, Routing
from lora_ops.kernels.gemm.persistent.ring import (
    CHUNK_RANKS,
    CHUNKS,
    FLAG_BITS,
    IS_LAST,
    ONE_TO_A_THREAD,
    TILE_ROWS,
    Origin,
    Problem,
    Ring,
    Schedule,
    await_stage,
    barrier,
    count_steps,
    in_16_bits,
    read_word,
    reinterpret,
    rows_at,
    stage_of,
    sums_layout,
    tile_origin,
)
from lora_ops.kernels.gemm.persistent.spoilage import checksums_of, report, zero_checksums
from lora_ops.kernels.gemm.persistent.store import Output, store
from lora_ops.kernels.gemm.scales import Scales, add_step, scale_sums, scales_inputs, weight_scales_at

_ROWS = gl.constexpr(TILE_ROWS.value // 2)


@gluon.jit
def _weight_tile(
    ring: Ring,
    stage: gl.tensor,
    PART: gl.constexpr,
    WIDTH: gl.constexpr,
    problem: Problem,
    config: KernelConfig,
) -> gl.shared_memory_descriptor:
    """Views a stage's weight in parts of WIDTH columns, and returns one of them as [K, N]."""
    PARTS: gl.constexpr = config.block_size_n // WIDTH
    COUNT: gl.constexpr = config.num_stages * PARTS
    DEPTH: gl.constexpr = ring.x.shape[2]
    if problem.is_transposed:
        parts = reinterpret(ring.weight, ring.x.dtype, [COUNT, DEPTH, WIDTH], ring.weight.layout)
        return parts.index(stage * PARTS + PART)
    else:
        parts = reinterpret(ring.weight, ring.x.dtype, [COUNT, WIDTH, DEPTH], ring.weight.layout)
        return parts.index(stage * PARTS + PART).permute((1, 0))


@gluon.jit
def _start_step(
    total: gl.tensor,
    ring: Ring,
    turn: gl.tensor,
    problem: Problem,
    config: KernelConfig,
    OFFSET: gl.constexpr,
) -> gl.tensor:
    """Starts a step's MMA, and waits for the one before."""
    stage = await_stage(ring.ready, turn, 0)
    x_tile = ring.x.index(stage).slice(OFFSET, _ROWS)
    weight_tile = _weight_tile(ring, stage, 0, total.shape[1], problem, config)
    return hopper.warpgroup_mma_wait(1, (hopper.warpgroup_mma(x_tile, weight_tile, total, is_async=True),))


@gluon.jit
def _plain_sums(
    ring: Ring,
    turn: gl.tensor,
    problem: Problem,
    config: KernelConfig,
    OFFSET: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tensor:
    """Sums 16-bit products over K. One step's MMA is always in flight."""
    STEPS: gl.constexpr = count_steps(problem.in_features, ring.x.shape[2])
    # Apart from the loop, the first step needs no zeros in the registers.
    total = _start_step(
        gl.zeros((_ROWS, WIDTH), gl.float32, sums_layout(WIDTH)), ring, turn, problem, config, OFFSET
    )
    for step in range(1, STEPS):
        total = _start_step(total, ring, turn + step, problem, config, OFFSET)
        mbarrier.arrive(ring.empty.index(stage_of(ring.empty, turn + step - 1)))
    total = hopper.warpgroup_mma_wait(0, (total,))
    mbarrier.arrive(ring.empty.index(stage_of(ring.empty, turn + STEPS - 1)))
    return total


@gluon.jit
def _promoted_sums(
    ring: Ring,
    turn: gl.tensor,
    scales: Scales,
    place: gl.tuple,
    problem: Problem,
    config: KernelConfig,
    OFFSET: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tensor:
    """Sums FP8 products over K, 128 columns of a step at a time. `place` is the rows, T and the first column.

    While this warpgroup adds them to its total, the other one multiplies.
    """
    STEPS: gl.constexpr = count_steps(problem.in_features, ring.x.shape[2])
    PART: gl.constexpr = min(WIDTH, 128)
    row, rows, first_column = place
    partial = gl.zeros((_ROWS, PART), gl.float32, sums_layout(PART, 32))
    totals: gl.tuple = ()
    for _part in gl.static_range(WIDTH // PART):
        totals += (gl.zeros_like(partial),)
    if scales_inputs(scales.block):  # a tile is then at most one block wide
        x_scales = scales.x + gl.convert_layout(
            row, gl.SliceLayout(1, partial.type.layout), assert_trivial=True
        )
        weight_scales = weight_scales_at(scales, 0, gl.minimum(first_column, problem.out_features - 1), 0)
        x_scale, weight_scale = gl.load(x_scales), gl.load(weight_scales)
    for step in range(STEPS):
        if scales_inputs(scales.block):
            scale, following = x_scale * weight_scale, gl.minimum(step + 1, STEPS - 1)
            x_scale = gl.load(x_scales + following * rows.to(gl.int64))
            weight_scale = gl.load(weight_scales + following * scales.strides[2])
        stage, earlier, totals = await_stage(ring.ready, turn + step, 0), totals, ()
        x_tile = ring.x.index(stage).slice(OFFSET, _ROWS)
        for part in gl.static_range(WIDTH // PART):
            weight_tile = _weight_tile(ring, stage, part, PART, problem, config)
            pending = hopper.warpgroup_mma(x_tile, weight_tile, partial, use_acc=False, is_async=True)
            partial = hopper.warpgroup_mma_wait(0, (pending,))
            if part == WIDTH // PART - 1:
                mbarrier.arrive(ring.empty.index(stage))
            if scales_inputs(scales.block):
                total = add_step(earlier[part], partial, scale[:, None])
            else:
                total = earlier[part] + partial
            # Or LLVM moves the additions behind the next MMA, which then needs registers of its own.
            totals += (gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], gl.float32, False, 1),)
    joined = totals[0] if WIDTH == PART else gl.join(*totals).permute(0, 2, 1).reshape(_ROWS, WIDTH)
    return gl.convert_layout(joined, sums_layout(WIDTH), assert_trivial=True)


@gluon.jit
def _expand_steps(
    total: gl.tensor, ring: Ring, turn: gl.tensor, b: LoraB, config: KernelConfig, OFFSET: gl.constexpr
) -> gl.tuple:
    """Adds the chunks that these rows need.

    Also returns whether there was one, the next turn, the tile's origin, and the next tile.
    """
    PARTS: gl.constexpr = config.block_size_n // total.shape[1]
    hidden_tiles = in_16_bits(ring.x, _ROWS, b, False)
    b_tiles = in_16_bits(ring.weight, total.shape[1], b, True)
    HALF: gl.constexpr = OFFSET // _ROWS
    IN_A_THREAD: gl.constexpr = gl.BlockedLayout([CHUNKS], [32], [4], [0])
    flags, has_chunks, following = gl.to_tensor(0), gl.to_tensor(False), gl.to_tensor(0)
    origin = Origin(gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0))
    while flags & IS_LAST == 0:
        stage = await_stage(ring.ready, turn, 0)
        flags = gl.sum(
            ring.flags.index(stage).load(IN_A_THREAD) << FLAG_BITS * gl.arange(0, CHUNKS, IN_A_THREAD), 0
        )
        place, row, column, following = [read_word(words.index(stage)) for words in ring.notes]
        origin = Origin(place, row, column)
        for i in gl.static_range(CHUNKS):
            if flags & 1 << FLAG_BITS * i + HALF != 0:
                has_chunks = True
                hidden_chunk = hidden_tiles.index(2 * stage + HALF).slice(i * CHUNK_RANKS, CHUNK_RANKS, 1)
                b_chunk = b_tiles.index(stage * PARTS).slice(i * CHUNK_RANKS, CHUNK_RANKS, 1)
                total = hopper.warpgroup_mma(hidden_chunk, b_chunk.permute((1, 0)), total)
        barrier()  # every warp has read the flags
        mbarrier.arrive(ring.empty.index(stage))
        turn += 1
    return total, has_chunks, turn, origin, following


@gluon.jit
def _multiply_tile(
    tile: gl.tensor,
    turn: gl.tensor,
    checksums: gl.tensor,
    output: Output,
    bias: gl.tensor,
    scales: Scales,
    b: LoraB,
    routing: Routing,
    ring: Ring,
    schedule: Schedule,
    problem: Problem,
    config: KernelConfig,
    OFFSET: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tuple:
    """Sums and stores this warpgroup's rows of one tile. Returns the next tile, turn and checksums."""
    SUMS: gl.constexpr = sums_layout(WIDTH)
    SCALES_SUMS: gl.constexpr = scales.x is not None and not scales_inputs(scales.block)
    first_place, first_column = tile_origin(tile, schedule, problem.out_features, config)
    row = rows_at(
        first_place + OFFSET + gl.arange(0, _ROWS, gl.SliceLayout(1, SUMS)), routing, schedule, problem
    )
    # These wait out the steps spread over the threads, where they take few registers.
    column = first_column + gl.arange(0, WIDTH, ONE_TO_A_THREAD)
    is_column = column < problem.out_features
    if bias is not None:
        biases = gl.load(bias + column, mask=is_column, other=0.0).to(gl.float32)
    if SCALES_SUMS:
        x_scales = gl.load(scales.x + row * scales.x_stride)
        weight_scales = gl.load(weight_scales_at(scales, 0, column, 0), mask=is_column, other=0.0)

    if scales.x is None:
        total = _plain_sums(ring, turn, problem, config, OFFSET, WIDTH)
    else:
        place = row, schedule.rows, first_column
        total = _promoted_sums(ring, turn, scales, place, problem, config, OFFSET, WIDTH)
    if SCALES_SUMS:
        total = scale_sums(
            total, gl.convert_layout(weight_scales, gl.SliceLayout(0, SUMS))[None, :], x_scales[:, None]
        )
    if bias is not None:
        total += gl.convert_layout(biases, gl.SliceLayout(0, SUMS))[None, :]
    turn += count_steps(problem.in_features, ring.x.shape[2])
    total, has_chunks, turn, origin, following = _expand_steps(total, ring, turn, b, config, OFFSET)
    checksums += gl.where(has_chunks, checksums_of(total), 0.0)
    store(total.to(output.buffers.dtype), output, origin, OFFSET, routing, schedule, problem)
    return following, turn, checksums


@gluon.jit
def multiply(
    output: Output,
    bias: gl.tensor,
    scales: Scales,
    b: LoraB,
    routing: Routing,
    ring: Ring,
    schedule: Schedule,
    problem: Problem,
    config: KernelConfig,
    OFFSET: gl.constexpr,
) -> None:
    tile, turn, checksums = gl.program_id(0), gl.to_tensor(0), zero_checksums()
    for parts in gl.static_range(1, 3):  # the whole tiles, then the halves
        while tile < (schedule.whole_tiles if parts == 1 else schedule.tiles):
            tile, turn, checksums = _multiply_tile(
                tile, turn, checksums, output, bias, scales, b, routing, ring, schedule, problem, config,
                OFFSET, config.block_size_n // parts,
            )  # fmt: skip
    report(checksums, ring.is_spoiled.index(OFFSET // _ROWS))
    tma.store_wait(0)
