"""The experts' grouped GEMM. After its loop over K, the tile's adapters are further steps of the same sum.

w13's tile holds a block of gate beside the same block of up, so it writes only their activation.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from fake_impls.checks import SCALE_BLOCK
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import KernelConfig, LoraA, Matrix, Routing, constant
from lora_ops.kernels.device import suits_tma
from lora_ops.kernels.launch import launch, options_of
from lora_ops.kernels.moe.chunks import (
    CHUNK,
    NO_CHUNK,
    chunks_of,
    count_chunks,
    next_chunk,
    slot_and_rank,
    spread,
    take,
)
from lora_ops.kernels.moe.tiles import (
    Blend,
    Sorted,
    Tile,
    Tiles,
    load_blend,
    load_entry,
    open_entry,
    open_tile,
)
from lora_ops.kernels.route.experts import Pairs
from lora_ops.kernels.schedule import load_slot, tile_and_column
from lora_ops.kernels.shrink import rows_of_a, rows_of_x, slice_stride
from lora_ops.ops import activations
from lora_ops.ops.expert_layer import Projection
from lora_ops.tuning.arithmetic import cdiv
from lora_ops.tuning.configs import Config, Target

_TALLEST_WITHOUT_WGMMA = 32
_WHOLE = 1 << 30  # as the side of a block of scales
_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)
_OAI_ALPHA, _OAI_LIMIT = tl.constexpr(activations.OAI_ALPHA), tl.constexpr(activations.OAI_LIMIT)
_TANH_SCALE, _TANH_CUBIC = tl.constexpr(2 * (2 / 3.141592653589793) ** 0.5), tl.constexpr(0.044715)


class Weight(NamedTuple):
    pointer: Any  # [E, N, K]. FP8 codes come as uint8 if x is not quantised
    bias: Any
    scale: Any
    x_scale: Any  # contiguous [blocks of K, rows of x], if x is quantised
    strides: tl.constexpr
    bias_strides: tl.constexpr
    scale_strides: tl.constexpr  # 0 along a dimension of size 1
    scale_block: tl.constexpr  # the outputs and the inputs that share a scale
    out_features: tl.constexpr
    in_features: tl.constexpr


class Form(NamedTuple):
    """What the GEMM is to its layer."""

    activation: tl.constexpr  # "" for none: the result then has a row for each pair, in the pairs' own order
    is_split: tl.constexpr  # gate is the first half of the weight's rows, and up the second
    is_interleaved: tl.constexpr  # they alternate
    reads_places: tl.constexpr  # x is what w13's GEMM wrote
    is_swapped: tl.constexpr  # the weight takes the tall side of the MMA, so a few rows waste none of it
    streams_b: tl.constexpr  # B goes through shared memory, for FP8's sums leave it no registers
    waits_first: tl.constexpr  # for the shrink, so that hidden too arrives during the base GEMM
    has_halves: tl.constexpr  # a tile that is at most half full takes a loop of half the height


@triton.jit
def _columns(block: tl.tensor, weight: Weight, form: Form, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Each column's row of the weight, whether it exists, and whether it is up's and which of those."""
    index, HALF = tl.arange(0, BLOCK_N), weight.out_features // 2
    if form.is_split:
        is_up, unit = index // (BLOCK_N // 2), block * (BLOCK_N // 2) + index % (BLOCK_N // 2)
        return is_up * HALF + unit, unit < HALF, is_up, unit
    else:
        n = block * BLOCK_N + index
        return n, n < weight.out_features, n % 2, n // 2


@triton.jit
def _decoded(codes: tl.tensor) -> tl.tensor:
    """e4m3 as float32, by way of float16's bits, since some GPUs have no such type."""
    bits = codes.to(tl.uint16)
    values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return tl.where(bits & 0x7F == 0x7F, float("nan"), values)


@triton.jit
def _base(
    x: Matrix,
    x_tiles: tl.tensor_descriptor,
    weight: Weight,
    weight_tiles: tl.tensor_descriptor,
    tile: Tile,
    block: tl.tensor,
    pairs: tl.tensor,
    depth: tl.tensor,
    form: Form,
    config: KernelConfig,
) -> tl.tensor:
    BLOCK_N: tl.constexpr = config.block_size_n
    BLOCK_K: tl.constexpr = config.block_size_k
    IS_FLOAT32: tl.constexpr = x.pointer.dtype.element_ty == tl.float32
    HAS_BLOCKS: tl.constexpr = weight.x_scale is not None and weight.scale_block[1] == _SCALE_BLOCK
    n, is_column, _is_up, _unit = _columns(block, weight, form, BLOCK_N)
    row, expert, k = (
        tile.place if form.reads_places else tile.pair,
        tile.expert.to(tl.int64),
        tl.arange(0, BLOCK_K),
    )
    x_pointers = rows_of_x(x, row)[:, None] + k[None, :].to(tl.int64) * x.column_stride
    pointers = weight.pointer + expert * weight.strides[0] + n[None, :].to(tl.int64) * weight.strides[1]
    pointers += k[:, None].to(tl.int64) * weight.strides[2]
    if weight.scale is not None:
        scales = weight.scale + expert * weight.scale_strides[0]
        scales += n // weight.scale_block[0] * weight.scale_strides[1]
    if weight.x_scale is not None:
        x_scales = weight.x_scale + row // x.fan_out
        # Most often each half of the columns has one scale in a step, which saves loading one for each.
        HALF: tl.constexpr = BLOCK_N // 2
        HAS_TWO: tl.constexpr = HALF <= _SCALE_BLOCK and (
            not form.is_split or weight.out_features % BLOCK_N == 0
        )
        left = block * (HALF if form.is_split else BLOCK_N)
        right = tl.minimum(
            left + (weight.out_features // 2 if form.is_split else HALF), weight.out_features - 1
        )
    # As in shrink, a float32 sum takes its steps apart.
    total = tl.zeros((row.shape[0], BLOCK_N), tl.float64 if IS_FLOAT32 else tl.float32)
    if form.is_swapped:
        total = total.T
    # Triton loads ahead only what feeds an MMA, unless the loop names its stages.
    STAGES: tl.constexpr = config.num_stages if HAS_BLOCKS else None
    for start in tl.range(0, depth, BLOCK_K, num_stages=STAGES):
        x_mask, mask = tile.is_row[:, None], is_column[None, :]
        if weight.in_features % BLOCK_K != 0:
            is_input = k < weight.in_features - start
            x_mask, mask = x_mask & is_input[None, :], mask & is_input[:, None]
        if x_tiles is None:
            x_tile = tl.load(x_pointers, mask=x_mask, other=0.0)
        else:
            x_tile = x_tiles.load([tile.start, start])
        if weight_tiles is None:
            w = tl.load(pointers, mask=mask, other=0.0)
        elif form.is_split:
            w = weight_tiles.load([tile.expert, 0, block * (BLOCK_N // 2), start]).reshape(BLOCK_N, BLOCK_K).T
        else:
            w = weight_tiles.load([tile.expert, block * BLOCK_N, start]).reshape(BLOCK_N, BLOCK_K).T
        if weight.scale is not None and weight.x_scale is None:
            if weight.scale_block[1] == 1:
                inputs = (
                    weight.scale + expert * weight.scale_strides[0] + (start + k) * weight.scale_strides[2]
                )
                scale = tl.load(inputs, mask=k < weight.in_features - start, other=0.0)[:, None]
            else:
                own = scales + start // _SCALE_BLOCK * weight.scale_strides[2]
                scale = tl.load(own, mask=is_column, other=0.0)[None, :]
            w = (_decoded(w) * scale).to(x_tile.dtype)
        first, second = (w.T, x_tile.T) if form.is_swapped else (x_tile, w)
        if IS_FLOAT32:
            total += tl.dot(first, second, input_precision="ieee").to(tl.float64)
        elif HAS_BLOCKS:
            step = start // _SCALE_BLOCK
            x_scale = tl.load(
                x_scales + step.to(tl.int64) * (pairs // x.fan_out), mask=tile.is_row, other=0.0
            )
            if HAS_TWO:
                at_step = weight.scale + expert * weight.scale_strides[0] + step * weight.scale_strides[2]
                of_left = x_scale * tl.load(at_step + left // _SCALE_BLOCK * weight.scale_strides[1])
                of_right = x_scale * tl.load(at_step + right // _SCALE_BLOCK * weight.scale_strides[1])
                both = tl.where(tl.arange(0, BLOCK_N)[None, :] < HALF, of_left[:, None], of_right[:, None])
            else:
                scale = tl.load(scales + step * weight.scale_strides[2], mask=is_column, other=0.0)
                both = x_scale[:, None] * scale[None, :]
            total += tl.dot(first, second) * (both.T if form.is_swapped else both)
        else:
            total = tl.dot(first, second, total)
        x_pointers += tl.full((), BLOCK_K, tl.int64) * x.column_stride
        pointers += tl.full((), BLOCK_K, tl.int64) * weight.strides[2]
    total = (total.T if form.is_swapped else total).to(tl.float32)
    if weight.x_scale is not None and not HAS_BLOCKS:
        total *= tl.load(x_scales, mask=tile.is_row, other=0.0)[:, None]
        total *= tl.load(scales, mask=is_column, other=0.0)[None, :]
    if weight.bias is not None:
        biases = weight.bias + expert * weight.bias_strides[0] + n.to(tl.int64) * weight.bias_strides[1]
        total += tl.load(biases, mask=is_column, other=0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def _load_b(
    b: LoraA, chunks: tl.tuple, expert: tl.tensor, columns: tl.tuple, COPIES: tl.constexpr
) -> tl.tensor:
    """[the chunks' ranks, columns]. Of two copies, one is zero under up and the other under gate.

    B's slices come as A's do, so `in_features` is their R.
    """
    n, is_column, is_up, unit = columns
    s = is_up if len(b.pointers) == 2 else tl.zeros_like(n)
    starts, rank_stride = rows_of_a(b, (0, expert), s, unit if len(b.pointers) == 2 else n)
    slot, r, is_chunk = spread(chunks, COPIES)
    pointers = (
        starts[None, :] + slot[:, None] * slice_stride(b, s, 0)[None, :] + r[:, None] * rank_stride[None, :]
    )
    mask = (is_chunk & (r < b.in_features))[:, None] & is_column[None, :]
    if COPIES == 2:
        mask &= (tl.arange(0, r.shape[0]) // CHUNK % 2)[:, None] == s[None, :]
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _stream_chunks(
    total: tl.tensor,
    hidden: tl.tensor,
    b: LoraA,
    routing: Routing,
    expert: tl.tensor,
    pair: tl.tensor,
    rows: tl.tuple,
    count: tl.tensor,
    columns: tl.tuple,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Each chunk's product is taken apart and added to its own rows alone, so no NaN crosses over."""
    SLICES: tl.constexpr = len(b.pointers)
    PADDED_RANK: tl.constexpr = (b.in_features + CHUNK - 1) // CHUNK * CHUNK
    index, chunk = tl.arange(0, SLICES * CHUNK), tl.full((), -1, tl.int32)
    pointers = hidden + pair[:, None].to(tl.int64) * (SLICES * PADDED_RANK)
    pointers += (index // CHUNK * PADDED_RANK + index % CHUNK)[None, :]
    for _ in tl.range(count, num_stages=STAGES):
        chunk = next_chunk(rows, chunk)
        slot, first = slot_and_rank(chunk)
        is_own, b_tile = (rows[0] == slot)[:, None], _load_b(b, (chunk,), expert, columns, SLICES)
        h = tl.load(pointers + first, mask=is_own, other=0.0)
        if routing.ranks is not None:
            is_rank = first + index % CHUNK < load_slot(routing, slot, slot >= 0, b.in_features)[1]
            b_tile = tl.where(is_rank[:, None], b_tile, tl.zeros_like(b_tile))
        # Triton would fold a plain addition into the MMA. If the sums that went into Hopper's MMA are needed
        # again, ptxas 12.8 can read them from the registers that it has overwritten.
        total = tl.where(is_own, tl.fma(tl.dot(h, b_tile), 1.0, total), total)
    return total


@triton.jit
def _is_not_finite(values: tl.tensor) -> tl.tensor:
    """By the exponent's bits, which saves widening them."""
    if values.dtype == tl.float32:
        return values.to(tl.int32, bitcast=True) & 0x7F800000 == 0x7F800000
    else:
        EXPONENT: tl.constexpr = 0x7C00 if values.dtype == tl.float16 else 0x7F80
        return values.to(tl.int16, bitcast=True) & EXPONENT == EXPONENT


@triton.jit
def _load_hidden(hidden: tl.tensor, b: LoraA, chunks: tl.tuple, pair: tl.tensor, own: tl.tensor) -> tl.tuple:
    """[rows, the chunks' ranks] for each slice, and zero under the chunks of other adapters."""
    PADDED_RANK: tl.constexpr = (b.in_features + CHUNK - 1) // CHUNK * CHUNK
    slot, r, _is_chunk = spread(chunks, 1)
    pointers = hidden + pair[:, None].to(tl.int64) * (len(b.pointers) * PADDED_RANK) + r[None, :]
    slices: tl.tuple = ()
    for s in tl.static_range(len(b.pointers)):
        slices += (tl.load(pointers + s * PADDED_RANK, mask=own[:, None] == slot[None, :], other=0.0),)
    return slices


@triton.jit
def _expand_step(
    total: tl.tensor,
    hidden_tiles: tl.tuple,
    b_tile: tl.tensor,
    chunks: tl.tuple,
    routing: Routing,
    own: tl.tensor,
    is_up: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    """A row's hidden is zero under the other adapters' chunks, and zero times a NaN would be NaN.

    So what is not finite is taken out of B, and put into the hidden of the rows that it belongs to.
    """
    slot, r, is_chunk = spread(chunks, 1)
    h, zeros = hidden_tiles[0], tl.zeros_like(b_tile)
    if routing.ranks is not None:
        b_tile = tl.where((r < load_slot(routing, slot, is_chunk, RANK)[1])[:, None], b_tile, zeros)
    if tl.max(_is_not_finite(b_tile).to(tl.int32)) > 0:
        is_spoiled = tl.max(_is_not_finite(b_tile).to(tl.int32), 1) > 0
        is_own = own[:, None] == slot[None, :]
        h = tl.where(is_own & is_spoiled[None, :], float("nan"), h.to(tl.float32)).to(h.dtype)
        b_tile = tl.where(_is_not_finite(b_tile), zeros, b_tile)
    if len(hidden_tiles) == 2:
        total = tl.dot(
            hidden_tiles[1], tl.where(is_up[None, :] == 1, b_tile, zeros), total, input_precision="ieee"
        )
        b_tile = tl.where(is_up[None, :] == 0, b_tile, zeros)
    return tl.dot(h, b_tile, total, input_precision="ieee")


@triton.jit
def _add_part(
    total: tl.tensor,
    hidden: tl.tensor,
    b: LoraA,
    routing: Routing,
    expert: tl.tensor,
    pair: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    form: Form,
    config: KernelConfig,
) -> tl.tensor:
    """A blend's adapters at a later place along M. In this order, the slots' numbers change no sum."""
    if form.streams_b:
        count = count_chunks(rows)
        total = _stream_chunks(
            total, hidden, b, routing, expert, pair, rows, count, columns, config.split + 1
        )
    else:
        upcoming = next_chunk(rows, -1)
        while upcoming < NO_CHUNK:
            chunks, upcoming = take(rows, upcoming, config.split)
            hidden_tiles = _load_hidden(hidden, b, chunks, pair, rows[0])
            b_tile = _load_b(b, chunks, expert, columns, 1)
            total = _expand_step(
                total, hidden_tiles, b_tile, chunks, routing, rows[0], columns[2], b.in_features
            )
    return total


@triton.jit
def _activated(total: tl.tensor, form: Form) -> tl.tensor:
    HEIGHT: tl.constexpr = total.shape[0]
    HALF: tl.constexpr = total.shape[1] // 2
    if form.is_interleaved:
        gate, up = total.reshape(HEIGHT, HALF, 2).split()
        # Comparisons let a NaN through, where `minimum` would drop it.
        gate = tl.where(gate > _OAI_LIMIT, _OAI_LIMIT, gate)
        up = tl.where(up > _OAI_LIMIT, _OAI_LIMIT, tl.where(up < -_OAI_LIMIT, -_OAI_LIMIT, up))
        return gate * tl.sigmoid(gate * _OAI_ALPHA) * (up + 1)
    elif form.is_split:
        gate, up = total.reshape(HEIGHT, 2, HALF).permute(0, 2, 1).split()
        if form.activation == "silu":
            share = tl.sigmoid(gate)
        elif form.activation == "gelu":
            share = 0.5 + 0.5 * tl.erf(gate * 0.5**0.5)
        else:
            share = tl.sigmoid(gate * _TANH_SCALE * (1 + gate * gate * _TANH_CUBIC))
        return gate * share * up
    else:
        return tl.where(total < 0, 0.0, total * total)


@triton.jit
def _compute_tile(
    tile: Tile,
    block: tl.tensor,
    pairs: tl.tensor,
    num_slots: tl.tensor,
    given: Pairs,
    blend: Blend,
    depth: tl.tensor,
    y: tl.tensor,
    x: Matrix,
    x_tiles: tl.tensor_descriptor,
    weight: Weight,
    weight_tiles: tl.tensor_descriptor,
    hidden: tl.tensor,
    b: LoraA,
    routing: Routing,
    form: Form,
    config: KernelConfig,
    PDL: tl.constexpr,
) -> None:
    if hidden is not None:
        columns = _columns(block, weight, form, config.block_size_n)
        slots = tile.slot if blend.size == 0 else load_blend(given, blend, tile, 0)[0]
        rows = chunks_of(routing, slots, num_slots, b.in_features)
        if form.streams_b:
            count = count_chunks(rows)
        else:
            # The first step's B arrives during the base GEMM.
            chunks, upcoming = take(rows, next_chunk(rows, -1), config.split)
            b_tile = _load_b(b, chunks, tile.expert, columns, 1)
        if form.waits_first:
            if PDL:
                gdc_wait()
            hidden_tiles = _load_hidden(hidden, b, chunks, tile.pair, rows[0])
    total = _base(x, x_tiles, weight, weight_tiles, tile, block, pairs, depth, form, config)
    if hidden is not None and PDL and not form.waits_first:
        gdc_wait()
    if hidden is not None and form.streams_b:
        total = _stream_chunks(
            total, hidden, b, routing, tile.expert, tile.pair, rows, count, columns, config.split + 1
        )
    elif hidden is not None:
        if not form.waits_first:
            hidden_tiles = _load_hidden(hidden, b, chunks, tile.pair, rows[0])
        while chunks[0] < NO_CHUNK:
            total = _expand_step(
                total, hidden_tiles, b_tile, chunks, routing, rows[0], columns[2], b.in_features
            )
            chunks, upcoming = take(rows, upcoming, config.split)
            if chunks[0] < NO_CHUNK:
                b_tile = _load_b(b, chunks, tile.expert, columns, 1)
                hidden_tiles = _load_hidden(hidden, b, chunks, tile.pair, rows[0])
    if hidden is not None and blend.size > 1:
        for part in range(1, blend.size):
            own = chunks_of(routing, load_blend(given, blend, tile, part)[0], num_slots, b.in_features)
            pair = tile.pair + part * pairs
            total = _add_part(total, hidden, b, routing, tile.expert, pair, own, columns, form, config)
    if form.activation == "":
        # The multiplication keeps the rounding behind the last MMA's wait: see `shrink_mainloop`.
        values, row = total * (pairs > 0).to(tl.float32), tile.pair
    else:
        values, row = _activated(total, form), tile.place
    WIDTH: tl.constexpr = weight.out_features * values.shape[1] // config.block_size_n
    column = block * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    tl.store(
        y + row[:, None].to(tl.int64) * WIDTH + column, values, mask=tile.is_row[:, None] & (column < WIDTH)
    )


@triton.jit(do_not_specialize=["pairs", "num_slots", "tile_count", "depth"])
def moe_gemm_kernel(
    given: Pairs,
    tiles: Tiles,
    pairs: tl.tensor,
    num_slots: tl.tensor,
    blend: Blend,
    tile_count: tl.tensor,
    depth: tl.tensor,
    y: tl.tensor,
    x: Matrix,
    x_tiles: tl.tensor_descriptor,
    x_half_tiles: tl.tensor_descriptor,
    weight: Weight,
    weight_tiles: tl.tensor_descriptor,
    hidden: tl.tensor,
    b: LoraA,
    routing: Routing,
    form: Form,
    config: KernelConfig,
    PDL: tl.constexpr,
) -> None:
    """y is contiguous, and `depth` is K. `split` is how many chunks of B are loaded at a time."""
    HEIGHT: tl.constexpr = config.block_size_m
    BLOCKS: tl.constexpr = (weight.out_features + config.block_size_n - 1) // config.block_size_n
    if PDL:
        if hidden is None:
            gdc_wait()
        gdc_launch_dependents()
    number, block = tile_and_column(tl.program_id(0), tile_count, BLOCKS, config.group_size_m)
    if form.has_halves:
        entry = load_entry(tiles, pairs, number, HEIGHT)
        if entry[1] > 0 and entry[1] <= HEIGHT // 2:
            _compute_tile(
                open_entry(tiles, pairs, entry, HEIGHT // 2), block, pairs, num_slots, given, blend, depth, y,
                x, x_half_tiles, weight, weight_tiles, hidden, b, routing, form, config, PDL,
            )  # fmt: skip
            return
        tile = open_entry(tiles, pairs, entry, HEIGHT)
    else:
        tile = open_tile(given, tiles, pairs, number, HEIGHT)
    if tile.count > 0:
        _compute_tile(
            tile, block, pairs, num_slots, given, blend, depth, y, x, x_tiles, weight, weight_tiles, hidden,
            b, routing, form, config, PDL,
        )  # fmt: skip
    elif PDL:
        # Later work waits only for this launch, so even with no tile it must outlast the shrink.
        if tl.program_id(0) == 0:
            gdc_wait()


def _weight(projection: Projection, x_scale: Tensor | None, transposed: bool) -> Weight:
    weight, bias, scale, *_ = projection
    block = [SCALE_BLOCK] * 2 if projection.quantization() == "fp8_block" else [1, _WHOLE]
    if scale is not None and x_scale is None:
        weight = weight.view(torch.uint8)
    if transposed:
        weight, scale, block = weight.mT, None if scale is None else scale.mT, block[::-1]
    scale_strides = () if scale is None else zip(scale.stride(), scale.shape, strict=True)
    constants = (
        weight.stride(), () if bias is None else bias.stride(),
        tuple(stride * (size > 1) for stride, size in scale_strides), tuple(block), *weight.shape[1:],
    )  # fmt: skip
    return Weight(weight, bias, scale, x_scale, *map(constant, constants))


def _weight_tiles(weight: Tensor, is_split: bool, config: Config) -> TensorDescriptor | None:
    (experts, out_features, in_features), (by_expert, by_row, _) = weight.shape, weight.stride()
    n, k, half = config.block_size_n, config.block_size_k, out_features // 2
    if not suits_tma(weight[0]) or by_expert == 0 or by_expert * weight.itemsize % 16 or max(n, k) > 256:
        return None
    if is_split:
        strides = [by_expert, half * by_row, by_row, 1]
        return TensorDescriptor(weight, [experts, 2, half, in_features], strides, [1, 2, n // 2, k])
    return TensorDescriptor.from_tensor(weight, [1, n, k])


def _is_pipelined(x: Tensor, weight: Tensor, config: Config) -> bool:
    """Whether both operands of the base GEMM go through a ring of stages.

    If one stays at a fixed place in shared memory and the expand takes that place over, ptxas 12.8 can build
    the expand's descriptor for Hopper's MMA from a register that was never set. A loop whose length is
    known can be unrolled to the same effect, which is why `depth` is no constant.
    """
    matrix = weight[0] if weight.stride(2) == 1 else weight[0].T
    sizes = weight.stride(0), x.shape[1], matrix.shape[1]
    is_whole = all(size * x.itemsize % 16 == 0 for size in sizes) and x.stride(0) % 16 == 0
    return (
        config.num_stages > 1 and weight.dtype == x.dtype and is_whole and suits_tma(x) and suits_tma(matrix)
    )


def launch_gemm(
    y: Tensor,
    x: Tensor,
    projection: Projection,
    order: Sorted,
    config: Config,
    target: Target,
    activation: str = "",
    x_scale: Tensor | None = None,
    hidden: Tensor | None = None,
    routing: Routing | None = None,
    transposed: bool = False,
) -> None:
    """With `hidden`, it must come right behind the shrink that writes it."""
    if hidden is not None and target.has_wgmma and not _is_pipelined(x, projection.weight, config):
        config = config._replace(block_size_m=min(config.block_size_m, _TALLEST_WITHOUT_WGMMA))
    weight, height, is_sorted = _weight(projection, x_scale, transposed), config.block_size_m, order.is_sorted
    is_interleaved = activation == "swiglu_oai"
    is_split = activation not in ("", "relu2") and not is_interleaved
    waits_first, streams_b = height > 64, height == 64 and x.itemsize == 1
    has_halves = height > 64 and is_sorted
    is_native = target.has_tma and x.itemsize <= 2 and weight.pointer.dtype == x.dtype
    is_swapped = is_native and x.itemsize == 1 and height < 64 <= config.block_size_n
    flags = is_split, is_interleaved, projection.is_w2, is_swapped, streams_b, waits_first, has_halves
    form = Form(*map(constant, (activation, *flags)))
    weight_tiles = x_tiles = x_half_tiles = None
    if is_native and height >= 64:
        weight_tiles = _weight_tiles(weight.pointer, is_split, config)
    if weight_tiles and projection.is_w2 and is_sorted and suits_tma(x):
        x_tiles = TensorDescriptor.from_tensor(x, [height, config.block_size_k])
        x_half_tiles = (
            TensorDescriptor.from_tensor(x, [height // 2, config.block_size_k]) if has_halves else None
        )
    tile_count, pdl = order.tile_count(height), target.has_dependent_launch
    is_first = not (is_sorted or projection.is_w2) and hidden is None and x_scale is None
    launch(
        moe_gemm_kernel, tile_count * cdiv(weight.out_features.value, config.block_size_n), *order,
        tile_count, weight.in_features.value, y, bundles.matrix(x, order.pairs), x_tiles, x_half_tiles,
        weight, weight_tiles, hidden, None if hidden is None else bundles.lora_a(projection.b), routing, form,
        bundles.kernel_config(config), pdl, **options_of(config, starts_early=pdl and not is_first),
    )  # fmt: skip
