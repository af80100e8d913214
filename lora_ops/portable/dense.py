"""The dense ops as batched float32 products over the routing's tiles.

Results are scattered into buffers of T + 1 rows, whose last row takes what is to be thrown away.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lora_ops.portable.routing import tile_batches
from lora_ops.views import as_rows, writable_rows


def _own_dtypes(device: torch.device) -> AbstractContextManager[object]:
    """Autocast would reach into the op, and change its sums and the dtype that the fake promised."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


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
    x = as_rows(x)
    rows, (num_slots, rank, inputs) = len(x), a[0].shape
    hidden = x.new_zeros((len(a), rows + 1, rank), dtype=torch.float32)
    with _own_dtypes(x.device):
        for tiles in tile_batches(routing, ranks, rows, num_slots, rank, inputs):
            x_tiles = x[tiles.sources].float()
            for factor, part in zip(a, hidden, strict=True):
                product = torch.bmm(x_tiles, factor[tiles.slots].float().mT)
                if scaling is not None:
                    product *= scaling[tiles.slots, None, None]
                part[tiles.targets] = torch.where(tiles.in_rank[:, None], product, 0).flatten(0, 1)
    return hidden[:, :rows].clone(memory_format=torch.contiguous_format)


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
    _, rows, rank = hidden.shape
    widths = [factor.shape[1] for factor in b]
    with _own_dtypes(y.device), writable_rows(y, offset, sum(widths)) as matrix:
        result = matrix.new_zeros((rows + 1, sum(widths)))
        if add_inputs:
            result[:rows] = matrix
        for tiles in tile_batches(routing, ranks, rows, len(b[0]), rank, max(widths)):
            in_rank = tiles.in_rank[:, None]
            for factor, part, columns in zip(b, hidden, result.split(widths, 1), strict=True):
                b_tiles = torch.where(in_rank, factor[tiles.slots], 0).float()
                delta = torch.bmm(torch.where(in_rank, part[tiles.sources], 0), b_tiles.mT).flatten(0, 1)
                if add_inputs:
                    delta += columns[tiles.targets]
                columns[tiles.targets] = delta.to(y.dtype)
        matrix.copy_(result[:rows])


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
    expand(y, shrink(x, a, routing, scaling, ranks), b, routing, ranks, offset)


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
        y = torch.nn.functional.linear(as_rows(x), weight, bias)
    add_lora(y, x, a, b, routing, scaling, ranks)
    return y.view(*x.shape[:-1], len(weight))
