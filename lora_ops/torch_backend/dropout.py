"""Dropout on tiles of x, or of its gradient. fake_impls/mask.py defines the mask."""

import torch
from torch import Tensor

from fake_impls import mask
from lora_ops.core.operands import Dropout


def _xor_shifted(words: Tensor, bits: int) -> Tensor:
    """Computes words ^ (words >> bits) as if they were unsigned."""
    return words ^ ((words >> bits) & ((1 << (32 - bits)) - 1))


def drop_(tiles: Tensor, rows: Tensor, slots: Tensor, dropout: Dropout | None) -> Tensor:
    """Applies dropout in place. tiles: float32 [tiles, height, K]. rows: [tiles, height]. slots: [tiles]."""
    if dropout is None:
        return tiles
    p = dropout.probabilities[slots, None, None].nan_to_num(0).clamp(0, 1)
    row_keys = rows.int() * mask.ROW_STEP + dropout.seed[0]
    for bits, factor in zip((16, 15), mask.MIX_FACTORS, strict=True):
        row_keys = _xor_shifted(row_keys, bits) * factor
    columns = torch.arange(tiles.shape[-1], dtype=torch.int32, device=tiles.device)
    column_keys = _xor_shifted(columns * mask.COLUMN_STEP + dropout.seed[1], 15) | 1
    levels = (row_keys[..., None] * column_keys).bitwise_right_shift_(8).bitwise_and_(mask.LEVELS - 1)
    is_dropped = levels < (p * mask.LEVELS).int().clamp(max=mask.LEVELS - 1)
    return tiles.masked_fill_(is_dropped, 0).mul_(torch.where(p < 1, 1 / (1 - p), 0))
