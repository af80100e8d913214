"""The ops as batched float32 products over the routing's tiles, or over the rows when they are few.

The tiles' results are scattered into buffers with one more row, which takes what is to be thrown away.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_ops.ops.autocast import without_autocast
from lora_ops.ops.batch import Batch, batch_of
from lora_ops.ops.views import as_rows, writable_rows
from lora_ops.torch_backend.routing import Owners, few_rows, tile_batches

_ALIGNMENT = 64  # bytes


def _products(rows: Tensor, matrices: Tensor) -> Tensor:
    """rows @ matrices.mT for each tile, with every row aligned to 64 bytes.

    The order of BLAS's sums depends on a row's alignment, which would tie its bits to its place in a tile.
    """
    if padding := -rows.shape[-1] % (_ALIGNMENT // 4):
        rows, matrices = F.pad(rows, (0, padding)), F.pad(matrices, (0, padding))
    return torch.bmm(rows, matrices.mT)


def _cleared(scratch: Tensor, kept: Tensor) -> Tensor:
    """`scratch` in float32, with zeros where `kept` is false. It may be overwritten.

    Multiplying the bits removes a NaN as `where` would, in a fraction of its time on a CPU.
    """
    scratch = scratch.float()
    scratch.view(torch.int32).mul_(kept)
    return scratch


def _gather(matrix: Tensor, rows: Tensor) -> Tensor:
    """matrix[rows], which on a CPU would copy element by element."""
    return matrix.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _shrink_rows(x: Tensor, a: list[Tensor], rows: Owners, scaling: Tensor | None) -> list[Tensor]:
    """hidden, as [T, 1, R] for each slice."""
    slots, in_rank = rows
    x = as_rows(x).unsqueeze(1).float()
    if x.data_ptr() % _ALIGNMENT or not x.is_contiguous():
        x = x.clone(memory_format=torch.contiguous_format)
    hidden = [_products(x, factor.index_select(0, slots).float()) for factor in a]
    if scaling is not None:
        scaling = scaling.index_select(0, slots).view(-1, 1, 1)
        hidden = [part.mul_(scaling) for part in hidden]
    return [_cleared(part, in_rank) for part in hidden]


def _expand_rows(hidden: list[Tensor], b: list[Tensor], rows: Owners) -> Tensor:
    """The float32 delta [T, N], from what `_shrink_rows` gives. It is zero on rows with no adapter."""
    parts = [
        _products(part, _cleared(factor.index_select(0, rows.slots), rows.in_rank))
        for part, factor in zip(hidden, b, strict=True)
    ]
    return (torch.cat(parts, 2) if len(parts) > 1 else parts[0]).squeeze(1)


def _add_rows(y: Tensor, delta: Tensor, rows: Owners) -> None:
    """Adding even zero could change the bits of a row with no adapter."""
    y.copy_(torch.where(rows.in_rank[:, :, 0], delta.add_(y).to(y.dtype), y))


def _shrink_tiles(x: Tensor, a: list[Tensor], batch: Batch) -> Tensor:
    x, (rank, inputs) = as_rows(x), a[0].shape[-2:]
    hidden = x.new_zeros((len(a), batch.rows + 1, rank), dtype=torch.float32)
    for tiles in tile_batches(batch, rank, inputs):
        x_tiles = _gather(x, tiles.sources // (batch.rows // len(x))).float()
        for factor, part in zip(a, hidden, strict=True):
            product = _products(x_tiles, tiles.of(factor).float())
            if batch.scaling is not None:
                product *= batch.scaling[tiles.slots, None, None]
            if batch.row_weights is not None:
                product *= batch.row_weights.view(-1, 1)[tiles.sources]
            part[tiles.targets] = torch.where(tiles.in_rank[:, None], product, 0).flatten(0, 1)
    return hidden[:, : batch.rows]


def _expand_tiles(y: Tensor, hidden: Tensor, b: list[Tensor], batch: Batch, add: bool) -> None:
    """y is [rows, N]."""
    _, rows, rank = hidden.shape
    widths = [factor.shape[-2] for factor in b]
    result = F.pad(y, (0, 0, 0, 1)) if add else y.new_zeros((rows + 1, sum(widths)))
    for tiles in tile_batches(batch, rank, max(widths)):
        in_rank = tiles.in_rank[:, None]
        for factor, part, columns in zip(b, hidden, result.split(widths, 1), strict=True):
            hidden_tiles = _cleared(_gather(part, tiles.sources), in_rank)
            delta = _products(hidden_tiles, _cleared(tiles.of(factor), in_rank)).flatten(0, 1)
            if add:
                delta += columns.index_select(0, tiles.targets)
            columns[tiles.targets] = delta.to(y.dtype)
    y.copy_(result[:rows])


def _width(b: list[Tensor]) -> int:
    return sum(factor.shape[-2] for factor in b)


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
    batch = batch_of(routing, a, scaling, ranks)
    with without_autocast(x.device):
        if rows := few_rows(batch, *a[0].shape[-2:]):
            return torch.stack(_shrink_rows(x, a, rows, scaling)).squeeze(2)
        hidden = _shrink_tiles(x, a, batch).clone(memory_format=torch.contiguous_format)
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
    batch = batch_of(routing, b, None, ranks)
    with without_autocast(y.device), writable_rows(y, offset, _width(b)) as matrix:
        if rows := few_rows(batch, hidden.shape[-1], matrix.shape[1]):
            parts = [torch.where(rows.in_rank, part.unsqueeze(1).contiguous(), 0) for part in hidden]
            delta = _expand_rows(parts, b, rows)
            if add_inputs:
                _add_rows(matrix, delta, rows)
            else:
                matrix.copy_(delta)
        else:
            _expand_tiles(matrix, hidden.flatten(1, -2), b, batch, add_inputs)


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
    batch, width = batch_of(routing, a, scaling, ranks), _width(b)
    with without_autocast(y.device), writable_rows(y, offset, width) as matrix:
        if rows := few_rows(batch, a[0].shape[1], max(x.shape[-1], width)):
            _add_rows(matrix, _expand_rows(_shrink_rows(x, a, rows, scaling), b, rows), rows)
        else:
            _expand_tiles(matrix, _shrink_tiles(x, a, batch), b, batch, add=True)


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
    with without_autocast(y.device), writable_rows(y, offset, _width(b)) as matrix:
        _expand_tiles(matrix, _shrink_tiles(x, a, batch), b, batch, add_inputs)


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
    batch, matrix = batch_of(routing, a, scaling, ranks), as_rows(x)
    with without_autocast(x.device):
        y = F.linear(matrix, weight, bias)
        if rows := few_rows(batch, a[0].shape[1], max(weight.shape)):
            # A row with no adapter gains the same zero in every batch.
            y.add_(_expand_rows(_shrink_rows(matrix, a, rows, scaling), b, rows))
        else:
            _expand_tiles(y, _shrink_tiles(matrix, a, batch), b, batch, add=True)
    return y.view(*x.shape[:-1], weight.shape[0])
