"""hidden = scaling * x @ A.T for the pairs of a tile, whose rows may have different adapters.

Every row is multiplied by all the chunks of a step, and stores only its adapter's, so no NaN crosses over.
In float16, a part of the scaling is left to B: see `split_scale`.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import Config
from lora_ops.core.expert_layer import Projection
from lora_ops.kernels import bundles
from lora_ops.kernels.bundles import KernelConfig, LoraA, Matrix, Routing
from lora_ops.kernels.experts.chunks import CHUNK, NO_CHUNK, chunks_of, next_chunk, spread, take
from lora_ops.kernels.experts.tiles import Blend, Sorted, Tiles, load_blend, open_tile
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora.epilogue import split_scale
from lora_ops.kernels.lora.matrices import rows_of_a
from lora_ops.kernels.lora.shrink import shrink_mainloop
from lora_ops.kernels.routing.experts import Pairs
from lora_ops.kernels.routing.tiles import load_slot


@triton.jit(do_not_specialize=["pairs", "num_slots"])
def moe_shrink_kernel(
    given: Pairs,
    tiles: Tiles,
    pairs: tl.tensor,
    num_slots: tl.tensor,
    blend: Blend,
    hidden: tl.tensor,
    x: Matrix,
    a: LoraA,
    routing: Routing,
    config: KernelConfig,
    IS_W2: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes hidden for the expert GEMM's tiles, a few chunks of ranks at a time.

    A tile has `config.split` programs, which take those chunks in turns. In a blend it has M times as many.
    """
    SLICES: tl.constexpr = len(a.pointers)
    COUNT: tl.constexpr = (config.block_size_n + SLICES * CHUNK - 1) // (SLICES * CHUNK)
    PADDED_RANK: tl.constexpr = (a.rank + CHUNK - 1) // CHUNK * CHUNK
    STEPS: tl.constexpr = (a.in_features + config.block_size_k - 1) // config.block_size_k
    if PDL:
        # In this order, the GEMM behind may read all that came before this launch without waiting for it.
        gdc_wait()
        gdc_launch_dependents()
    number = tl.program_id(0) // config.split
    if blend.size == 0:
        tile = open_tile(given, tiles, pairs, number, config.block_size_m)
        slots, row = tile.slot, tile.pair
    else:
        tile = open_tile(given, tiles, pairs, number // blend.size, config.block_size_m)
        slots, weight = load_blend(given, blend, tile, number % blend.size)
        row = tile.pair + number % blend.size * pairs
    rows = chunks_of(routing, slots, num_slots, a.rank)
    row_slots, s = rows[0], tl.arange(0, COUNT * SLICES * CHUNK) // CHUNK % SLICES
    upcoming, turn = next_chunk(rows, -1), tl.program_id(0) % config.split
    while upcoming < NO_CHUNK:
        chunks, upcoming = take(rows, upcoming, COUNT)
        if turn % config.split == 0:
            slot, r, is_chunk = spread(chunks, SLICES)
            scale, rank = load_slot(routing, slot, is_chunk, a.rank)
            is_owner = row_slots[:, None] == slot[None, :]
            is_read = (row_slots >= tl.min(slot)) & (row_slots <= tl.max(slot))
            total = shrink_mainloop(
                x, tile.place if IS_W2 else tile.pair, is_read, rows_of_a(a, (slot, tile.expert), s, r),
                r < rank, 0, tl.where(pairs > 0, STEPS, 0), a.in_features, config,
            )  # fmt: skip
            if routing.scaling is not None:
                scale = split_scale(scale, hidden.dtype.element_ty)[0]
            if blend.size > 0:
                total *= weight[:, None]
            pointers = hidden + row[:, None].to(tl.int64) * (SLICES * PADDED_RANK)
            tl.store(pointers + (s * PADDED_RANK + r)[None, :], total * scale, mask=is_owner)
        turn += 1


def prepare_shrink(
    builder: LauncherBuilder,
    x: Tensor,
    projection: Projection,
    order: Sorted,
    routing: Routing,
    config: Config,
) -> Tensor:
    """Adds the shrink.

    Returns hidden, [M, pairs, S, R in whole chunks], with only a pair's chunks written.
    """
    a, is_first = projection.a, not projection.is_w2 and not order.is_sorted
    parts, pdl = max(1, order.blend.size.value), builder.target.has_dependent_launch
    hidden = builder.empty(x, (parts, order.pairs, len(a), cdiv(a[0].shape[-2], CHUNK.value) * CHUNK.value))
    builder.launch(
        moe_shrink_kernel, order.tile_count(config.block_size_m) * parts * config.split, *order, hidden,
        bundles.matrix(x, order.pairs), bundles.lora_a(a), routing, bundles.kernel_config(config),
        projection.is_w2, pdl, config=config, starts_early=pdl and not is_first,
    )  # fmt: skip
    return hidden
