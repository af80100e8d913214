"""The fused experts of transformers, as in Qwen3-MoE, Mixtral and GPT-OSS.

Their own forward has no place for a delta between its two GEMMs, so `moe` runs instead. Where it lacks the
module's activation or its norm, or with dropout, its GEMMs run one at a time.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fake_impls import checks
from fake_impls.expert_layer import ACTIVATIONS
from lora_ops.core.activations import activated, joined, split
from lora_ops.core.arithmetic import cdiv
from lora_ops.functional import Adapters, add_moe_lora_, moe, route_moe, shrink
from lora_ops.packed_weight import PackedWeight, as_arguments
from lora_ops.pool.choice.rows import Rows
from lora_ops.pool.layers import expert_tensors, parents
from lora_ops.pool.layers.base import (
    AdaptedLayer,
    Base,
    Creation,
    SavedLora,
    Update,
    Values,
    can_add_in_place,
    plus_expanded,
)
from lora_ops.pool.layers.expert_tensors import DOWN, GATE_UP, MODULES, UP, ExpertLayout
from lora_ops.pool.layers.lora_weights import LoraSlots, LoraWeights
from lora_ops.pool.layers.obstacles import (
    Obstacle,
    activations_dtype,
    check_present,
    check_weight,
    is_plain,
)
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.keys import Parts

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


def _check_experts(module: Any) -> None:
    if not all(hasattr(module, name) for name in (first_weight(module), DOWN, "is_transposed", "has_bias")):
        raise Obstacle(f"{type(module).__name__} does not hold its experts in the usual way")
    for name in (first_weight(module), DOWN):
        weight = getattr(module, name)
        if not (is_fp8(module) and is_plain(weight)):
            check_weight(weight)
            continue
        check_present(weight)
        if weight_scale(module, name) is None:
            raise Obstacle("FP8 experts need dynamic activations, and scales by tensor or by 128 x 128 block")
    if getattr(module, "_is_expert_parallel", False):
        raise Obstacle("experts that are spread over processes are not supported")
    if len(module.down_proj) > checks.MAX_EXPERTS:
        raise Obstacle(f"it has more than {checks.MAX_EXPERTS} experts")


def check_forward(module: nn.Module, parent: nn.Module, source: str) -> None:
    """`moe` runs in place of the experts' forward, which must be the one of this Python module."""
    if getattr(parents.forward_of(module), "__globals__", {}).get("__name__") != source:
        raise Obstacle(f"{type(module).__name__} has a forward of its own, which adapters would bypass")
    if parents.has_another_forward(parent):
        raise Obstacle(f"the forward of {type(parent).__name__} was replaced, and may not call its experts")


class Experts(AdaptedLayer):
    holds_experts = True

    def __init__(self, path: str, module: Any, max_rank: int, dtype: torch.dtype) -> None:
        super().__init__(path, module)
        self.count, self.is_quantised = module.down_proj.shape[0], is_fp8(module)
        # Gate and up of rank r each are one matrix of rank 2r, and PEFT's "all-linear" saves them so.
        max_ranks = {GATE_UP: min(2 * max_rank, checks.MAX_RANK), UP: max_rank, DOWN: max_rank}
        self.lacks_gradient, self.is_transposed = self.is_quantised, getattr(module, "is_transposed", True)
        self._first, self._weight_dtype = first_weight(module), module.down_proj.dtype
        self.has_bias = getattr(module, "has_bias", False)
        self.is_concatenated = getattr(module, "is_concatenated", True)
        self.top_k = getattr(getattr(module, "config", None), "num_experts_per_tok", None)
        self.weights = {}
        for name in (self._first, DOWN):
            rank = max_ranks[name]
            _, *sizes = getattr(module, name).shape
            in_features, out_features = sizes if self.is_transposed else sizes[::-1]
            self.weights[name] = LoraSlots(out_features, in_features, rank, dtype, (self.count,), f"{name}.")
        self._has_norm = getattr(module, "has_post_expert_norm", False)
        self.activation = None if self._has_norm else self._name_of_activation()

    @classmethod
    def of(cls, model: nn.Module, path: str, max_rank: int) -> "Experts | None":
        module: Any = model.get_submodule(path)
        if not hasattr(module, "_apply_gate"):
            return None
        _check_experts(module)
        check_forward(module, model.get_submodule(path.rpartition(".")[0]), "transformers.integrations.moe")
        dtype = activations_dtype(module, model) if is_fp8(module) else module.down_proj.dtype
        return cls(path, module, max_rank, dtype)

    def loras(self) -> list[LoraSlots]:
        return list(self.weights.values())

    def base_weight(self, name: str) -> tuple[Tensor | PackedWeight, Tensor | None]:
        """A weight as [E, N, K], and its scale."""
        weight = getattr(self.module, name)
        weight = weight.mT if self.is_transposed else weight
        if self.is_quantised:  # transformers makes the weight require a gradient, and gives it none
            return weight.detach(), weight_scale(self.module, name)
        return weight, None

    def created(self, creation: Creation) -> Values:
        config = creation.config
        values: Values = {}
        for name, lora in self.weights.items():
            path = f"{self.path}.{name}"
            rank = config.rank.at(path)
            if not config.targets.has_parameter([self.path], name):
                modules = [module for module in MODULES[name] if module in creation.expert_modules]
                named = sum(config.targets.has_module([f"{self.path}.0.{module}"]) for module in modules)
                if not named:
                    continue
                if name == GATE_UP and named == 1:
                    raise ValueError(f"gate and up are one weight in {self.path}: target both or neither")
                rank *= 1 + (name == GATE_UP)
            keys.check_rank(self.path, rank, lora.max_rank, creation.max_rank)
            values |= lora.values(lora.initial(rank, config.scaling(path), creation.init))
        return values

    def read(self, found: list[Parts], replaced: Values, config: Config, max_rank: int) -> Values:
        layout = ExpertLayout(self.path, self.count, self.weights, self.is_transposed, self.is_concatenated)
        return expert_tensors.values(layout, found, config, max_rank)

    def check_replaceable(self, name: str) -> None:
        raise Obstacle("the pool keeps no copies of experts")

    def _lora_weights(self, values: Values) -> dict[str, LoraWeights]:
        return {name: lora.weights(values) for name, lora in self.weights.items() if lora.rank_name in values}

    def saved_loras(self, values: Values) -> Iterator[SavedLora]:
        # PEFT wraps the module once for each parameter, the first innermost.
        for depth, (name, (a, b, scaling)) in enumerate(reversed(self._lora_weights(values).items())):
            path = self.path + ".base_layer" * depth
            tensors = {f"{path}.{keys.A}": a.flatten(0, 1), f"{path}.{keys.B}": b.permute(1, 2, 0).flatten(1)}
            yield SavedLora(f"{self.path}.{name}", True, a.shape[1], scaling, tensors)

    def updates(self, values: Values) -> Iterator[Update]:
        if self.is_quantised:
            yield from super().updates(values)
        for name, (a, b, scaling) in self._lora_weights(values).items():
            weight = self.stored(name)
            for expert, matrix in enumerate(weight.mT if self.is_transposed else weight):
                merged = functools.partial(LoraWeights(a[expert], b[expert], scaling).added_to, matrix)
                yield Update(self, matrix, merged)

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

    def _operands(
        self, name: str
    ) -> tuple[Tensor | PackedWeight, Tensor | None, Tensor | None, Adapters | None]:
        """The weight as [E, N, K], its bias, its scale and its adapters."""
        (weight, scale), lora = self.base_weight(name), self.weights[name]
        bias = getattr(self.module, f"{name}_bias").to(lora.dtype) if self.has_bias else None
        return weight, bias, scale, self.adapters(lora) if self.needs(lora.rank_name) else None

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        tokens, topk_ids, topk_weights = inputs
        rows = self.trained_rows(rows)
        return self.run(tokens, topk_ids, topk_weights, *rows.lora_slots(), rows.num_slots)

    def rehearse(self, rows: Rows, x: Tensor) -> Tensor | None:
        if not isinstance(self.top_k, int):
            return None
        weights = x.new_zeros(rows.sequences * rows.length, self.top_k).requires_grad_(x.requires_grad)
        return self.adapted(rows, x.clone, x, torch.zeros_like(weights, dtype=torch.int64), weights)

    def run(
        self,
        tokens: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        slots: Tensor,
        strengths: Tensor | None,
        num_slots: int,
    ) -> Tensor:
        """The weighted sum of each token's experts, with the adapters of its slots."""
        self.check_unmoved(self.module.down_proj, self._weight_dtype)
        x, dropout = tokens.flatten(0, -2).to(self.weights[DOWN].dtype), self.dropout()
        topk_ids, topk_weights = topk_ids.flatten(0, -2), topk_weights.flatten(0, -2)
        if self.activation is None or dropout is not None:
            routing = route_moe(slots, topk_ids, num_slots, self.count, weights=strengths)
            z = self._project(self._first, x, topk_ids, routing, dropout)
            inner = self._activated(z.flatten(0, 1)).to(x.dtype).unflatten(0, topk_ids.shape)
            y = self._project(DOWN, inner, topk_ids, routing, dropout)
            if self._has_norm:
                experts = topk_ids.flatten().clamp(max=self.count - 1)
                y = self.module._apply_post_expert_norm(y.flatten(0, 1), experts).view(y.shape)
            y = (y * topk_weights[..., None]).sum(1)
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
        weight, scale, packing = as_arguments(name, weight, scale)
        y = torch.ops.lora._expert_gemm.default(x, weight, bias, scale, topk_ids, None, False, packing)
        if adapters is None:
            return y
        if dropout is not None or not can_add_in_place(y, adapters, x):
            return plus_expanded(y, shrink(x, adapters, routing, dropout), adapters, routing)
        add_moe_lora_(y, x, adapters, routing)
        return y
