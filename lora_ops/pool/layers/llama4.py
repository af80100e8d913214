"""Llama 4's experts. They get every token once for each expert, already scaled by the router's score."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.pool.choice.rows import Rows
from lora_ops.pool.layers.base import Base
from lora_ops.pool.layers.expert_tensors import DOWN, GATE_UP
from lora_ops.pool.layers.experts import Experts, check_forward
from lora_ops.pool.layers.obstacles import check_weight


class Llama4Experts(Experts):
    """Each row of the input is a token of its own, with one expert."""

    @classmethod
    def of(cls, model: nn.Module, path: str, max_rank: int) -> "Llama4Experts | None":
        module: Any = model.get_submodule(path)
        if type(module).__name__ != "Llama4TextExperts" or hasattr(module, "_apply_gate"):
            return None
        for name in (GATE_UP, DOWN):
            check_weight(getattr(module, name))
        parent = model.get_submodule(path.rpartition(".")[0])
        check_forward(module, parent, "transformers.models.llama4.modeling_llama4")
        return cls(path, module, max_rank, module.down_proj.dtype)

    def _activated(self, z: Tensor) -> Tensor:
        gate, up = z.chunk(2, -1)
        return self.module.act_fn(gate) * up

    def shape_of_rows(self, x: Tensor) -> Sequence[int]:
        return (x.shape[0] // self.count,)

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        x, rows = inputs[0], self.trained_rows(rows)
        experts = torch.arange(self.count, device=x.device)[:, None].expand(-1, x.shape[0] // self.count)
        # A token is all zeros for the experts that it has not chosen. Its result and gradients are zero too.
        ids = torch.where(x.any(1), experts.flatten(), -1)[:, None]
        slots, strengths = (None if t is None else torch.cat([t] * self.count) for t in rows.lora_slots())
        assert slots is not None
        return self.run(x, ids, x.new_ones(ids.shape), slots, strengths, rows.num_slots)
