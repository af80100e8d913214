"""The fused experts of transformers, as in Qwen3-MoE, Mixtral and GPT-OSS.

Their own forward has no place for a delta between its two GEMMs, so this one runs instead. It sorts
the (token, expert) pairs by expert for the base GEMMs, and our ops see each pair as a token.
"""

from typing import Any

import torch
from torch import Tensor

from fake_impls import checks
from lora_ops.functional import add_moe_lora_, route_moe, shrink
from lora_ops.pool.layers.base import Base, Layer, can_add_in_place, plus_expanded
from lora_ops.pool.layers.lora_weights import LoraSlots
from lora_ops.pool.slots.rows import Rows

GATE_UP, UP, DOWN = "gate_up_proj", "up_proj", "down_proj"


def first_weight(module: Any) -> str:
    return GATE_UP if getattr(module, "has_gate", True) else UP


class Experts(Layer):
    def __init__(self, path: str, module: Any, max_rank: int) -> None:
        # It picks PyTorch's grouped GEMM where that exists and compiles, and a loop elsewhere.
        from transformers.integrations.moe import _grouped_mm

        super().__init__(path, module)
        self._grouped_mm = _grouped_mm
        self.count, dtype = len(module.down_proj), module.down_proj.dtype
        # Gate and up of rank r each are one matrix of rank 2r, and PEFT's "all-linear" saves them so.
        max_ranks = {GATE_UP: min(2 * max_rank, checks.MAX_RANK), UP: max_rank, DOWN: max_rank}
        self._first = first_weight(module)
        self.weights = {}
        for name in (self._first, DOWN):
            rank = max_ranks[name]
            _, in_features, out_features = self.matrices(name).shape
            self.weights[name] = LoraSlots(out_features, in_features, rank, dtype, (self.count,), f"{name}.")
        # Elsewhere on a GPU the grouped GEMM waits for the device, which a CUDA graph cannot.
        self._grouping_syncs = self.device.type == "cuda" and not (
            dtype == torch.bfloat16 and torch.cuda.get_device_capability(self.device)[0] in (9, 10)
        )

    def loras(self) -> list[LoraSlots]:
        return list(self.weights.values())

    def matrices(self, name: str) -> Tensor:
        """[E, K, N]"""
        weight = getattr(self.module, name)
        return weight if self.module.is_transposed else weight.mT

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        module = self.module
        tokens, topk_ids, topk_weights = inputs
        self.check_unmoved(module.down_proj, self.weights[DOWN].dtype)
        experts, order = topk_ids.flatten().sort(stable=True)
        token = order // topk_ids.shape[-1]
        rows = self.trained_rows(rows)
        routing = route_moe(rows.row_slots()[token], experts[:, None], rows.num_slots, self.count)
        ends = torch.searchsorted(
            experts, torch.arange(self.count, device=self.device), right=True, out_int32=True
        )

        x = self._project(self._first, tokens.flatten(0, -2)[token], experts, ends, routing)
        x = module._apply_gate(x) if self._first == GATE_UP else module.act_fn(x)
        y = self._project(DOWN, x, experts, ends, routing)
        place = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=self.device))
        weighted = y[place.view(topk_ids.shape)] * topk_weights[..., None]
        return weighted.sum(-2).to(tokens.dtype).view(tokens.shape)

    def _project(self, name: str, x: Tensor, experts: Tensor, ends: Tensor, routing: Tensor) -> Tensor:
        module = self.module
        weight, lora = self.matrices(name), self.weights[name]
        x = x.to(weight.dtype)
        if self._grouping_syncs and (
            module.config._experts_implementation == "batched_mm" or len(x) <= self.count
        ):
            y = torch.bmm(x[:, None], weight[experts])[:, 0]
        else:
            y = self._grouped_mm(x, weight, ends)
        if module.has_bias:
            y = y + getattr(module, f"{name}_bias")[experts]
        if not self.needs(lora.rank_name):
            return y
        adapters, dropout = self.adapters(lora), self.dropout()
        if dropout is not None or not can_add_in_place(y, adapters, x):
            return plus_expanded(y, shrink(x, adapters, routing, dropout), adapters, routing)
        add_moe_lora_(y[:, None], x, adapters, routing)
        return y
