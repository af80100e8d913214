"""The forward ops as batched float32 matmuls over the routing's tiles, or over the rows when they are few.

The tiles' results are scattered into buffers with one more row, which takes what is to be thrown away.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls import layout
from lora_ops.core import invariance
from lora_ops.core.autocast import without_autocast
from lora_ops.core.operands import Batch, Operands
from lora_ops.core.shapes import Op
from lora_ops.torch_backend.dropout import drop_
from lora_ops.torch_backend.routing import RowSlots, few_rows, row_slots, tile_batches

_ALIGNMENT = 64  # bytes


def aligned_bmm(rows: Tensor, matrices: Tensor) -> Tensor:
    """Computes rows @ matrices.mT for each tile, with every row aligned to 64 bytes.

    The order of BLAS's sums depends on a row's alignment, which would tie its bits to its place in a tile.
    """
    if padding := -rows.shape[-1] % (_ALIGNMENT // 4):
        rows, matrices = F.pad(rows, (0, padding)), F.pad(matrices, (0, padding))
    return torch.bmm(rows, matrices.mT)


def _cleared(scratch: Tensor, kept: Tensor) -> Tensor:
    """Returns `scratch` in float32, with zeros where `kept` is false. It may be overwritten.

    Multiplying the bits removes a NaN as `where` would, in a fraction of its time on a CPU.
    """
    scratch = scratch.float()
    scratch.view(torch.int32).mul_(kept)
    return scratch


def _gather(matrix: Tensor, rows: Tensor) -> Tensor:
    """Returns matrix[rows]. On a CPU, indexing itself would copy element by element."""
    return matrix.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _shrink_rows(x: Tensor, a: Sequence[Tensor], rows: RowSlots, scaling: Tensor | None) -> list[Tensor]:
    """Computes hidden row by row, as [T, 1, R] for each slice."""
    slots, in_rank = rows
    x = x.unsqueeze(1).float()
    if x.data_ptr() % _ALIGNMENT or not x.is_contiguous():
        x = x.clone(memory_format=torch.contiguous_format)
    hidden = [aligned_bmm(x, matrix.index_select(0, slots).float()) for matrix in a]
    if scaling is not None:
        scaling = scaling.index_select(0, slots).view(-1, 1, 1)
        hidden = [part.mul_(scaling) for part in hidden]
    return [_cleared(part, in_rank) for part in hidden]


def _expand_rows(hidden: list[Tensor], b: Sequence[Tensor], rows: RowSlots) -> Tensor:
    """Computes the float32 delta [T, N] from what `_shrink_rows` gives.

    It is zero on rows with no adapter.
    """
    parts = [
        aligned_bmm(part, _cleared(matrix.index_select(0, rows.slots), rows.in_rank))
        for part, matrix in zip(hidden, b, strict=True)
    ]
    return (torch.cat(parts, 2) if len(parts) > 1 else parts[0]).squeeze(1)


def _add_rows(y: Tensor, delta: Tensor, rows: RowSlots) -> None:
    """Adds the delta to the rows that have an adapter. Adding even zero could change another row's bits."""
    y.copy_(torch.where(rows.in_rank[:, :, 0], delta.add_(y).to(y.dtype), y))


def _shrink_tiles(x: Tensor, a: Sequence[Tensor], batch: Batch) -> Tensor:
    rank, in_features = a[0].shape[-2:]
    hidden = x.new_zeros((len(a), batch.rows + 1, rank), dtype=torch.float32)
    for tiles in tile_batches(batch, rank, in_features):
        x_tiles = _gather(x, tiles.sources // (batch.rows // len(x))).float()
        drop_(x_tiles, tiles.sources, tiles.slots, batch.dropout)
        for matrix, part in zip(a, hidden, strict=True):
            product = aligned_bmm(x_tiles, tiles.of(matrix).float())
            if batch.scaling is not None:
                product *= batch.scaling[tiles.slots, None, None]
            if batch.row_weights is not None:
                product *= batch.row_weights.view(-1, 1)[tiles.sources // batch.blend]
            if batch.is_weighted:
                product *= layout.weights_of(batch.routing, batch.num_slots)[tiles.sources]
            part[tiles.targets] = torch.where(tiles.in_rank[:, None], product, 0).flatten(0, 1)
    return hidden[:, : batch.rows]


def _expand_tiles(y: Tensor, hidden: Tensor, b: Sequence[Tensor], batch: Batch, add: bool) -> None:
    """Expands tile by tile into y, which is [rows, N]."""
    if batch.blend > 1:
        return _expand_blends(y, hidden, b, batch, add)
    _, rows, rank = hidden.shape
    out_features = [matrix.shape[-2] for matrix in b]
    result = F.pad(y, (0, 0, 0, 1)) if add else y.new_zeros((rows + 1, sum(out_features)))
    for tiles in tile_batches(batch, rank, max(out_features)):
        in_rank = tiles.in_rank[:, None]
        for matrix, part, columns in zip(b, hidden, result.split(out_features, 1), strict=True):
            hidden_tiles = _cleared(_gather(part, tiles.sources), in_rank)
            delta = aligned_bmm(hidden_tiles, _cleared(tiles.of(matrix), in_rank)).flatten(0, 1)
            if add:
                delta += columns.index_select(0, tiles.targets)
            columns[tiles.targets] = delta.to(y.dtype)
    y.copy_(result[:rows])


def _expand_blends(y: Tensor, hidden: Tensor, b: Sequence[Tensor], batch: Batch, add: bool) -> None:
    """Expands a blend into y, which is [rows / M, N] and is rounded once."""
    deltas = y.new_empty((batch.rows, y.shape[1]), dtype=torch.float32)
    _expand_tiles(deltas, hidden, b, batch._replace(blend=1), False)
    has_adapter = y.new_zeros(batch.rows + 1, dtype=torch.bool)
    for tiles in tile_batches(batch, hidden.shape[-1], 0):
        has_adapter.index_fill_(0, tiles.targets, True)
    kept = y if add else y.new_zeros(())
    total = sum(deltas.unflatten(0, (-1, batch.blend)).unbind(1), kept).to(y.dtype)
    y.copy_(torch.where(has_adapter[:-1].view(-1, batch.blend).any(1, keepdim=True), total, kept))


def shrink(x: Tensor, a: Sequence[Tensor], batch: Batch) -> Tensor:
    if rows := few_rows(batch, *a[0].shape[-2:]):
        return torch.stack(_shrink_rows(x, a, rows, batch.scaling)).squeeze(2)
    return _shrink_tiles(x, a, batch).clone(memory_format=torch.contiguous_format)


def _expand(y: Tensor, operands: Operands) -> None:
    op, batch, a, b, x, _, hidden, *_ = operands
    rows = few_rows(batch, b[0].shape[-1], max(y.shape[1], 0 if x is None else x.shape[1]))
    if x is None:
        hidden = hidden.float()
        if not rows:
            return _expand_tiles(y, hidden, b, batch, op.adds)
        parts = [torch.where(rows.in_rank, part.unsqueeze(1).contiguous(), 0) for part in hidden]
    elif rows:
        parts = _shrink_rows(x, a, rows, batch.scaling)
    else:
        return _expand_tiles(y, _shrink_tiles(x, a, batch), b, batch, op.adds)
    delta = _expand_rows(parts, b, rows)
    if op is Op.LINEAR:
        y.add_(delta)  # a row with no adapter gains the same zero in every batch
    elif op.adds:
        _add_rows(y, delta, rows)
    else:
        y.copy_(delta)


def refuse_invariance(device: torch.device) -> None:
    """Raises in the batch-invariant mode, since PyTorch's matmuls order their sums by their sizes."""
    if invariance.is_on:
        raise NotImplementedError(
            invariance.refusal(f"the PyTorch back end, which serves tensors on {device}")
        )


def base_gemm(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Writes the base layer's output to y. Writing to a given tensor also keeps autocast out."""
    torch.nn.functional.linear(x, weight, bias, out=y)  # type: ignore[call-arg]


def run(operands: Operands) -> Tensor | None:
    batch, x, y = operands.batch, operands.x, operands.y
    refuse_invariance(batch.routing.device)
    with without_autocast(batch.routing.device):
        if y is not None:
            if operands.op is Op.LINEAR:
                base_gemm(y, x, operands.weight.dequantize(x.dtype), operands.bias)
            _expand(y, operands)
        if x is None or not (y is None or operands.keeps_hidden):
            return None
        return shrink(x, operands.a, batch._replace(scaling=None) if operands.keeps_hidden else batch)


def shrink_embedding(token_ids: Tensor, a: Sequence[Tensor], batch: Batch) -> Tensor:
    (rank, vocabulary), token_ids = a[0].shape[1:], token_ids.long().repeat_interleave(batch.blend)
    slots, in_rank = row_slots(batch, rank)
    safe_ids = token_ids.clamp(0, vocabulary - 1)
    hidden = torch.stack([matrix.mT[slots, safe_ids] for matrix in a]).float()
    if batch.scaling is not None:
        hidden *= batch.scaling[slots, None]
    if batch.is_weighted:
        hidden *= layout.weights_of(batch.routing, batch.num_slots)
    return hidden.masked_fill_(~in_rank[:, 0] | (token_ids != safe_ids)[:, None], 0).contiguous()
