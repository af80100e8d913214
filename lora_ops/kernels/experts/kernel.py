"""The experts' grouped GEMM. After its loop over K, the tile's adapters are further steps of the same sum.

w13's tile holds a block of gate beside the same block of up, so it writes only their activation.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from lora_ops.kernels.bundles import KernelConfig, LoraA, Matrix, Routing
from lora_ops.kernels.experts.activation import activated
from lora_ops.kernels.experts.bundles import ExpertWeight, Variant, columns_of
from lora_ops.kernels.experts.chunks import chunks_of, count_chunks, next_chunk, take
from lora_ops.kernels.experts.expand import add_all_chunks, add_chunks, load_b, load_hidden, stream_chunks
from lora_ops.kernels.experts.mainloop import base_sums
from lora_ops.kernels.experts.tiles import Blend, Tile, Tiles, load_blend, load_entry, open_entry, open_tile
from lora_ops.kernels.gemm.scales import Scales
from lora_ops.kernels.routing.experts import Pairs
from lora_ops.kernels.routing.tiles import tile_and_column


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
    weight: ExpertWeight,
    weight_tiles: tl.tensor_descriptor,
    scales: Scales,
    hidden: tl.tensor,
    b: LoraA,
    routing: Routing,
    variant: Variant,
    config: KernelConfig,
    PDL: tl.constexpr,
) -> None:
    if hidden is not None:
        columns = columns_of(block, weight, variant, config.block_size_n)
        slots = tile.slot if blend.size == 0 else load_blend(given, blend, tile, 0)[0]
        rows, place = chunks_of(routing, slots, num_slots, b.in_features), (tile.expert, tile.pair, columns)
        if variant.streams_b:
            count = count_chunks(rows)
        else:
            # The first step's B arrives during the base GEMM.
            chunks, upcoming = take(rows, next_chunk(rows, -1), config.split)
            b_tile = load_b(b, chunks, tile.expert, columns, 1)
        if variant.waits_first:
            if PDL:
                gdc_wait()
            hidden_tiles = load_hidden(hidden, b, chunks, tile.pair, rows[0])
    total = base_sums(x, x_tiles, weight, weight_tiles, scales, tile, block, pairs, depth, variant, config)
    if hidden is not None:
        if PDL and not variant.waits_first:
            gdc_wait()
        if variant.streams_b:
            total = stream_chunks(total, hidden, b, routing, place, rows, count, config.split + 1)
        else:
            if not variant.waits_first:
                hidden_tiles = load_hidden(hidden, b, chunks, tile.pair, rows[0])
            total = add_chunks(
                total, hidden, b, routing, place, rows, (chunks, upcoming, b_tile, hidden_tiles)
            )
        if blend.size > 1:
            # A blend goes place by place along M, so that the slots' numbers change no sum.
            for part in range(1, blend.size):
                later = chunks_of(routing, load_blend(given, blend, tile, part)[0], num_slots, b.in_features)
                later_place = tile.expert, tile.pair + part * pairs, columns
                total = add_all_chunks(
                    total, hidden, b, routing, later_place, later, variant.streams_b, config.split
                )
    if variant.activation == "":
        # The multiplication keeps the rounding behind the last MMA's wait: see `shrink_mainloop`.
        values, row = total * (pairs > 0).to(tl.float32), tile.pair
    else:
        values, row = activated(total, variant), tile.place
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
    weight: ExpertWeight,
    weight_tiles: tl.tensor_descriptor,
    scales: Scales,
    hidden: tl.tensor,
    b: LoraA,
    routing: Routing,
    variant: Variant,
    config: KernelConfig,
    PDL: tl.constexpr,
) -> None:
    """Computes one projection of an expert layer, with its adapters, into a contiguous y.

    `depth` is K. `config.split` is how many chunks of B are loaded at a time.
    """
    HEIGHT: tl.constexpr = config.block_size_m
    BLOCKS: tl.constexpr = (weight.out_features + config.block_size_n - 1) // config.block_size_n
    if PDL:
        if hidden is None:
            gdc_wait()
        gdc_launch_dependents()
    number, block = tile_and_column(tl.program_id(0), tile_count, BLOCKS, config.group_size_m)
    if variant.has_halves:
        entry = load_entry(tiles, pairs, number, HEIGHT)
        if entry[1] > 0 and entry[1] <= HEIGHT // 2:
            _compute_tile(
                open_entry(tiles, pairs, entry, HEIGHT // 2), block, pairs, num_slots, given, blend, depth, y,
                x, x_half_tiles, weight, weight_tiles, scales, hidden, b, routing, variant, config, PDL,
            )  # fmt: skip
            return
        tile = open_entry(tiles, pairs, entry, HEIGHT)
    else:
        tile = open_tile(given, tiles, pairs, number, HEIGHT)
    if tile.count > 0:
        _compute_tile(
            tile, block, pairs, num_slots, given, blend, depth, y, x, x_tiles, weight, weight_tiles, scales,
            hidden, b, routing, variant, config, PDL,
        )  # fmt: skip
    elif PDL:
        # Later work waits only for this launch, so even with no tile it must outlast the shrink.
        if tl.program_id(0) == 0:
            gdc_wait()
