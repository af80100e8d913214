"""The ops as batched float32 products over the routing's tiles.

Results are scattered into buffers with one more row, which takes what is to be thrown away.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.batch import Batch, batch_of
from lora_ops.portable.routing import tile_batches
from lora_ops.views import as_rows, writable_rows


def _own_dtypes(device: torch.device) -> AbstractContextManager[object]:
    """Autocast would reach into the op, and change its sums and the dtype that the fake promised."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def _products(rows: Tensor, matrices: Tensor) -> Tensor:
    """rows @ matrices.mT for each tile, with every row aligned to 64 bytes.

    The order of BLAS's sums depends on a row's alignment, which would tie its bits to its place in a tile.
    """
    if padding := -rows.shape[-1] % 16:
        rows, matrices = F.pad(rows, (0, padding)), F.pad(matrices, (0, padding))
    return torch.bmm(rows, matrices.mT)


def _shrink(x: Tensor, a: list[Tensor], batch: Batch) -> Tensor:
    x, (rank, inputs) = as_rows(x), a[0].shape[-2:]
    hidden = x.new_zeros((len(a), batch.rows + 1, rank), dtype=torch.float32)
    with _own_dtypes(x.device):
        for tiles in tile_batches(batch, rank, inputs):
            x_tiles = x[tiles.sources // (batch.rows // len(x))].float()
            for factor, part in zip(a, hidden, strict=True):
                product = _products(x_tiles, tiles.of(factor).float())
                if batch.scaling is not None:
                    product *= batch.scaling[tiles.slots, None, None]
                if batch.row_weights is not None:
                    product *= batch.row_weights.view(-1, 1)[tiles.sources]
                part[tiles.targets] = torch.where(tiles.in_rank[:, None], product, 0).flatten(0, 1)
    return hidden[:, : batch.rows]


def _expand(y: Tensor, hidden: Tensor, b: list[Tensor], batch: Batch, offset: int, add_inputs: bool) -> None:
    _, rows, rank = hidden.shape
    widths = [factor.shape[-2] for factor in b]
    with _own_dtypes(y.device), writable_rows(y, offset, sum(widths)) as matrix:
        result = matrix.new_zeros((rows + 1, sum(widths)))
        if add_inputs:
            result[:rows] = matrix
        for tiles in tile_batches(batch, rank, max(widths)):
            in_rank = tiles.in_rank[:, None]
            for factor, part, columns in zip(b, hidden, result.split(widths, 1), strict=True):
                b_tiles = torch.where(in_rank, tiles.of(factor), 0).float()
                delta = _products(torch.where(in_rank, part[tiles.sources], 0), b_tiles).flatten(0, 1)
                if add_inputs:
                    delta += columns[tiles.targets]
                columns[tiles.targets] = delta.to(y.dtype)
        matrix.copy_(result[:rows])


def shrink(
    x: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    *,
    shrink_block_size_m: int = 0,
    shrink_block_size_n: int = 0,
    shrink_block_size_k: int = 0,
    shrink_group_size_m: int = 0,
    shrink_num_warps: int = 0,
    shrink_num_stages: int = 0,
) -> Tensor:
    hidden = _shrink(x, a, batch_of(routing, a, scaling, ranks)).clone(memory_format=torch.contiguous_format)
    return hidden if routing.dim() == 1 else hidden.unflatten(1, (len(x), len(routing)))


def expand(
    y: Tensor,
    hidden: Tensor,
    b: list[Tensor],
    routing: Tensor,
    ranks: Tensor | None = None,
    offset: int = 0,
    add_inputs: bool = True,
    *,
    expand_block_size_m: int = 0,
    expand_block_size_n: int = 0,
    expand_block_size_k: int = 0,
    expand_group_size_m: int = 0,
    expand_num_warps: int = 0,
    expand_num_stages: int = 0,
) -> None:
    _expand(y, hidden.flatten(1, -2), b, batch_of(routing, b, None, ranks), offset, add_inputs)


def add_lora(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    offset: int = 0,
    *,
    shrink_block_size_m: int = 0,
    shrink_block_size_n: int = 0,
    shrink_block_size_k: int = 0,
    shrink_group_size_m: int = 0,
    shrink_num_warps: int = 0,
    shrink_num_stages: int = 0,
    expand_block_size_m: int = 0,
    expand_block_size_n: int = 0,
    expand_block_size_k: int = 0,
    expand_group_size_m: int = 0,
    expand_num_warps: int = 0,
    expand_num_stages: int = 0,
) -> None:
    batch = batch_of(routing, a, scaling, ranks)
    _expand(y, _shrink(x, a, batch), b, batch, offset, add_inputs=True)


def fused_moe_lora(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    topk_weights: Tensor | None = None,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    offset: int = 0,
    add_inputs: bool = True,
    *,
    shrink_block_size_m: int = 0,
    shrink_block_size_n: int = 0,
    shrink_block_size_k: int = 0,
    shrink_group_size_m: int = 0,
    shrink_num_warps: int = 0,
    shrink_num_stages: int = 0,
    expand_block_size_m: int = 0,
    expand_block_size_n: int = 0,
    expand_block_size_k: int = 0,
    expand_group_size_m: int = 0,
    expand_num_warps: int = 0,
    expand_num_stages: int = 0,
) -> None:
    batch = batch_of(routing, [*a, *b], scaling, ranks, topk_weights)
    _expand(y, _shrink(x, a, batch), b, batch, offset, add_inputs)


def linear(
    x: Tensor,
    weight: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    bias: Tensor | None = None,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    *,
    shrink_block_size_m: int = 0,
    shrink_block_size_n: int = 0,
    shrink_block_size_k: int = 0,
    shrink_group_size_m: int = 0,
    shrink_num_warps: int = 0,
    shrink_num_stages: int = 0,
    expand_block_size_m: int = 0,
    expand_block_size_n: int = 0,
    expand_block_size_k: int = 0,
    expand_group_size_m: int = 0,
    expand_num_warps: int = 0,
    expand_num_stages: int = 0,
) -> Tensor:
    with _own_dtypes(x.device):
        y = F.linear(as_rows(x), weight, bias)
    add_lora(y, x, a, b, routing, scaling, ranks)
    return y.view(*x.shape[:-1], len(weight))
