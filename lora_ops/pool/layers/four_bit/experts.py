"""Experts on packed weights."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.pool import patches
from lora_ops.pool.layers.expert_tensors import DOWN
from lora_ops.pool.layers.experts import Experts, first_weight
from lora_ops.pool.layers.four_bit import compressed_tensors, layout
from lora_ops.pool.layers.four_bit.mxfp4 import Mxfp4
from lora_ops.pool.layers.four_bit.packed_module import PackedModule
from lora_ops.pool.layers.obstacles import Obstacle, activations_dtype


class PackedExperts(Experts):
    """Once their weights are packed, `moe` runs them in every call."""

    takes_weights = True
    packed: PackedModule

    def install(self) -> None:
        self.packed.take()
        self._serve_all_calls()

    def _stand_in_again(self) -> None:
        super()._stand_in_again()
        self._serve_all_calls()

    def _serve_all_calls(self) -> None:
        if self.packed.weights:
            self.original, self.is_quantised = self._without_adapters, True

    def uninstall(self) -> None:
        self.packed.give_back()

    @property
    def base_bytes(self) -> int:
        return self.packed.nbytes

    def base_weight(self, name: str) -> tuple[Any, Tensor | None]:
        if not self.packed.weights:
            return super().base_weight(name)
        self.packed.check_unreplaced()
        return self.packed.weights[name], None

    def _without_adapters(self, *args: Any, **kwargs: Any) -> Tensor:
        tokens, *others = self.inputs_of(args, kwargs)
        rows = self.selection.row_map().bare_rows(tokens.shape[:-1], self.device)
        return self.adapted(rows, tokens.clone, tokens, *others)


class CompressedExperts(PackedExperts):
    """Those of a 4-bit compressed-tensors checkpoint. If their values do not fit it, they stay wide."""

    @classmethod
    def of(cls, model: nn.Module, path: str, max_rank: int) -> "CompressedExperts | None":
        module: Any = model.get_submodule(path)
        schemes = compressed_tensors.four_bit_schemes(model, path) if hasattr(module, "_apply_gate") else []
        layer = super().of(model, path, max_rank) if schemes else None
        if not isinstance(layer, cls) or layer.is_quantised:
            return None
        widened = compressed_tensors.WidenedExperts((first_weight(module), DOWN), schemes)
        layer.packed = PackedModule(model, path, widened)
        return layer


class Mxfp4Experts(PackedExperts):
    """GPT-OSS's. Their parent runs its router and them inside other kernels, so it gets a plain forward."""

    def __init__(self, path: str, module: Any, max_rank: int, dtype: torch.dtype, parent: Any) -> None:
        super().__init__(path, module, max_rank, dtype)
        self._parent = parent
        self.has_bias, self.is_concatenated, self.top_k = True, False, parent.router.top_k

    @classmethod
    def of(cls, model: nn.Module, path: str, max_rank: int) -> "Mxfp4Experts | None":
        module: Any = model.get_submodule(path)
        if not layout.is_class(module, "transformers.integrations.mxfp4.Mxfp4GptOssExperts"):
            return None
        if getattr(module, "_is_hooked", False) or getattr(module, "_is_expert_parallel", False):
            raise Obstacle("experts that are spread over processes are not supported")
        if not Mxfp4.takes(module):
            raise Obstacle("its MXFP4 weights have an unknown layout: load with Mxfp4Config(dequantize=True)")
        parent = model.get_submodule(path.rpartition(".")[0])
        layer = cls(path, module, max_rank, activations_dtype(parent.get_submodule("router"), model), parent)
        layer.packed = PackedModule(model, path, Mxfp4())
        return layer

    def install(self) -> None:
        super().install()
        self._stand_in_for_parent()

    def _stand_in_for_parent(self) -> None:
        forward = functools.partial(_route_and_run, self._parent)
        patches.patch(self._parent, "forward", forward, again=self._stand_in_for_parent)

    def _activated(self, z: Tensor) -> Tensor:
        limit = self.module.limit
        gate, up = z[..., 0::2].clamp(max=limit), z[..., 1::2].clamp(-limit, limit)
        return gate * torch.sigmoid(self.module.alpha * gate) * (up + 1)


def _route_and_run(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden_states.flatten(0, -2)
    logits, scores, experts = block.router(tokens)
    return block.experts(tokens, experts, scores).view(hidden_states.shape), logits
