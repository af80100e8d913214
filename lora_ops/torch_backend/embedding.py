"""The embedding op as one gather for each slice."""

import torch
from torch import Tensor

from lora_ops.ops.batch import batch_of
from lora_ops.torch_backend.routing import owners_of


def shrink_embedding(
    token_ids: Tensor,
    a: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
) -> Tensor:
    batch, (rank, vocabulary) = batch_of(routing, a, scaling, ranks), a[0].shape[1:]
    if batch.rows * vocabulary == 0:
        return token_ids.new_zeros((len(a), batch.rows, rank), dtype=torch.float32)
    slots, in_rank = owners_of(batch, rank)
    token_ids = token_ids.reshape(-1).long()
    safe_ids = token_ids.clamp(0, vocabulary - 1)
    hidden = torch.stack([factor.mT[slots, safe_ids] for factor in a]).float()
    if scaling is not None:
        hidden *= scaling[slots, None]
    return hidden.masked_fill_(~in_rank[:, 0] | (token_ids != safe_ids)[:, None], 0).contiguous()
