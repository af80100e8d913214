"""Prepares a launch of the experts' GEMM: chooses its variant, and which operands TMA reads."""

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import Config
from lora_ops.core.expert_layer import Projection
from lora_ops.core.weights import Weight
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import Routing, constant
from lora_ops.kernels.device import suits_tma
from lora_ops.kernels.experts.bundles import ExpertWeight, Variant
from lora_ops.kernels.experts.heuristics import unpacks_in_registers
from lora_ops.kernels.experts.kernel import moe_gemm_kernel
from lora_ops.kernels.experts.tiles import Sorted
from lora_ops.kernels.gemm.scales import scales_of
from lora_ops.kernels.gemm.unpack import STEP, packed_of
from lora_ops.kernels.launcher import LauncherBuilder

_TALLEST_WITHOUT_WGMMA = 32


def _weight_tiles(weight: Tensor, is_split: bool, config: Config) -> TensorDescriptor | None:
    """Describes the weight for TMA, or returns None if TMA cannot read it in such tiles."""
    (experts, out_features, in_features), (by_expert, by_row, _) = weight.shape, weight.stride()
    n, k, half = config.block_size_n, config.block_size_k, out_features // 2
    if not suits_tma(weight[0]) or by_expert == 0 or by_expert * weight.itemsize % 16 or max(n, k) > 256:
        return None
    if is_split:
        strides = [by_expert, half * by_row, by_row, 1]
        return TensorDescriptor(weight, [experts, 2, half, in_features], strides, [1, 2, n // 2, k])
    return TensorDescriptor.from_tensor(weight, [1, n, k])


def _is_pipelined(x: Tensor, weight: Weight, is_swapped: bool, config: Config) -> bool:
    """Tells whether both operands of the base GEMM go through a ring of stages.

    If one stays at a fixed place in shared memory and the expand takes that place over, ptxas 12.8 can build
    the expand's descriptor for Hopper's MMA from a register that was never set. A loop whose length is
    known can be unrolled to the same effect, which is why the kernel's `depth` is no constant.
    """
    if config.num_stages == 1 or x.shape[1] * x.itemsize % 16 or x.stride(0) % 16 or not suits_tma(x):
        return False
    if weight.format.is_packed:  # as the left operand it stays in registers
        return is_swapped
    codes = weight.codes
    matrix = codes[0] if codes.stride(2) == 1 else codes[0].T
    is_whole = all(size * x.itemsize % 16 == 0 for size in (codes.stride(0), matrix.shape[1]))
    return codes.dtype == x.dtype and is_whole and suits_tma(matrix)


def prepare_gemm(
    builder: LauncherBuilder,
    y: Tensor,
    x: Tensor,
    projection: Projection,
    order: Sorted,
    config: Config,
    activation: str = "",
    x_scales: Tensor | None = None,
    hidden: Tensor | None = None,
    routing: Routing | None = None,
    transposed: bool = False,
) -> None:
    """Adds the GEMM of one projection. With `hidden`, it must come right behind the shrink that writes it."""
    target, weight, bias = builder.target, projection.weight, projection.bias
    is_packed = weight.format.is_packed
    is_swapped = is_packed and unpacks_in_registers(x.itemsize, target) and not transposed
    if is_packed and transposed:
        config = config._replace(block_size_n=STEP.value, block_size_k=32 if x.itemsize == 4 else 64)
    if hidden is not None and target.has_wgmma and not _is_pipelined(x, weight, is_swapped, config):
        config = config._replace(block_size_m=min(config.block_size_m, _TALLEST_WITHOUT_WGMMA))
    scales = scales_of(weight, y.dtype, x_scales, transposed)
    codes = weight.codes if scales.decode is None else weight.codes.view(torch.uint8)
    codes = codes.mT if transposed else codes
    height, (out_features, in_features) = (
        config.block_size_m,
        weight.shape[:0:-1] if transposed else weight.shape[1:],
    )
    is_interleaved = activation == "swiglu_oai"
    is_split = activation not in ("", "relu2") and not is_interleaved
    waits_first = height > 64
    streams_b = not waits_first and (config.split >= 4 or (height == 64 and x.itemsize == 1))
    has_halves = height > 64 and order.is_sorted
    is_swapped |= x.itemsize == 1 and height < 64 <= config.block_size_n
    flags = is_split, is_interleaved, projection.is_w2, is_swapped, streams_b, waits_first, has_halves
    weight_tiles = x_tiles = x_half_tiles = None
    if target.has_tma and x.itemsize <= 2 and codes.dtype == x.dtype and height >= 64:
        weight_tiles = _weight_tiles(codes, is_split, config)
        if codes.stride(2) != 1 and hidden is None and not activation and x.itemsize == 2:
            # As in the backward pass. Only a 16-bit MMA can read such tiles, whose rows are the inputs.
            swapped = config._replace(block_size_n=config.block_size_k, block_size_k=config.block_size_n)
            weight_tiles = _weight_tiles(codes.mT, False, swapped)
    if weight_tiles and projection.is_w2 and order.is_sorted and suits_tma(x):
        x_tiles = TensorDescriptor.from_tensor(x, [height, config.block_size_k])
        x_half_tiles = (
            TensorDescriptor.from_tensor(x, [height // 2, config.block_size_k]) if has_halves else None
        )
    sizes = codes.stride(), () if bias is None else bias.stride(), out_features, in_features
    read = packed_of(weight, x.dtype if is_swapped else torch.float32) if is_packed else codes
    tile_count, pdl = order.tile_count(height), target.has_dependent_launch
    is_first = not (order.is_sorted or projection.is_w2) and hidden is None and x_scales is None
    builder.launch(
        moe_gemm_kernel, tile_count * cdiv(out_features, config.block_size_n), *order, tile_count,
        in_features, y, bundles.matrix(x, order.pairs), x_tiles, x_half_tiles,
        ExpertWeight(read, bias, *map(constant, (*sizes, is_packed, transposed))), weight_tiles, scales,
        hidden, None if hidden is None else bundles.lora_a(projection.b), routing,
        Variant(*map(constant, (activation, *flags))), bundles.kernel_config(config), pdl,
        config=config, starts_early=pdl and not is_first,
    )  # fmt: skip
