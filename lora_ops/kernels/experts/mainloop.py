"""The base part of the experts' GEMM: a tile's sum over K, with its scales and its bias."""

import triton
import triton.language as tl

from lora_ops.kernels.bundles import KernelConfig, Matrix
from lora_ops.kernels.experts.bundles import ExpertWeight, Variant, columns_of
from lora_ops.kernels.experts.tiles import Tile
from lora_ops.kernels.gemm.promotion import promote_if_due
from lora_ops.kernels.gemm.scales import (
    Scales,
    add_step,
    decoded,
    scale_sums,
    scales_inputs,
    weight_scales_at,
)
from lora_ops.kernels.gemm.unpack import (
    STEP,
    add_packed_step,
    exact_quarters,
    finished,
    load_record,
    load_words,
    open_scales,
    open_words,
    whole_step,
)
from lora_ops.kernels.lora.shrink import rows_of_x


@triton.jit
def _step_scales(
    x_scales: tl.tensor,
    scales: Scales,
    weight: ExpertWeight,
    place: tl.tuple,
    variant: Variant,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Multiplies a step's scales of x by the weight's.

    `place` is the expert, the block and the first input.
    """
    expert, block, start = place
    HALF: tl.constexpr = BLOCK_N // 2
    # Most often each half of the columns has one scale, which saves loading one for each column.
    if scales.block[0] >= HALF and (not variant.is_split or weight.out_features % BLOCK_N == 0):
        left = block * (HALF if variant.is_split else BLOCK_N)
        right = tl.minimum(
            left + (weight.out_features // 2 if variant.is_split else HALF), weight.out_features - 1
        )
        of_left = x_scales * tl.load(weight_scales_at(scales, expert, left, start))
        of_right = x_scales * tl.load(weight_scales_at(scales, expert, right, start))
        return tl.where(tl.arange(0, BLOCK_N)[None, :] < HALF, of_left[:, None], of_right[:, None])
    else:
        n, is_column, _is_up, _unit = columns_of(block, weight, variant, BLOCK_N)
        of_columns = tl.load(weight_scales_at(scales, expert, n, start), mask=is_column, other=0.0)
        return x_scales[:, None] * of_columns[None, :]


@triton.jit
def _packed_sums(
    x_rows: tl.tuple,
    weight: ExpertWeight,
    place: tl.tuple,
    depth: tl.tensor,
    variant: Variant,
    config: KernelConfig,
) -> tl.tensor:
    """Sums over K with a 4-bit weight. `place` is the expert, the block of columns, and their rows of it.

    `x_rows` is where each row starts, the stride along it, and which exist. Unless the operands are swapped,
    the values are unpacked in float32, and a tile spans one step of the weight.
    """
    starts, stride, is_row = x_rows
    expert, block, n = place
    DEPTH: tl.constexpr = config.block_size_k if weight.is_transposed else STEP
    STEPS: tl.constexpr = config.block_size_k // DEPTH
    word_pointers, scale_pointers = (
        open_words(weight.pointer, expert, n),
        open_scales(weight.pointer, expert, n),
    )
    total = tl.zeros((starts.shape[0], n.shape[0]), tl.float32)
    if variant.is_swapped:
        total = total.T
    for first in tl.range(0, tl.cdiv(depth, DEPTH), STEPS, num_stages=config.num_stages):
        for i in tl.static_range(STEPS):
            step = first + i
            k = step * DEPTH + tl.arange(0, DEPTH)
            mask = is_row[:, None]
            if weight.in_features % DEPTH != 0:
                mask &= k[None, :] < weight.in_features
            x_tile = tl.load(starts[:, None] + k[None, :].to(tl.int64) * stride, mask=mask, other=0.0)
            if weight.is_transposed:
                words = load_words(weight.pointer, open_words(weight.pointer, expert, k), block)
                record = load_record(weight.pointer, open_scales(weight.pointer, expert, k), block)
            else:
                words = load_words(weight.pointer, word_pointers, step)
                record = load_record(weight.pointer, scale_pointers, step)
            if variant.is_swapped:
                total = add_packed_step(
                    total, weight.pointer, words, record, x_tile, config.block_size_m >= 64
                )
            else:
                values = whole_step(exact_quarters(weight.pointer, words, record))
                values = (values if weight.is_transposed else values.T).to(x_tile.dtype)
                total = tl.fma(tl.dot(x_tile, values, input_precision="ieee"), 1.0, total)
    return finished(total, weight.pointer).T if variant.is_swapped else total


@triton.jit
def _sums(
    x: Matrix,
    x_tiles: tl.tensor_descriptor,
    weight: ExpertWeight,
    weight_tiles: tl.tensor_descriptor,
    scales: Scales,
    tile: Tile,
    block: tl.tensor,
    pairs: tl.tensor,
    depth: tl.tensor,
    variant: Variant,
    config: KernelConfig,
) -> tl.tensor:
    """Sums over K with any other weight. Without a descriptor, an operand is read by pointers."""
    BLOCK_N: tl.constexpr = config.block_size_n
    BLOCK_K: tl.constexpr = config.block_size_k
    IS_FLOAT32: tl.constexpr = x.pointer.dtype.element_ty == tl.float32
    SCALES_STEPS: tl.constexpr = scales.x is not None and scales_inputs(scales.block)
    n, is_column, _is_up, _unit = columns_of(block, weight, variant, BLOCK_N)
    row, expert = tile.place if variant.reads_places else tile.pair, tile.expert.to(tl.int64)
    k = tl.arange(0, BLOCK_K)
    x_pointers = rows_of_x(x, row)[:, None] + k[None, :].to(tl.int64) * x.column_stride
    pointers = weight.pointer + expert * weight.strides[0] + n[None, :].to(tl.int64) * weight.strides[1]
    pointers += k[:, None].to(tl.int64) * weight.strides[2]
    if scales.x is not None:
        x_scales = scales.x + row // x.fan_out
    # As in shrink, a float32 sum takes its steps apart.
    total = tl.zeros((row.shape[0], BLOCK_N), tl.float64 if IS_FLOAT32 else tl.float32)
    if variant.is_swapped:
        total = total.T
    promoted = tl.zeros(total.shape, tl.float32)
    # Triton loads ahead only what feeds an MMA, unless the loop names its stages.
    STAGES: tl.constexpr = config.num_stages if SCALES_STEPS else None
    for start in tl.range(0, depth, BLOCK_K, num_stages=STAGES):
        x_mask, mask, is_input = tile.is_row[:, None], is_column[None, :], k < weight.in_features - start
        if weight.in_features % BLOCK_K != 0:
            x_mask, mask = x_mask & is_input[None, :], mask & is_input[:, None]
        if x_tiles is None:
            x_tile = tl.load(x_pointers, mask=x_mask, other=0.0)
        else:
            x_tile = x_tiles.load([tile.start, start])
        if weight_tiles is None:
            w = tl.load(pointers, mask=mask, other=0.0)
        elif weight.strides[2] != 1:
            w = weight_tiles.load([tile.expert, start, block * BLOCK_N]).reshape(BLOCK_K, BLOCK_N)
        elif variant.is_split:
            w = weight_tiles.load([tile.expert, 0, block * (BLOCK_N // 2), start]).reshape(BLOCK_N, BLOCK_K).T
        else:
            w = weight_tiles.load([tile.expert, block * BLOCK_N, start]).reshape(BLOCK_N, BLOCK_K).T
        if scales.decode is not None:
            columns, inputs = (n[None, :], is_column[None, :]), (start, k[:, None], is_input[:, None])
            w = decoded(w, scales, expert, columns, inputs, x_tile.dtype)
        first, second = (w.T, x_tile.T) if variant.is_swapped else (x_tile, w)
        if IS_FLOAT32:
            total += tl.dot(first, second, input_precision="ieee").to(tl.float64)
        elif SCALES_STEPS:
            at_step = x_scales + tl.cast(start // scales.block[1], tl.int64) * (pairs // x.fan_out)
            of_x = tl.load(at_step, mask=tile.is_row, other=0.0)
            both = _step_scales(of_x, scales, weight, (expert, block, start), variant, BLOCK_N)
            total = add_step(total, tl.dot(first, second), both.T if variant.is_swapped else both)
        else:
            total = tl.dot(first, second, total)
            promoted, total = promote_if_due(((promoted, total),), start + BLOCK_K, scales.promotion)[0]
        x_pointers += tl.full((), BLOCK_K, tl.int64) * x.column_stride
        pointers += tl.full((), BLOCK_K, tl.int64) * weight.strides[2]
    if scales.promotion > 0:
        total = promoted + total
    total = (total.T if variant.is_swapped else total).to(tl.float32)
    if scales.x is not None and not SCALES_STEPS:
        of_weight = tl.load(weight_scales_at(scales, expert, n, 0), mask=is_column, other=0.0)
        total = scale_sums(total, of_weight[None, :], tl.load(x_scales, mask=tile.is_row, other=0.0)[:, None])
    return total


@triton.jit
def base_sums(
    x: Matrix,
    x_tiles: tl.tensor_descriptor,
    weight: ExpertWeight,
    weight_tiles: tl.tensor_descriptor,
    scales: Scales,
    tile: Tile,
    block: tl.tensor,
    pairs: tl.tensor,
    depth: tl.tensor,
    variant: Variant,
    config: KernelConfig,
) -> tl.tensor:
    """Computes a tile of x @ weight.T + bias in float32."""
    n, is_column, _is_up, _unit = columns_of(block, weight, variant, config.block_size_n)
    expert = tile.expert.to(tl.int64)
    if weight.is_packed:
        x_rows = rows_of_x(x, tile.place if variant.reads_places else tile.pair), x.column_stride, tile.is_row
        total = _packed_sums(x_rows, weight, (expert, block, n), depth, variant, config)
    else:
        total = _sums(x, x_tiles, weight, weight_tiles, scales, tile, block, pairs, depth, variant, config)
    if weight.bias is not None:
        biases = weight.bias + expert * weight.bias_strides[0] + n.to(tl.int64) * weight.bias_strides[1]
        total += tl.load(biases, mask=is_column, other=0.0).to(tl.float32)[None, :]
    return total
