"""The fused experts of transformers, as in Qwen3-MoE, Mixtral and GPT-OSS.

Their own forward has no place for a delta between its two GEMMs, so `moe` runs instead. Where it lacks the
module's activation, or with dropout, its GEMMs run one at a time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls import checks
from fake_impls.expert_layer import ACTIVATIONS
from lora_ops.functional import Adapters, add_moe_lora_, moe, route_moe, shrink
from lora_ops.ops.activations import activated, joined, split
from lora_ops.pool.layers.base import Base, Layer, can_add_in_place, plus_expanded
from lora_ops.pool.layers.lora_weights import LoraSlots
from lora_ops.pool.slots.rows import Rows
from lora_ops.tuning.arithmetic import cdiv

GATE_UP, UP, DOWN = "gate_up_proj", "up_proj", "down_proj"
_FP8_CLASS = "transformers.integrations.finegrained_fp8.FP8Experts"


def first_weight(module: Any) -> str:
    return GATE_UP if getattr(module, "has_gate", True) else UP


def is_fp8(module: Any) -> bool:
    """By the exact class, since another may mean something else by its scales."""
    kind = f"{type(module).__module__}.{type(module).__name__}"
    return kind == _FP8_CLASS and module.down_proj.dtype == torch.float8_e4m3fn


def weight_scale(module: Any, name: str) -> Tensor | None:
    """As `moe` takes it, or None if it cannot. A static scale for the activations would also clamp them."""
    _, *sizes = getattr(module, name).shape
    scale = getattr(module, f"{name}_scale_inv").detach().float()
    if module.activation_scheme != "dynamic":
        return None
    if module.block_size is None and scale.shape[1:] in ((1, 1), (2, 1)):
        # Gate and up have one each.
        return scale if scale.shape[1] == 1 else scale.repeat_interleave(sizes[0] // 2, 1)
    blocks = [cdiv(size, checks.SCALE_BLOCK) for size in sizes]
    has_our_blocks = tuple(module.block_size or ()) == (checks.SCALE_BLOCK,) * 2
    return scale if has_our_blocks and list(scale.shape[1:]) == blocks else None


def _is_activation(result: Tensor, z: Tensor, name: str) -> bool:
    """Within float32's rounding, where the gate's tail may cancel before it is multiplied by up."""
    expected, inputs = activated(z, name), split(z.abs(), name, 1 if name == "relu2" else 2)
    return bool(((result - expected).abs() <= 1e-5 * (expected.abs() + sum(inputs))).all())


class Experts(Layer):
    def __init__(self, path: str, module: Any, max_rank: int, dtype: torch.dtype) -> None:
        super().__init__(path, module)
        self.count, self.is_quantised = len(module.down_proj), is_fp8(module)
        # Gate and up of rank r each are one matrix of rank 2r, and PEFT's "all-linear" saves them so.
        max_ranks = {GATE_UP: min(2 * max_rank, checks.MAX_RANK), UP: max_rank, DOWN: max_rank}
        self.lacks_gradient = self.is_quantised
        self._first, self._weight_dtype = first_weight(module), module.down_proj.dtype
        self.weights = {}
        for name in (self._first, DOWN):
            rank = max_ranks[name]
            _, in_features, out_features = self.matrices(name).shape
            self.weights[name] = LoraSlots(out_features, in_features, rank, dtype, (self.count,), f"{name}.")
        self.activation = self._name_of_activation()

    def loras(self) -> list[LoraSlots]:
        return list(self.weights.values())

    def matrices(self, name: str) -> Tensor:
        """[E, K, N]"""
        weight = getattr(self.module, name)
        return weight if self.module.is_transposed else weight.mT

    def _activated(self, z: Tensor) -> Tensor:
        return self.module._apply_gate(z) if self._first == GATE_UP else self.module.act_fn(z)

    @torch.no_grad()
    def _name_of_activation(self) -> str | None:
        """By its values, since many classes spell the same function, and many clamp it by a setting."""
        if any(list(child.parameters()) for child in self.module.children()):  # it could be trained
            return None
        sizes = torch.logspace(-8, 15, 47, base=2, dtype=torch.float32, device=self.device)
        values, width = torch.cat([sizes, -sizes]), self.weights[DOWN].in_features
        pairs = torch.cartesian_prod(values, values[::6]).T
        gate, up = F.pad(pairs, (0, -pairs.shape[1] % width)).view(2, -1, width)
        if self._first == UP:
            z, names = gate, ["relu2"]
        else:
            z = torch.cat([joined([gate, up], layout) for layout in ("silu", "swiglu_oai")])
            names = [name for name in ACTIVATIONS if name != "relu2"]
        result = self._activated(z.clone())
        return next((name for name in names if _is_activation(result, z, name)), None)

    def _operands(self, name: str) -> tuple[Tensor, Tensor | None, Tensor | None, Adapters | None]:
        """The weight as [E, N, K], its bias, its scale and its adapters."""
        module, weight, lora = self.module, self.matrices(name).mT, self.weights[name]
        bias = getattr(module, f"{name}_bias").to(lora.dtype) if module.has_bias else None
        adapters = self.adapters(lora) if self.needs(lora.rank_name) else None
        if self.is_quantised:  # transformers makes the weight require a gradient, and gives it none
            return weight.detach(), bias, weight_scale(module, name), adapters
        return weight, bias, None, adapters

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        tokens, topk_ids, topk_weights = inputs
        self.check_unmoved(self.module.down_proj, self._weight_dtype)
        rows, dropout = self.trained_rows(rows), self.dropout()
        x, (slots, strengths) = tokens.flatten(0, -2).to(self.weights[DOWN].dtype), rows.lora_slots()
        topk_ids, topk_weights = topk_ids.flatten(0, -2), topk_weights.flatten(0, -2)
        if self.activation is None or dropout is not None:
            routing = route_moe(slots, topk_ids, rows.num_slots, self.count, weights=strengths)
            z = self._project(self._first, x, topk_ids, routing, dropout)
            inner = self._activated(z.flatten(0, 1)).to(x.dtype).unflatten(0, topk_ids.shape)
            y = (self._project(DOWN, inner, topk_ids, routing, dropout) * topk_weights[..., None]).sum(1)
        else:
            w13, bias13, w13_scale, adapters13 = self._operands(self._first)
            w2, bias2, w2_scale, adapters2 = self._operands(DOWN)
            y = moe(
                x, w13, w2, adapters13, adapters2, slots, topk_ids, topk_weights, activation=self.activation,
                bias13=bias13, bias2=bias2, w13_scale=w13_scale, w2_scale=w2_scale, slot_weights=strengths,
            )  # fmt: skip
        return y.to(tokens.dtype).view(tokens.shape)

    def _project(
        self, name: str, x: Tensor, topk_ids: Tensor, routing: Tensor, dropout: Tensor | None
    ) -> Tensor:
        weight, bias, scale, adapters = self._operands(name)
        y = torch.ops.lora._expert_gemm.default(x, weight, bias, scale, topk_ids, None, False)
        if adapters is None:
            return y
        if dropout is not None or not can_add_in_place(y, adapters, x):
            return plus_expanded(y, shrink(x, adapters, routing, dropout), adapters, routing)
        add_moe_lora_(y, x, adapters, routing)
        return y
