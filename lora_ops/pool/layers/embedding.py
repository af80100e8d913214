"""Embeddings: a matrix whose input is one-hot."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.functional import shrink_embedding
from lora_ops.pool.choice.rows import Rows
from lora_ops.pool.layers import token_rows
from lora_ops.pool.layers.base import REPLACED, Base, Values, plus_expanded
from lora_ops.pool.layers.lora_weights import LoraSlots
from lora_ops.pool.layers.matrix import MatrixLayer
from lora_ops.pool.layers.obstacles import Obstacle, check_weight
from lora_ops.pool.store.memory import Spec

# Models call these on one row of ids, and broadcast the result over the batch.
_SHARED_BY_SEQUENCES = ("position_embeddings", "positions_embed", "token_type_embeddings", "wpe")


class Embedding(MatrixLayer):
    is_transposed = takes_token_rows = True

    def __init__(self, path: str, module: Any, max_rank: int) -> None:
        vocabulary, features = module.weight.shape
        super().__init__(
            path, module, LoraSlots(features, vocabulary, max_rank, module.weight.dtype, is_table=True)
        )
        self.output_scale = float(getattr(module, "embed_scale", 1))
        self._is_shared = path.rpartition(".")[2] in _SHARED_BY_SEQUENCES

    @classmethod
    def of(cls, model: nn.Module, path: str, max_rank: int) -> "Embedding | None":
        if not isinstance(module := model.get_submodule(path), nn.Embedding):
            return None
        if type(module).forward is not nn.Embedding.forward and not hasattr(module, "embed_scale"):
            raise Obstacle(f"{type(module).__name__} has a forward of its own")
        if module.max_norm is not None or module.scale_grad_by_freq:
            raise Obstacle("it has a max_norm or scale_grad_by_freq")
        if re.search(r"relative|distance|(^|_)rel_", path.rpartition(".")[2]):
            raise Obstacle("its ids are distances between positions, which all sequences share")
        check_weight(module.weight)
        return cls(path, module, max_rank)

    def specs(self) -> dict[str, Spec]:
        weight = Spec((self.lora.in_features, self.lora.out_features), self.lora.dtype)
        return (
            super().specs() | {"weight": weight} | token_rows.specs(self.lora.out_features, self.lora.dtype)
        )

    def replacement(self, weight: Tensor) -> Values:
        return {"weight": weight, REPLACED: torch.tensor(1, device="cpu")}

    def sample_input(self, shape: Sequence[int]) -> Tensor:
        return torch.zeros(*shape, dtype=torch.int64, device=self.device)

    def shape_of_rows(self, x: Tensor) -> Sequence[int]:
        if self._is_shared and x.dim() == 2 and x.shape[0] == 1:
            return self.selection.row_map().sequences_with(x.shape[1]), x.shape[1]
        # A single row of ids is more likely positions than one token of each sequence.
        return x.shape if x.dim() > 1 else (1, x.numel())

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        self.check_unmoved(self.module.weight, self.lora.dtype)
        ids, y = inputs[0], base()
        if ids.numel() != rows.sequences * rows.length:
            ids, y = ids.expand(rows.sequences, -1), y.repeat(rows.sequences, 1, 1)
        if self.needs(REPLACED):
            copied = self.tensor("weight")[self.trained_rows(rows).row_slots(), ids.flatten()]
            y = self.where_replaced(rows, self._without_padding(copied, ids) * self.output_scale, y)
        if self.needs(token_rows.TOKEN_IDS):
            is_replaced, found = token_rows.in_embeddings(self, rows, ids)
            found = (self._without_padding(found, ids) * self.output_scale).to(y.dtype)
            y = torch.where(is_replaced, found, y.reshape(found.shape)).view(y.shape)
        if self.needs("rank"):
            adapters = self.adapters(self.lora)
            hidden = self._without_padding(shrink_embedding(ids, adapters, self.routing(rows))[0], ids)[None]
            # Adding in place, which only works without gradients, would round differently.
            y = plus_expanded(y, hidden, adapters, self.routing(rows))
        return self.affine(rows, y)

    def _without_padding(self, found: Tensor, ids: Tensor) -> Tensor:
        """Cuts the gradient of the padding token's rows, which neither the base nor PEFT trains."""
        if not found.requires_grad or self.module.padding_idx is None:
            return found
        is_padding = ids.reshape(-1, *[1] * (found.dim() - 1)) == self.module.padding_idx
        return torch.where(is_padding, found.detach(), found)
