"""The op for embedding layers. The names are those of dense.py, with a vocabulary of V tokens for K."""

import torch
from torch import Tensor

from fake_impls import checks, routing_checks


def shrink_embedding(
    token_ids: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
) -> Tensor:
    """hidden[s, t, :r] = scaling[l] * a[s][l, :r, token_ids[t]], and zero elsewhere.

    token_ids: int32 or int64, of any shape with T elements. a: S tensors [L, R, V].
    Returns hidden, float32 [S, T, R]. A row whose id is not in [0, V) is zero.
    """
    checks.ids("token_ids", token_ids)
    num_slots, rank = checks.embedding_a(a, token_ids.device)
    routing_checks.dense(routing, token_ids.numel(), num_slots, token_ids.device)
    checks.per_slot(scaling, ranks, num_slots, token_ids.device)
    return token_ids.new_empty((len(a), token_ids.numel(), *checks.blend(routing), rank), dtype=torch.float32)
