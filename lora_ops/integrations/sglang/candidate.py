"""What the ways to serve SGLang's layers share: how the check loads adapters into them, and gives a batch."""

import copy
import logging
from abc import abstractmethod
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lora_ops.integrations.engine.check import Candidate
from lora_ops.integrations.sglang.steps import Steps

# Of the check's adapters. SGLang multiplies the experts' B by it at loading, and dense layers in each step.
SCALING = 2.0


class Site(NamedTuple):
    """One of SGLang's LoRA layers, and what it belongs to."""

    name: str
    layer: Any
    block: int
    memory_pool: Any
    steps: Steps
    max_rows: int


class LayerCandidate(Candidate):
    def __init__(self, site: Site) -> None:
        super().__init__(site.steps.num_slots, site.max_rows, site.steps.device)
        self.name, self.steps = site.name, site.steps
        self.layer, self.base = site.layer, site.layer.base_layer
        self._ranks = [0] * site.steps.num_slots
        # The real pool would clear a slot in every block of the model, each time that the check loads one.
        self._pool = pool = copy.copy(site.memory_pool)
        pool.num_layer = 1
        pool.A_buffer, pool.B_buffer = (
            {name: [by_block[site.block]] for name, by_block in buffers.items()}
            for buffers in (pool.A_buffer, pool.B_buffer)
        )

    @abstractmethod
    def call(self, sample: tuple[Tensor, ...]) -> Tensor:
        """Runs the layer as SGLang's model would."""

    def load(self, slot: int, rank: int, tensors: Mapping[str, Tensor]) -> None:
        """Gives SGLang's loader an adapter for this layer alone. The names go on from the layer's."""
        weights = {f"base_model.model.{self.name}.{name}.weight": tensor for name, tensor in tensors.items()}
        block = SimpleNamespace(weights=weights, pinned_weights={})
        config = SimpleNamespace(r=rank)
        self._load(
            slot,
            "check",
            SimpleNamespace(config=config, scaling=SCALING, layers=[block], embedding_layers={}),
        )
        self._ranks[slot] = rank

    def unload_adapters(self) -> None:
        for slot in self.slots:
            self._load(slot, None, None)

    def _load(self, slot: int, uid: str | None, adapter: Any) -> None:
        logger = logging.getLogger(type(self._pool).__module__)
        was_disabled, logger.disabled = logger.disabled, True  # it announces every adapter
        try:
            self._pool.load_lora_weight_to_buffer(uid, slot, adapter, [{self.name: self.layer}], None, None)
        finally:
            logger.disabled = was_disabled

    def run_engine(self, sample: tuple[Tensor, ...]) -> Tensor:
        return self.call(sample)

    def run(self, sample: tuple[Tensor, ...], slots: list[int]) -> Tensor:
        self.steps.start(np.array(slots, np.int32), self._ranks, [SCALING] * len(self._ranks))
        # The layers call the back end only while it has a batch.
        self.steps.backend.batch_info = SimpleNamespace(has_active_lora=True)
        self.steps.batch.is_idle = False  # as in a graph, whose batches with no adapter run our kernels too
        try:
            return self.call(sample)
        finally:
            self.steps.backend.batch_info = None
