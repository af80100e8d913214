"""A plain base GEMM, for batch invariance where the faster ones cannot run. Shrink and expand follow."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import Config
from lora_ops.core.operands import Operands
from lora_ops.core.shapes import Shape
from lora_ops.core.target import Target
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import KernelConfig, Matrix, constant
from lora_ops.kernels.gemm.dequantize import prepare_dequantize
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora.expand import prepare_expand
from lora_ops.kernels.lora.shrink import new_hidden, prepare_shrink, shrink_mainloop
from lora_ops.kernels.routing.tiles import tile_and_column
from lora_ops.kernels.strategy import Plan, Strategy


@triton.jit(do_not_specialize=["rows"])
def tiled_gemm_kernel(
    sums: tl.tensor,
    x: Matrix,
    weight: Matrix,
    bias: tl.tensor,
    rows: tl.tensor,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    config: KernelConfig,
) -> None:
    BLOCKS: tl.constexpr = (OUT_FEATURES + config.block_size_n - 1) // config.block_size_n
    STEPS: tl.constexpr = (IN_FEATURES + config.block_size_k - 1) // config.block_size_k
    tiles = tl.cdiv(rows, config.block_size_m)
    tile, block = tile_and_column(tl.program_id(0), tiles, BLOCKS, config.group_size_m)
    row = tile.to(tl.int64) * config.block_size_m + tl.arange(0, config.block_size_m)
    column = block.to(tl.int64) * config.block_size_n + tl.arange(0, config.block_size_n)
    is_row, is_column = row < rows, column < OUT_FEATURES
    strides = tl.full(column.shape, weight.column_stride, tl.int64)
    weight_rows = weight.pointer + column * weight.row_stride, strides
    total = shrink_mainloop(
        x, row, is_row, weight_rows, is_column, 0, tl.cast(STEPS, tl.int32), IN_FEATURES, config
    )
    if bias is not None:
        total += tl.load(bias + column, mask=is_column, other=0.0).to(tl.float32)[None, :]
    pointers = sums + row[:, None] * OUT_FEATURES + column[None, :]
    tl.store(pointers, total, mask=is_row[:, None] & is_column[None, :])


class TiledLinear(Strategy):
    key = "base"
    has_base_gemm = True

    @classmethod
    def default_config(cls, shape: Shape, target: Target) -> Config:
        return Config(64, 64, 16, 8, 4, 2, 1) if shape.itemsize == 4 else Config(64, 128, 64, 8, 4, 3, 1)

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        return {cls.key: plan.main, "shrink": plan.shrink, "expand": plan.expand}

    @classmethod
    def prepare(cls, builder: LauncherBuilder, plan: Plan, operands: Operands) -> Tensor | None:
        _, batch, a, b, x, y, _, weight, bias, *_ = operands
        (rows, out_features), config, pdl = y.shape, plan.main, builder.target.has_dependent_launch
        values, sums = (
            prepare_dequantize(builder, weight, x.dtype),
            builder.empty(y, (1, *y.shape), torch.float32),
        )
        builder.launch(
            tiled_gemm_kernel, cdiv(rows, config.block_size_m) * cdiv(out_features, config.block_size_n),
            sums, bundles.matrix(x, rows), bundles.matrix(values, out_features), bias, rows,
            constant(x.shape[1]), constant(out_features), bundles.kernel_config(config), config=config,
        )  # fmt: skip
        hidden = new_hidden(builder, x, a, batch, plan.shrink, operands.zeroes_hidden)
        prepare_shrink(builder, hidden, x, a, batch, plan.shrink, pdl)
        prepare_expand(builder, y, hidden, b, batch, plan.expand, False, pdl, sums)
        return hidden
