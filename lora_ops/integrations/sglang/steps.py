"""Follows the batches that SGLang's LoRA back end prepares, and routes its dense layers to our calls."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.lora.utils import generate_sequence_lengths
from torch import Tensor

from lora_ops.core import invariance
from lora_ops.integrations.engine.check import require_known_parameters
from lora_ops.integrations.engine.slots import TokenSlots, to_device

# The parameters of the back ends' methods that ours take by position under another name, or pass on.
_UNNAMED_PARAMETERS = {
    "self", "use_cuda_graph", "lora_a", "lora_b", "output_offset", "offsets", "all_reduce", "kind",
    "pruned_batch_info",
}  # fmt: skip


class Batch:
    """The slots of a step's tokens, and each slot's rank and scaling, at addresses that never change."""

    def __init__(self, num_slots: int, capacity: int, device: torch.device, is_captured: bool) -> None:
        self.tokens = TokenSlots(num_slots, capacity, device)
        self._is_captured, self.is_idle = is_captured, False
        self._by_slot = torch.zeros(2, num_slots, dtype=torch.int32, device=device)
        self.ranks, self.scaling = self._by_slot[0], self._by_slot[1].view(torch.float32)

    def assign(self, slots: np.ndarray, ranks: Sequence[int], scalings: Sequence[float]) -> None:
        """Uploads a step in one copy, without a synchronisation."""
        words = np.concatenate([ranks, np.asarray(scalings, np.float32).view(np.int32), slots])
        uploaded = to_device(words, self.ranks.device)
        self._by_slot.view(-1).copy_(uploaded[: 2 * len(ranks)])
        self.tokens.assign(uploaded[2 * len(ranks) :])
        # SGLang captures its graphs with no adapter in the batch, and replays them with adapters.
        # And a row's bits would show which GEMM ran, and so whether any of its neighbours has an adapter.
        self.is_idle = not (self._is_captured or invariance.is_on or (slots >= 0).any())


class Steps:
    """Stands between SGLang's manager and its back end. `batch` is that of the current step.

    With `full_rank` set, the back end is told that every adapter has that rank. It would otherwise look for
    a fused layer's slices of A right after one another, and ours lie `max_lora_rank` rows apart.
    """

    def __init__(self, backend: Any, num_slots: int, device: torch.device) -> None:
        self.backend, self.num_slots, self.device = backend, num_slots, device
        self.batch = Batch(num_slots, 1, device, is_captured=False)
        self.full_rank: int | None = None
        self._captured: dict[str, Batch] = {}
        self._theirs = {name: getattr(backend, name) for name in self._methods()}

    def _methods(self) -> dict[str, Callable[..., Any]]:
        return {
            "init_decode_cuda_graph_batch_info": self._init_decode_graphs,
            "init_prefill_cuda_graph_batch_info": self._init_prefill_graphs,
            "prepare_lora_batch": self._prepare,
            "forward_with_base": self._forward_with_base,
        }

    def require_known_methods(self) -> None:
        """Raises `Unsupported` if SGLang may pass more than our methods understand."""
        for name, ours in self._methods().items():
            known = {*inspect.signature(ours).parameters, *_UNNAMED_PARAMETERS}
            require_known_parameters(type(self.backend), name, known)

    def attach(self) -> None:
        vars(self.backend).update(self._methods())

    def detach(self) -> None:
        vars(self.backend).update(self._theirs)

    def start(
        self, slots: np.ndarray, ranks: Sequence[int], scalings: Sequence[float], graphs: str | None = None
    ) -> None:
        """Starts a step whose tokens have these slots. `graphs` names the graphs that may run it."""
        if graphs is None:
            capacity = 1 << max(len(slots) - 1, 0).bit_length()
            self.batch = Batch(self.num_slots, capacity, self.device, is_captured=False)
        else:
            self.batch = self._captured[graphs]
        self.batch.assign(slots, ranks, scalings)

    def covers(self, x: Any, dtype: torch.dtype) -> bool:
        """Whether our calls can serve x in this step. Some models quantise x before its layer, or pad it."""
        is_plain = isinstance(x, Tensor) and x.dtype == dtype and x.dim() == 2
        return is_plain and x.shape[0] <= self.batch.tokens.capacity

    def _reserve(self, graphs: str, capacity: int) -> None:
        # Graphs that were captured before still read the old batch, so it stays if it can.
        if graphs not in self._captured or self._captured[graphs].tokens.capacity < capacity:
            self._captured[graphs] = Batch(self.num_slots, capacity, self.device, is_captured=True)

    def _init_decode_graphs(self, max_bs_in_cuda_graph: int, num_tokens_per_req: int) -> None:
        self._theirs["init_decode_cuda_graph_batch_info"](max_bs_in_cuda_graph, num_tokens_per_req)
        self._reserve("decode", max_bs_in_cuda_graph * num_tokens_per_req)

    def _init_prefill_graphs(self, max_num_tokens: int, max_num_requests: int | None = None) -> None:
        self._theirs["init_prefill_cuda_graph_batch_info"](max_num_tokens, max_num_requests)
        self._reserve("prefill", max_num_tokens)

    def _prepare(
        self,
        forward_batch: Any,
        weight_indices: list[int],
        lora_ranks: list[int],
        scalings: list[float],
        use_decode_cuda_graph: bool,
        use_prefill_cuda_graph: bool = False,
    ) -> None:
        their_ranks = [rank and (self.full_rank or rank) for rank in lora_ranks]
        self._theirs["prepare_lora_batch"](
            forward_batch, weight_indices, their_ranks, scalings, use_decode_cuda_graph,
            use_prefill_cuda_graph=use_prefill_cuda_graph,
        )  # fmt: skip
        lengths = generate_sequence_lengths(forward_batch, device="cpu").numpy()
        # SGLang gives the requests with no adapter a slot too, whose rank is 0.
        by_request = np.array([slot if lora_ranks[slot] else -1 for slot in weight_indices], np.int32)
        graphs = "decode" if use_decode_cuda_graph else "prefill" if use_prefill_cuda_graph else None
        self.start(by_request[: len(lengths)].repeat(lengths), lora_ranks, scalings, graphs)

    def _forward_with_base(self, layer: Any, x: Any, base_fn: Any, *args: Any, **kwargs: Any) -> Tensor:
        served = getattr(layer, "lora_ops_call", None)
        if served is None or not self.covers(x, layer.lora_a.dtype):
            return self._theirs["forward_with_base"](layer, x, base_fn, *args, **kwargs)
        y = base_fn() if self.batch.is_idle else served(x, base_fn, self.batch)
        # Each worker adds the adapters' term for its shard of x, so one sum serves them and the base.
        all_reduce = kwargs.get("all_reduce")
        return y if all_reduce is None else all_reduce(y)
