"""Dropout on tiles of x, or of its gradient. fake_impls/mask.py defines the mask."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fake_impls import mask
from lora_ops.core.operands import Batch
from lora_ops.kernels import bundles

_ROW_STEP, _COLUMN_STEP = tl.constexpr(mask.ROW_STEP), tl.constexpr(mask.COLUMN_STEP)
_FIRST_MIX, _SECOND_MIX = map(tl.constexpr, mask.MIX_FACTORS)
_LEVELS = tl.constexpr(mask.LEVELS)
_MATRIX_FIELDS = tl.constexpr(len(bundles.Matrix._fields))


class DroppedMatrix(NamedTuple):
    """A `Matrix` with dropout. As a type of its own, it leaves the kernels without dropout as they are."""

    pointer: Any
    row_stride: Any
    column_stride: Any
    fan_out: tl.constexpr
    probabilities: Any  # contiguous [L]
    seed: Any


def matrix(tensor: Tensor, batch: Batch) -> bundles.Matrix | DroppedMatrix:
    plain = bundles.matrix(tensor, batch.rows)
    return plain if batch.dropout is None else DroppedMatrix(*plain, *batch.dropout)


@triton.jit
def open_mask(probabilities: tl.tensor, seed: tl.tensor, slot: tl.tensor, is_slot: tl.tensor) -> tl.tuple:
    """Returns a slot's mask, as `dropped` takes it, and the factor for what it keeps."""
    p = tl.load(probabilities + slot, mask=is_slot, other=0.0)
    p = tl.where(p > 0, p, 0.0)
    threshold = tl.where(p < 1, p * _LEVELS, _LEVELS - 1).to(tl.int32).to(tl.uint32) << 8
    words = tl.load(seed).to(tl.uint32), tl.load(seed + 1).to(tl.uint32)
    return (words[0], words[1], threshold), tl.where(p < 1, 1.0, 0.0) / tl.where(p < 1, 1 - p, 1.0)


@triton.constexpr_function
def has_dropout(fields: int) -> bool:
    """Tells a `DroppedMatrix` from a `Matrix`, by the number of its fields."""
    return fields > _MATRIX_FIELDS.value


@triton.jit
def dropped(tile: tl.tensor, row: tl.tensor, column: tl.tensor, slot_mask: tl.tuple) -> tl.tensor:
    """Zeroes the elements of a tile that the mask drops."""
    row_seed, column_seed, threshold = slot_mask
    row_key = row.to(tl.uint32) * _ROW_STEP + row_seed
    row_key = (row_key ^ (row_key >> 16)) * _FIRST_MIX
    row_key = (row_key ^ (row_key >> 15)) * _SECOND_MIX
    column_key = column.to(tl.uint32) * _COLUMN_STEP + column_seed
    column_key = (column_key ^ (column_key >> 15)) | 1
    return tl.where(row_key[:, None] * column_key[None, :] >= threshold, tile, tl.zeros_like(tile))
