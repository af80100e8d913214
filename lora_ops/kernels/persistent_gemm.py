"""A persistent GEMM for Hopper, in Gluon, whose last steps are the expand. So y is written once.

A program has three warpgroups around a ring of stages in shared memory. One loads, and two multiply, each
for half of a tile's rows. For every step of K the loader sends a tile of x and one of the weight, by TMA.
Then it sends, for each adapter among the tile's rows, its B and those rows of hidden that are its own, with
zeros for the others. These are more steps of the same sum, so the rows need no sorting.

A zero times a NaN would reach the neighbours. So every tile of B is checked, and a bad one is replaced
with zeros, and its owners' hidden with NaN.

persistent_linear.py has the tile schedule's reasons, and the launch.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fake_impls import layout
from lora_ops import _compat
from lora_ops.kernels.bundles import KernelConfig, LoraB, Partials, Routing, Scales
from lora_ops.kernels.expand import slice_of_b
from lora_ops.kernels.schedule import in_runs, load_slot, tile_and_column

TILE_ROWS = gl.constexpr(128)
STORE_COLUMNS = gl.constexpr(64)
# A stage is 128 bytes deep: so many ranks, of one adapter or of several.
_STAGE_RANKS = gl.constexpr(64)
_RANK_BITS = gl.constexpr(10)
_NO_ADAPTER = gl.constexpr(1 << 30)
# So many steps before a tile's last, the loader asks L2 for B.
_LEAD_STEPS = gl.constexpr(8)
_ONE_TO_A_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_ROW_WORDS, _SLOT_WORDS = gl.constexpr(layout.ROW_WORDS), gl.constexpr(layout.SLOT_WORDS)

_tma_load, _tma_store, _barrier, _reinterpret = _compat.gluon_functions()


class Problem(NamedTuple):
    """The sizes, and the two cases that the input gradient needs."""

    in_features: gl.constexpr
    out_features: gl.constexpr
    is_transposed: gl.constexpr  # the weight is read as [K, N]
    sums_slices: gl.constexpr  # every slice of B spans all N columns


class _Ring(NamedTuple):
    x: gl.shared_memory_descriptor
    weight: gl.shared_memory_descriptor
    adapters: gl.shared_memory_descriptor  # how many a stage of the expand holds. With 0, the tile is done
    ready: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class _Schedule(NamedTuple):
    rows: gl.tensor
    whole_tiles: gl.tensor  # the later ones are half as wide
    tiles: gl.tensor


@triton.jit
def tile_origin(tile: tl.tensor, schedule: _Schedule, N: tl.constexpr, config: KernelConfig) -> tl.tuple:
    """Its first row and column. The last rows' tiles overlap the ones before, as TMA is slow to overhang."""
    WIDTH: tl.constexpr = config.block_size_n
    halves = tl.maximum(tile - schedule.whole_tiles, 0)
    row_tiles = (schedule.rows + TILE_ROWS - 1) // TILE_ROWS
    i, j = tile_and_column(tile - (halves + 1) // 2, row_tiles, (N + WIDTH - 1) // WIDTH, config.group_size_m)
    first_row = tl.maximum(tl.minimum(i * TILE_ROWS, schedule.rows - TILE_ROWS), 0)
    return first_row, j * WIDTH + halves % 2 * (WIDTH // 2)


@gluon.constexpr_function
def _ranks_per_step(rank: int) -> int:
    """More would not fit the registers, beside a stage of B."""
    return 16 if rank <= 16 else 32


@gluon.constexpr_function
def _is_column_major(b_strides: tuple[tuple[int, ...], ...]) -> bool:
    return all(strides[2] == 1 for strides in b_strides)


@gluon.constexpr_function
def _shared_layout(columns: int, transposed: bool) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128 if transposed else 2 * columns, 16, transposed=transposed)


@gluon.constexpr_function
def _in_vectors(rows: int, columns: int, transposed: bool) -> gl.BlockedLayout:
    """Each thread has runs of 16 bytes."""
    if transposed:
        return gl.BlockedLayout([8, 1], [rows // 8, 256 // rows], [1, 4], [0, 1])
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])


@gluon.jit
def _as_expand_tiles(
    stages: gl.shared_memory_descriptor,
    hidden_dtype: gl.constexpr,
    ROWS: gl.constexpr,
    b: LoraB,
    IS_B: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """The same memory as tiles of hidden or of B, of so many rows."""
    RANKS: gl.constexpr = _ranks_per_step(b.rank)
    COUNT: gl.constexpr = stages.numel * stages.dtype.primitive_bitwidth // (16 * ROWS * RANKS)
    return _reinterpret(
        stages,
        hidden_dtype,
        [COUNT, ROWS, RANKS],
        _shared_layout(RANKS, IS_B and _is_column_major(b.strides)),
    )


@gluon.jit
def _await(barriers: gl.shared_memory_descriptor, turn: gl.tensor, LAPS_AHEAD: gl.constexpr) -> gl.tensor:
    """A turn's stage, once it is ready or empty. All start empty, so the loader is a lap ahead."""
    stage = turn % barriers.shape[0]
    mbarrier.wait(barriers.index(stage), (turn // barriers.shape[0] + LAPS_AHEAD) & 1)
    return stage


# The loader


@gluon.jit
def _load_steps(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    ring: _Ring,
    turn: gl.tensor,
    place: gl.tuple,
    steps: gl.tuple,
    problem: Problem,
) -> gl.tensor:
    """The loop has a copy for either width: a step's instructions take nearly as long as its MMA."""
    first_row, first_column, is_whole = place
    DEPTH: gl.constexpr = x.block_shape[1]
    for halves in gl.static_range(1, 3):
        if is_whole == (halves == 2):
            for k in range(steps[0] * DEPTH, steps[1] * DEPTH, DEPTH):
                stage = _await(ring.empty, turn, 1)
                ready = ring.ready.index(stage)
                mbarrier.expect(ready, x.block_type.nbytes + halves * weight.block_type.nbytes)
                _tma_load(x, [first_row, k], ready, ring.x.index(stage))
                for half in gl.static_range(halves):
                    column = first_column + half * (weight.block_type.numel // DEPTH)
                    _tma_load(
                        weight,
                        [k, column] if problem.is_transposed else [column, k],
                        ready,
                        ring.weight.index(2 * stage + half),
                    )
                turn += 1
    return turn


@gluon.jit
def _load_slots(
    routing: Routing, rows: gl.tensor, num_slots: gl.tensor, first_row: gl.tensor, LAYOUT: gl.constexpr
) -> gl.tensor:
    """A tile's rows' slots, from the routing's last words. They are yet to be checked against L."""
    if routing.capacity is None:
        places = rows
    else:
        places = routing.capacity
    row = first_row + gl.arange(0, TILE_ROWS, LAYOUT)
    return gl.load(
        routing.words + (_ROW_WORDS - 1) * places + _SLOT_WORDS * (num_slots + 1) + row,
        mask=row < rows,
        other=-1,
    )


@gluon.jit
def _following(keys: gl.tensor, key: gl.tensor) -> gl.tensor:
    return gl.min(gl.where(keys > key, keys, _NO_ADAPTER), 0)


@gluon.jit
def _columns_of_b(b: LoraB, slot: gl.tensor, s: gl.tensor, column: gl.tensor, problem: Problem) -> gl.tuple:
    """Where y's columns start in one slice of B, the stride along the ranks, and which columns it has."""
    matrix, column_stride, rank_stride, offset, size = slice_of_b(b, (slot, gl.to_tensor(0)), s)
    if not problem.sums_slices:
        column -= offset
    return matrix + column.to(gl.int64) * column_stride, rank_stride, (column >= 0) & (column < size)


@gluon.jit
def _prefetch_b(b: LoraB, slots: gl.tensor, span: gl.tuple, problem: Problem, WIDTH: gl.constexpr) -> None:
    first_column, width, first_slice, last_slice = span
    index = gl.arange(0, WIDTH, _ONE_TO_A_THREAD)
    slot = _following(slots, -1)
    while slot != _NO_ADAPTER:
        for s in range(first_slice, last_slice + 1):
            pointers, _, is_column = _columns_of_b(b, slot, s, first_column + index, problem)
            gl.inline_asm_elementwise(
                "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0", "=r,l,r",
                [pointers, (is_column & (index < width)).to(gl.int32)], gl.int32, False, 1,
            )  # fmt: skip
        slot = _following(slots, slot)


@gluon.jit
def _slices_in(b: LoraB, first_column: gl.tensor, width: gl.tensor, problem: Problem) -> gl.tuple:
    """The first and the last slice that these columns touch."""
    first, last, end = gl.to_tensor(0), gl.to_tensor(0), 0
    for s in gl.static_range(len(b.pointers) - 1):
        end += b.out_features[s]
        first += (end <= first_column).to(gl.int32)
        last += (end < first_column + width).to(gl.int32)
    if problem.sums_slices:
        return gl.to_tensor(0), gl.to_tensor(len(b.pointers) - 1)
    else:
        return first, last


@gluon.jit
def _load_hidden(
    hidden: Partials,
    b: LoraB,
    rows: gl.tensor,
    s: gl.tensor,
    first_row: gl.tensor,
    first_rank: gl.tensor,
    ranks: gl.tensor,
) -> gl.tensor:
    """In float32, and zero past each row's rank."""
    LAYOUT: gl.constexpr = ranks.type.layout.parent
    row = first_row + gl.arange(0, TILE_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    r = (
        gl.multiple_of(first_rank, 16)
        + gl.arange(0, _ranks_per_step(b.rank), gl.SliceLayout(0, LAYOUT))[None, :]
    )
    pointers, mask = (
        hidden.pointer + (s * rows.to(gl.int64) + row) * b.rank + r,
        in_runs(r, ranks[:, None], b.rank),
    )
    total = gl.load(pointers, mask=mask, other=0.0).to(gl.float32)
    for _ in gl.static_range(1, hidden.count):
        pointers += rows.to(gl.int64) * (len(b.pointers) * b.rank)
        total += gl.load(pointers, mask=mask, other=0.0)
    return gl.where(r < ranks[:, None], total, 0.0)


@gluon.jit
def _is_finite(tiles: gl.tuple) -> gl.tensor:
    total = tiles[0] * 0
    for i in gl.static_range(1, len(tiles)):
        total = gl.fma(tiles[i], gl.zeros_like(total), total)
    return gl.sum(total.reshape(total.numel), 0) == 0


@gluon.jit
def _send_adapters(
    ring: _Ring,
    turn: gl.tensor,
    keys: gl.tuple,
    b: LoraB,
    routing: Routing,
    h: gl.tensor,
    slots: gl.tensor,
    part: gl.tuple,
    problem: Problem,
    WIDTH: gl.constexpr,
) -> None:
    """One stage. A key is a slot and its rank; those that are left over are `_NO_ADAPTER`."""
    s, first_rank, first_column, width = part
    RANKS: gl.constexpr = h.shape[1]
    LAYOUT: gl.constexpr = _in_vectors(WIDTH, RANKS, _is_column_major(b.strides))
    index = gl.arange(0, WIDTH, gl.SliceLayout(1, LAYOUT))[:, None]
    r = gl.multiple_of(first_rank, 16) + gl.arange(0, RANKS, gl.SliceLayout(0, LAYOUT))[None, :]
    b_tiles: gl.tuple = ()
    count = 0
    for i in gl.static_range(len(keys)):
        slot, rank = keys[i] >> _RANK_BITS, keys[i] % (1 << _RANK_BITS)
        pointers, rank_stride, is_column = _columns_of_b(b, slot, s, first_column + index, problem)
        mask = is_column & (index < width) & in_runs(r, rank, b.rank)
        b_tile = gl.load(pointers + r * rank_stride, mask=mask, other=0.0, cache_modifier=".cg")
        if h.dtype == gl.float16 and routing.scaling is not None:
            b_tile = (b_tile * _scale_of_b(load_slot(routing, slot, rank > 0, b.rank)[0])).to(h.dtype)
        b_tiles += (b_tile,)
        count += (rank > 0).to(gl.int32)

    stage = _await(ring.empty, turn, 1)
    hidden_stages, b_stages = (
        _as_expand_tiles(ring.x, h.dtype, TILE_ROWS, b, False),
        _as_expand_tiles(ring.weight, h.dtype, WIDTH, b, True),
    )
    for i in gl.static_range(len(keys)):
        if i < count:
            b_stages.index(stage * len(keys) + i).store(b_tiles[i])
            hidden_stages.index(stage * len(keys) + i).store(
                gl.where(slots[:, None] == keys[i] >> _RANK_BITS, h, 0.0)
            )
    if not _is_finite(b_tiles):
        for i in gl.static_range(len(keys)):
            # What lies past the rank is nobody's, and the load may have taken the rest of a run.
            b_tile = b_stages.index(stage * len(keys) + i).load(LAYOUT)
            b_tile = gl.where(r < keys[i] % (1 << _RANK_BITS), b_tile, 0.0)
            if not _is_finite((b_tile,)):
                b_tile = gl.zeros_like(b_tile)
                is_own = slots[:, None] == keys[i] >> _RANK_BITS
                hidden_stages.index(stage * len(keys) + i).store(
                    gl.where(is_own, float("nan"), gl.zeros_like(h))
                )
            b_stages.index(stage * len(keys) + i).store(b_tile)
    _send(ring, stage, count)


@gluon.jit
def _scale_of_b(scale: gl.tensor) -> gl.tensor:
    """In float16, hidden may be too large to scale up, and B too small to scale down."""
    return gl.maximum(gl.abs(scale), 1.0)


@gluon.jit
def _send(ring: _Ring, stage: gl.tensor, count: gl.tensor) -> None:
    ring.adapters.index(stage).store(gl.full([1], count, gl.int32, _ONE_TO_A_THREAD))
    hopper.fence_async_shared()
    _barrier()
    mbarrier.arrive(ring.ready.index(stage))


@gluon.jit
def _load(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    hidden: Partials,
    b: LoraB,
    routing: Routing,
    num_slots: gl.tensor,
    ring: _Ring,
    schedule: _Schedule,
    problem: Problem,
    config: KernelConfig,
) -> None:
    WIDTH: gl.constexpr = config.block_size_n
    RANKS: gl.constexpr = _ranks_per_step(b.rank)
    DTYPE: gl.constexpr = b.pointers[0].dtype.element_ty
    STEPS: gl.constexpr = (problem.in_features + x.block_shape[1] - 1) // x.block_shape[1]
    EARLY_STEPS: gl.constexpr = max(STEPS - _LEAD_STEPS, STEPS // 2)
    # The slots are held twice: whole in every warp, to list the adapters, and a row to a thread, for hidden.
    WHOLE: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [32, 1], [4, 1], [1, 0]))
    turn = gl.to_tensor(0)
    for tile in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        first_row, first_column = tile_origin(tile, schedule, problem.out_features, config)
        is_whole = tile < schedule.whole_tiles
        place, width = (first_row, first_column, is_whole), gl.where(is_whole, WIDTH, WIDTH // 2)
        listed = _load_slots(routing, schedule.rows, num_slots, first_row, WHOLE)
        slots = _load_slots(routing, schedule.rows, num_slots, first_row, BY_ROW)
        turn = _load_steps(x, weight, ring, turn, place, (0, EARLY_STEPS), problem)

        is_listed = (listed >= 0) & (listed < num_slots)
        _, listed_ranks = load_slot(routing, listed, is_listed, b.rank)
        scales, ranks = load_slot(routing, slots, (slots >= 0) & (slots < num_slots), b.rank)
        first_slice, last_slice = _slices_in(b, first_column, width, problem)
        if config.split == 1 and not _is_column_major(b.strides):
            span = first_column, width, first_slice, last_slice
            _prefetch_b(b, gl.where(is_listed, listed, _NO_ADAPTER), span, problem, WIDTH)
        turn = _load_steps(x, weight, ring, turn, place, (EARLY_STEPS, STEPS), problem)

        # For the shrink, which may still be running. Without dependent launch this does nothing.
        gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)
        for s in range(first_slice, last_slice + 1):
            for first_rank in range(0, gl.max(listed_ranks, 0), RANKS):
                h = _load_hidden(hidden, b, schedule.rows, s, first_row, first_rank, ranks)
                if routing.scaling is not None:
                    h *= (scales / _scale_of_b(scales) if gl.float16 == DTYPE else scales)[:, None]
                h, part = h.to(DTYPE), (s, first_rank, first_column, width)
                all_keys = gl.where(
                    listed_ranks > first_rank, (listed << _RANK_BITS) + listed_ranks, _NO_ADAPTER
                )
                key = _following(all_keys, -1)
                while key != _NO_ADAPTER:
                    keys: gl.tuple = ()
                    for _i in gl.static_range(_STAGE_RANKS // RANKS):
                        keys += (key,)
                        key = _following(all_keys, key)
                    _send_adapters(ring, turn, keys, b, routing, h, slots, part, problem, WIDTH)
                    turn += 1
        _send(ring, _await(ring.empty, turn, 1), 0)
        turn += 1


# The two that multiply


@gluon.jit
def _weight_tile(
    ring: _Ring, stage: gl.tensor, WIDTH: gl.constexpr, problem: Problem, config: KernelConfig
) -> gl.shared_memory_descriptor:
    """[K, N]. A tile of half the width is in the first half of its stage."""
    PARTS: gl.constexpr = config.block_size_n // WIDTH
    COUNT: gl.constexpr = config.num_stages * PARTS
    DEPTH: gl.constexpr = ring.x.shape[2]
    if problem.is_transposed:
        return _reinterpret(ring.weight, ring.x.dtype, [COUNT, DEPTH, WIDTH], ring.weight.layout).index(
            stage * PARTS
        )
    else:
        return (
            _reinterpret(ring.weight, ring.x.dtype, [COUNT, WIDTH, DEPTH], ring.weight.layout)
            .index(stage * PARTS)
            .permute((1, 0))
        )


@gluon.jit
def _base_steps(
    total: gl.tensor,
    ring: _Ring,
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
    if scales.has_blocks:
        row, rows, first_column = place
        x_scales = scales.x + gl.minimum(row, rows - 1)
        weight_scales = (
            scales.weight
            + gl.minimum(first_column, problem.out_features - 1) // 128 * scales.weight_strides[0]
        )
        x_scale, weight_scale, partial = gl.load(x_scales), gl.load(weight_scales), total
        for step in range(STEPS):
            stage = _await(ring.ready, turn + step, 0)
            weight_tile = _weight_tile(ring, stage, total.shape[1], problem, config)
            pending = hopper.warpgroup_mma(
                ring.x.index(stage).slice(OFFSET, ROWS), weight_tile, partial, use_acc=False, is_async=True
            )
            scale, following = x_scale * weight_scale, gl.minimum(step + 1, STEPS - 1)
            x_scale = gl.load(x_scales + following * rows.to(gl.int64))
            weight_scale = gl.load(weight_scales + following * scales.weight_strides[1])
            partial = hopper.warpgroup_mma_wait(0, (pending,))
            mbarrier.arrive(ring.empty.index(stage))
            total = gl.fma(partial, scale[:, None], total)
    else:
        for step in range(STEPS):
            stage = _await(ring.ready, turn + step, 0)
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
    total: gl.tensor, ring: _Ring, turn: gl.tensor, b: LoraB, config: KernelConfig, OFFSET: gl.constexpr
) -> gl.tuple:
    DTYPE: gl.constexpr = b.pointers[0].dtype.element_ty
    PER_STAGE: gl.constexpr = _STAGE_RANKS // _ranks_per_step(b.rank)
    PARTS: gl.constexpr = config.block_size_n // total.shape[1]
    hidden_stages = _as_expand_tiles(ring.x, DTYPE, TILE_ROWS, b, False)
    b_stages = _as_expand_tiles(ring.weight, DTYPE, total.shape[1], b, True)
    count = gl.to_tensor(1)
    while count > 0:
        stage = _await(ring.ready, turn, 0)
        count = gl.max(ring.adapters.index(stage).load(_ONE_TO_A_THREAD), 0)
        for i in range(stage * PER_STAGE, stage * PER_STAGE + count):
            hidden_tile = hidden_stages.index(i).slice(OFFSET, total.shape[0])
            total = hopper.warpgroup_mma(hidden_tile, b_stages.index(i * PARTS).permute((1, 0)), total)
        _barrier()  # every warp has read the count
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
        _tma_store(y, [row, column + BLOCK * STORE_COLUMNS], buffer)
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
    ring: _Ring,
    schedule: _Schedule,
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
    column = first_column + gl.arange(0, WIDTH, _ONE_TO_A_THREAD)
    is_column = column < problem.out_features
    if bias is not None:
        biases = gl.load(bias + column, mask=is_column, other=0.0).to(gl.float32)
    if scales.x is not None and not scales.has_blocks:
        x_scales = gl.load(scales.x + row, mask=row < schedule.rows, other=0.0)
        weight_scales = gl.load(scales.weight + column * scales.weight_strides[0], mask=is_column, other=0.0)

    total = gl.zeros((ROWS, WIDTH), gl.float32, BASE)
    total, turn = _base_steps(
        total, ring, turn, scales, (row, schedule.rows, first_column), problem, config, OFFSET
    )
    if scales.x is not None and not scales.has_blocks:
        # Adding zero turns -0 into 0, as a neighbour's expand would.
        total = gl.fma(
            total * gl.convert_layout(weight_scales, gl.SliceLayout(0, BASE))[None, :], x_scales[:, None], 0.0
        )
    if bias is not None:
        total += gl.convert_layout(biases, gl.SliceLayout(0, BASE))[None, :]
    total, turn = _expand_steps(
        gl.convert_layout(total, SUMS, assert_trivial=True), ring, turn, b, config, OFFSET
    )
    _store(total.to(y.dtype), y, buffers, first_row + OFFSET, first_column, 0)
    return turn


@gluon.jit
def _multiply(
    output: gl.tuple,
    bias: gl.tensor,
    scales: Scales,
    b: LoraB,
    ring: _Ring,
    schedule: _Schedule,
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


@gluon.jit(do_not_specialize=["num_slots", "whole_tiles"])
def persistent_gemm_kernel(
    hidden: Partials,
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
    """The weight's descriptor has blocks of half a tile."""
    STAGES: gl.constexpr = config.num_stages
    BUFFERS: gl.constexpr = 4 if STAGES <= 3 else 2
    ring = _Ring(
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
    schedule = _Schedule(y.shape[0], whole_tiles, 2 * gl.cdiv(y.shape[0], TILE_ROWS) * columns - whole_tiles)
    gl.warp_specialize(
        [
            (_multiply, ((y, upper), bias, scales, b, ring, schedule, problem, config, gl.constexpr(0))),
            (_multiply, ((y, lower), bias, scales, b, ring, schedule, problem, config, TILE_ROWS // 2)),
            (_load, (x, weight, hidden, b, routing, num_slots, ring, schedule, problem, config)),
        ],
        [4, 4],
        [176, 152],
    )
