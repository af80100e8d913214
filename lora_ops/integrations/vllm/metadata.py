"""Turns the mapping that vLLM gives its Punica wrapper at each step into the slots that our kernels read."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from vllm.lora.layers import LoRAMapping

from lora_ops.core import invariance
from lora_ops.integrations.engine.check import Disagreement, Unsupported
from lora_ops.integrations.engine.slots import TokenSlots, to_device
from lora_ops.integrations.vllm.interface import require_same_parameters

_MAPPING_FIELDS = {"index_mapping", "prompt_mapping", "is_prefill", "type"}


def _slots_of(ids: Sequence[int], lora_index_to_id: list[int | None]) -> np.ndarray:
    """Returns each adapter id's slot. An id of 0 or less is -1, and any other in no slot raises KeyError."""
    slot_of = {adapter_id: slot for slot, adapter_id in enumerate(lora_index_to_id)}
    distinct, places = np.unique(np.fromiter(ids, np.int64, len(ids)), return_inverse=True)
    return np.array([slot_of[one] if one > 0 else -1 for one in distinct.tolist()], np.int32)[places]


class Metadata:
    """Our side of one of vLLM's wrappers. The constructor checks that both read a mapping alike.

    vLLM's own update loops over the tokens in Python, and waits for the GPU. So it runs only once
    `keep_vllm_current` has said that something reads its results.

    tokens, sampled: the slots of all tokens, and of the rows that get logits.
    """

    def __init__(self, vllm_wrapper: Any, num_slots: int, vocab_size: int) -> None:
        require_same_parameters(type(vllm_wrapper), Metadata, "update_metadata")
        if new := {field.name for field in dataclasses.fields(LoRAMapping)} - _MAPPING_FIELDS:
            raise Unsupported(f"LoRAMapping has a new field, {min(new)}")
        self.vllm_wrapper, self._update_vllm = vllm_wrapper, vllm_wrapper.update_metadata
        self._vocab_size, self.is_vllm_current, self._may_idle = vocab_size, False, False
        capacity, device = len(vllm_wrapper._token_lora_indices), vllm_wrapper._token_lora_indices.device
        self.tokens, self.sampled = (TokenSlots(num_slots, capacity, device) for _ in range(2))
        self._check_mapping()
        # A row's bits would show which GEMM ran, and so whether any of its neighbours has an adapter.
        self._may_idle = self._vllm_skips_idle_batches() and not invariance.is_on

    def update_metadata(
        self, mapping: Any, lora_index_to_id: list[int | None], max_loras: int, vocab_size: int, **kwargs: Any
    ) -> None:
        """Stands in for the method of vLLM's wrapper."""
        self._arguments = (mapping, list(lora_index_to_id), max_loras, vocab_size), kwargs
        self.num_tokens = len(mapping.index_mapping)
        for rows, ids in ((self.tokens, mapping.index_mapping), (self.sampled, mapping.prompt_mapping)):
            slots = _slots_of(ids, lora_index_to_id)
            rows.assign(to_device(slots, rows.slots.device))
            rows.is_idle.fill_(self._may_idle and not (slots >= 0).any())
        if self.is_vllm_current:
            self._catch_up()

    def keep_vllm_current(self) -> None:
        """Brings vLLM's own wrapper up to this step, and to every later one."""
        if not self.is_vllm_current:
            self.is_vllm_current = True
            self._catch_up()

    def select(self, tokens: list[int], sampled: list[int], for_vllm_too: bool = False) -> None:
        """Starts a step of the check at start-up, in which the rows have these slots."""
        # The ids are not the slots plus one, so that neither can be mistaken for the other.
        ids = [10 + 2 * slot for slot in reversed(range(self.tokens.num_slots))]
        token_ids, sampled_ids = (
            [0 if slot < 0 else ids[slot] for slot in rows] for rows in (tokens, sampled)
        )
        mapping = LoRAMapping(token_ids, sampled_ids, is_prefill=True)
        self.update_metadata(mapping, [*ids], len(ids) + 1, self._vocab_size)
        if for_vllm_too and not self.is_vllm_current:
            self._catch_up()

    def _catch_up(self) -> None:
        arguments, keywords = self._arguments
        self._update_vllm(*arguments, **keywords)

    def _check_mapping(self) -> None:
        tokens = [self.tokens.num_slots - 1, -1, 0][: self.tokens.capacity]
        self.select(tokens, tokens[1:], for_vllm_too=True)
        theirs = self.vllm_wrapper.token_lora_indices, self.vllm_wrapper.sampler_indices
        if [slots.tolist() for slots in theirs] != [tokens, tokens[1:]]:
            raise Disagreement

    def _vllm_skips_idle_batches(self) -> bool:
        """Whether vLLM flags a batch with no adapter on the host. Then it keeps separate graphs for those."""
        self.select([-1], [-1], for_vllm_too=True)
        kernel_metadata = getattr(self.vllm_wrapper, "token_mapping_meta", None)
        flag = getattr(kernel_metadata, "no_lora_flag_cpu", getattr(self.vllm_wrapper, "no_lora", False))
        return bool(flag) and not (isinstance(flag, torch.Tensor) and flag.is_cuda)
