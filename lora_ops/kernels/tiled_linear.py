"""A plain base GEMM, for batch invariance where the faster ones cannot run. Shrink and expand follow."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import KernelConfig, Matrix, constant
from lora_ops.kernels.expand import launch_expand
from lora_ops.kernels.launch import launch, options_of
from lora_ops.kernels.schedule import tile_and_column
from lora_ops.kernels.shrink import launch_shrink, new_hidden, shrink_mainloop
from lora_ops.kernels.strategy import Plan, Strategy
from lora_ops.ops import fp8
from lora_ops.ops.operands import Operands
from lora_ops.tuning.arithmetic import cdiv
from lora_ops.tuning.configs import Config, Shape, Target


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
        return {cls.key: plan.own, "shrink": plan.shrink, "expand": plan.expand}

    @classmethod
    def launch(cls, plan: Plan, operands: Operands, target: Target) -> Tensor | None:
        _, batch, a, b, x, y, _, weight, bias, *_ = operands
        (rows, out_features), config, pdl = y.shape, plan.own, target.has_dependent_launch
        weight = fp8.dequantized(weight, operands.weight_scale, x.dtype)
        sums = y.new_empty((1, rows, out_features), dtype=torch.float32)
        launch(
            tiled_gemm_kernel, cdiv(rows, config.block_size_m) * cdiv(out_features, config.block_size_n),
            sums, bundles.matrix(x, rows), bundles.matrix(weight, out_features), bias, rows,
            constant(x.shape[1]), constant(out_features), bundles.kernel_config(config), **options_of(config),
        )  # fmt: skip
        hidden = new_hidden(x, a, batch, plan.shrink, operands.keeps_hidden)
        launch_shrink(hidden, x, a, batch, plan.shrink, pdl)
        launch_expand(y, hidden, b, batch, plan.expand, False, pdl, sums)
        return hidden
