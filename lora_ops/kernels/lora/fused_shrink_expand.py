"""Shrink and expand in one launch: a program takes a tile through one slice, with hidden in registers.

It streams A and then B without a pause for the rest of the GPU, which pays once there are enough
tiles to keep every multiprocessor busy. `split` programs share a slice's columns, and each shrinks for
itself.
"""

import triton
import triton.language as tl
from torch import Tensor

from lora_ops.core.arithmetic import power_of_two
from lora_ops.core.configs import CONFIG_VALUES, Config
from lora_ops.core.operands import Operands
from lora_ops.core.shapes import Op, Shape
from lora_ops.core.target import Target
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import KernelConfig, LoraA, LoraB, Matrix, Routing
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora import heuristics, spaces
from lora_ops.kernels.lora.epilogue import add_adapter, load_b
from lora_ops.kernels.lora.matrices import rows_of_a, slice_of_b
from lora_ops.kernels.lora.shrink import new_hidden, shrink_mainloop
from lora_ops.kernels.routing.tiles import (
    UNSPECIALIZED,
    load_adapter,
    load_rows,
    load_tile,
    open_table,
    row_scales,
    tile_stride_of,
    weighted,
)
from lora_ops.kernels.strategy import Plan, Strategy, Values

# All of a slice's ranks are in registers.
_MOST_RANK = 128


@triton.jit(do_not_specialize=UNSPECIALIZED)
def fused_shrink_expand_kernel(
    y: Matrix,
    x: Matrix,
    a: LoraA,
    b: LoraB,
    kept: tl.tensor,
    routing: Routing,
    rows: tl.tensor,
    num_slots: tl.tensor,
    tile_stride: tl.tensor,
    config: KernelConfig,
    BLOCK_SIZE_R: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = len(a.pointers)
    SPLIT: tl.constexpr = config.split
    BLOCK_SIZE_N: tl.constexpr = config.block_size_n
    STEPS: tl.constexpr = (a.in_features + config.block_size_k - 1) // config.block_size_k
    table = open_table(routing, rows, num_slots, config.block_size_m)
    program, r = tl.program_id(0), tl.arange(0, BLOCK_SIZE_R)
    tile, s, share = program // (SLICES * SPLIT), program // SPLIT % SLICES, program % SPLIT

    group, start, count = load_tile(routing, table, tile, not ADD)
    while count > 0:
        row, is_row = load_rows(table, start, count, config.block_size_m)
        adapter, scale, rank = load_adapter(routing, table, group, a.rank)
        scales = row_scales(scale, routing, row, is_row & (rank > 0))
        tile += tile_stride
        group, start, count = load_tile(routing, table, tile, not ADD)

        a_rows, steps = rows_of_a(a, adapter, tl.broadcast_to(s, r.shape), r), tl.where(rank > 0, STEPS, 0)
        hidden = shrink_mainloop(x, row, is_row, a_rows, r < rank, 0, steps, a.in_features, config)
        hidden = weighted(hidden, routing, table, row, is_row)
        hidden = tl.where(r[None, :] < rank, hidden, 0.0).to(x.pointer.dtype.element_ty)
        if kept is not None:
            pointers = kept + (s * rows.to(tl.int64) + row)[:, None] * a.rank + r[None, :]
            tl.store(pointers, hidden, mask=is_row[:, None] & (r < a.rank)[None, :] & (share == 0))

        matrix, column_stride, rank_stride, offset, out_features = slice_of_b(b, adapter, s)
        blocks = tl.cdiv(out_features, BLOCK_SIZE_N)
        if ADD:
            blocks = tl.where(rank > 0, blocks, 0)
        n = tl.arange(0, BLOCK_SIZE_N)
        b_columns = matrix + n * column_stride
        y_tile = (
            y.pointer + row[:, None] * y.row_stride + (offset + n)[None, :].to(tl.int64) * y.column_stride
        )
        first_block, last_block = share * blocks // SPLIT, (share + 1) * blocks // SPLIT
        for block in tl.range(first_block, last_block, num_stages=config.num_stages):
            first = tl.cast(block * BLOCK_SIZE_N, tl.int64)
            is_column = block * BLOCK_SIZE_N + n < out_features
            b_block = b_columns + first * column_stride, rank_stride, is_column
            b_tile = load_b(b_block, r, rank, a.rank, routing.ranks is not None)
            y_pointers, mask = y_tile + first * y.column_stride, is_row[:, None] & is_column[None, :]
            base = tl.load(y_pointers, mask=mask) if ADD else tl.zeros((1, 1), tl.float32)
            tl.store(y_pointers, add_adapter(base, hidden, b_tile, scales, True), mask=mask)


class FusedShrinkExpand(Strategy):
    key = "chain"
    # Taller tiles take so many registers that they never win.
    values = CONFIG_VALUES | {"block_size_m": (16, 32)}

    @classmethod
    def requirement(cls, shape: Shape) -> str | None:
        if shape.itemsize != 2:
            return f"needs an element_size of 2, got {shape.itemsize}"
        return f"needs a rank of at most {_MOST_RANK}, got {shape.rank}" if shape.rank > _MOST_RANK else None

    @classmethod
    def applies(cls, op: Op, shape: Shape, target: Target) -> bool:
        return len(op.kernels) == 2 and super().applies(op, shape, target)

    @classmethod
    def accepts(cls, operands: Operands) -> bool:
        """Refuses a y that overlaps x, since some programs write y while others still read x."""
        return operands.batch.dropout is None and operands.batch.blend == 1 and not operands.y_overlaps_x

    @classmethod
    def is_default(cls, shape: Shape, target: Target) -> bool:
        fills_gpu = heuristics.likely_tiles(shape, 32) >= 3 * target.multiprocessors
        return shape.top_k > 0 and shape.rank <= 64 and fills_gpu

    @classmethod
    def default_config(cls, shape: Shape, target: Target) -> Config:
        m, r = (
            32 if heuristics.rows_per_expert(shape) >= 128 else 16,
            power_of_two(shape.rank, 16, _MOST_RANK),
        )
        n, k = power_of_two(max(shape.out_features), 16, 128), power_of_two(shape.in_features, 16, 128)
        warps = 2 if m + r == 32 else 4
        stages = max(1, min(4, target.shared_memory // ((m + r) * max(n, k) * shape.itemsize) - 1))
        # Left alone, the assembler takes so many registers that fewer programs fit than shared memory allows.
        registers = 0 if r > 64 else 128 if m + r == 48 else 168
        return Config(m, n, k, 1, warps, stages, 1, 16 * target.multiprocessors, registers)

    @classmethod
    def is_worth_trying(cls, op: Op, shape: Shape) -> bool:
        return op is not Op.LINEAR and (shape.top_k > 0 or shape.rows >= 2048)

    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        space = spaces.shrink(shape, target) | spaces.expand(shape, target)
        space |= {"block_size_m": space["block_size_m"][:2], "registers": space["registers"][1:]}
        # Experts fill a number of tiles that depends on the traffic, and a split wins only while the
        # programs fit one wave.
        return {"main": space | {"split": (1,)} if shape.top_k else space}

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        return {cls.key: plan.main}

    @classmethod
    def prepare(cls, builder: LauncherBuilder, plan: Plan, operands: Operands) -> Tensor | None:
        op, batch, a, b, x, y, *_ = operands
        config, rank, per_tile = plan.main, a[0].shape[-2], len(a) * plan.main.split
        hidden = (
            new_hidden(builder, x, a, batch, Config(split=1), operands.zeroes_hidden)
            if operands.keeps_hidden
            else None
        )
        tile_stride = tile_stride_of(batch, config, per_tile)
        builder.launch(
            fused_shrink_expand_kernel, tile_stride * per_tile,
            bundles.matrix(y, batch.rows), bundles.matrix(x, batch.rows),
            bundles.lora_a(a), bundles.lora_b(b), hidden,
            bundles.routing(batch), batch.rows, batch.num_slots, tile_stride,
            bundles.kernel_config(config), power_of_two(rank, 16, _MOST_RANK), op.adds, config=config,
        )  # fmt: skip
        return hidden
