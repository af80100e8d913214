"""What the ways to serve vLLM's layers share: how they are installed, loaded and given a batch."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from lora_ops.integrations.engine.check import Candidate
from lora_ops.integrations.engine.switch import ADD_ON
from lora_ops.integrations.vllm.interface import require_same_parameters, with_mixin
from lora_ops.integrations.vllm.metadata import Metadata
from lora_ops.integrations.vllm.wrapper import LoraOpsPunicaWrapper


class WithRanks:
    """Notes each slot's rank, so that the kernels skip vLLM's padding, and slots that are all zeros."""

    lora_ranks: Tensor

    def reset_lora(self, index: int) -> None:
        super().reset_lora(index)  # type: ignore[misc]
        self.lora_ranks[index] = 0

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        super().set_lora(index, lora_a, lora_b)  # type: ignore[misc]
        slices = [lora_a] if isinstance(lora_a, Tensor) else lora_a
        self.lora_ranks[index] = max((a.shape[-2] for a in slices if a is not None), default=0)


class LayerCandidate(Candidate):
    """Gives one of vLLM's layers our wrapper, and mixes `mixin` into its class if there is one."""

    way = ADD_ON
    mixin: ClassVar[type | None] = None
    # What a compiled model depends on, beside the way.
    variant: object = None

    def __init__(self, layer: Any, metadata: Metadata) -> None:
        tokens = metadata.tokens
        super().__init__(tokens.num_slots, tokens.capacity, tokens.slots.device)
        require_same_parameters(type(layer), WithRanks, "set_lora")
        self.layer, self.metadata, self.wrapper = layer, metadata, LoraOpsPunicaWrapper(metadata)
        self.ranks = torch.zeros(tokens.num_slots, dtype=torch.int32, device=self.device)
        self._vllm_class = type(layer)
        self._class = type(layer) if self.mixin is None else with_mixin(self.mixin, layer.__class__)

    @abstractmethod
    def call(self, sample: tuple[Tensor, ...]) -> Tensor:
        """Runs the layer as vLLM's model would."""

    def install(self) -> None:
        self.layer.lora_ranks, self.layer.__class__ = self.ranks, self._class
        self.layer.set_mapping(self.wrapper)

    def uninstall(self) -> None:
        self.layer.__class__ = self._vllm_class
        self.layer.set_mapping(self.metadata.vllm_wrapper)

    def run_engine(self, sample: tuple[Tensor, ...]) -> Tensor:
        no_adapters = [-1] * len(sample[0])
        self.metadata.select(no_adapters, no_adapters, for_vllm_too=True)
        return self.call(sample)

    def run(self, sample: tuple[Tensor, ...], slots: list[int]) -> Tensor:
        # The sampled rows get other slots, so that a layer that reads the wrong ones is noticed.
        self.metadata.select(slots, slots[::-1])
        return self.call(sample)

    def unload_adapters(self) -> None:
        for slot in self.slots:
            self.layer.reset_lora(slot)
