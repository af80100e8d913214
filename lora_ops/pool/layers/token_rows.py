"""The rows that an adapter replaces in an embedding or a head: PEFT's `trainable_token_indices`.

A slot holds only those rows, where a copy of the weight would take as much memory as the vocabulary.
"""

import torch
from torch import Tensor

from lora_ops.functional import Adapters, shrink
from lora_ops.pool.choice.rows import Rows
from lora_ops.pool.layers.base import AdaptedLayer, Values
from lora_ops.pool.store.memory import Spec

# An adapter with more tokens replaces the whole weight.
MAX_TOKENS = 256
TOKEN_IDS, ROWS, COUNT = "token_ids", "token_rows", "token_count"


def specs(features: int, dtype: torch.dtype) -> dict[str, Spec]:
    return {
        TOKEN_IDS: Spec((MAX_TOKENS,), torch.int64, neutral=-1),
        ROWS: Spec((MAX_TOKENS, features), dtype),
        COUNT: Spec((), torch.int32, neutral=0),
    }


def values(ids: Tensor, weights: Tensor) -> Values:
    """Returns the buffers' values for distinct token ids, with a row of `weights` for each."""
    return {TOKEN_IDS: ids, ROWS: weights, COUNT: torch.tensor(len(ids), device="cpu")}


def in_embeddings(layer: AdaptedLayer, rows: Rows, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns whether each id is among its adapter's tokens [T, 1], and if so its row [T, features]."""
    is_replaced, position = (layer.buffers[TOKEN_IDS].of(rows.row_slots()) == ids.reshape(-1, 1)).max(1)
    return is_replaced[:, None], layer.tensor(ROWS)[layer.trained_rows(rows).row_slots(), position]


def in_logits(layer: AdaptedLayer, rows: Rows, y: Tensor, x: Tensor) -> Tensor:
    """Returns the head's output y, with the logits of each adapter's tokens computed from its rows."""
    weights, ids = layer.tensor(ROWS), layer.buffers[TOKEN_IDS].of(rows.row_slots())
    is_used, ids, logits = ids >= 0, ids.clamp(min=0), y.reshape(-1, y.shape[-1])
    adapters = Adapters([weights], [], ranks=layer.tensor(COUNT))
    routing = layer.trained_rows(rows).routing_without_blends()
    replaced = shrink(x.reshape(-1, x.shape[-1]).to(weights.dtype), adapters, routing)[0]
    if layer.module.bias is not None:
        replaced = replaced + layer.module.bias[ids]
    # The unused entries all point at token 0, where a plain scatter would race with a used one.
    cleared = logits.scatter_add(1, ids, torch.where(is_used, -logits.gather(1, ids), 0))
    return cleared.scatter_add_(1, ids, torch.where(is_used, replaced, 0).to(y.dtype)).view(y.shape)
