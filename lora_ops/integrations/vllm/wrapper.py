"""vLLM's Punica wrapper interface on the kernels of lora-ops. It imports vLLM, which loads it by name."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.distributed import tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.platforms import current_platform
from vllm.utils import torch_utils

import lora_ops
from fake_impls import checks
from lora_ops.core import invariance
from lora_ops.integrations.vllm import serving
from lora_ops.integrations.vllm.plugin import VARIABLE, is_tested
from lora_ops.integrations.vllm.serving import WrapperMeta, shrink_and_expand
from lora_ops.ops import back_ends


def _refuse(obstacle: str) -> NoReturn:
    """vLLM traces once and drops the guards, so an obstacle must not depend on the number of rows."""
    raise ValueError(f"lora-ops cannot serve: {obstacle}. Unset {VARIABLE} to use vLLM's kernels.")


def _obstacle(lora_config: Any, device: torch.device | str) -> str | None:
    if not (current_platform.is_cuda_alike() or current_platform.is_cpu()):
        return f"it serves CUDA, ROCm and CPUs, and the platform is {current_platform.device_name}"
    if envs.VLLM_BATCH_INVARIANT and not back_ends.uses_kernels(torch.empty(0, device=device)):
        return f"VLLM_BATCH_INVARIANT is set, which the PyTorch back end cannot follow on {device}"
    if lora_config.max_loras > checks.MAX_SLOTS:
        return f"max_loras must be at most {checks.MAX_SLOTS}, got {lora_config.max_loras}"
    if lora_config.max_lora_rank > checks.MAX_RANK:
        return f"max_lora_rank must be at most {checks.MAX_RANK}, got {lora_config.max_lora_rank}"
    return None


def _check_slices(weights: Sequence[Tensor]) -> None:
    if len(weights) > checks.MAX_SLICES:
        _refuse(f"a layer must have at most {checks.MAX_SLICES} slices, got {len(weights)}")


def _check_experts(y: Tensor, x: Tensor, a: Sequence[Tensor]) -> None:
    for name, tensor in (("inputs", x), ("outputs", y)):
        if tensor.dtype != a[0].dtype:
            _refuse(f"the experts' {name} must be in lora_dtype, {a[0].dtype}, got {tensor.dtype}")
    _check_unpadded("inputs", x.shape[-1], a[0].shape[-1])


def _check_unpadded(name: str, out_features: int, expected: int) -> None:
    if out_features != expected:
        _refuse(
            f"the experts' {name} must have the adapters' {expected} columns, "
            f"without padding, got {out_features}"
        )


def _shrink(hidden: Tensor, x: Tensor, a: Sequence[Tensor], meta: WrapperMeta, scale: float) -> None:
    _check_slices(a)
    x, rank = x.to(a[0].dtype), hidden.shape[-1]
    if rank <= checks.MAX_RANK:
        serving.shrink(hidden, x, a, meta, scale)
        return
    # A classifier's labels come here as ranks, and have no limit.
    for first in range(0, rank, checks.MAX_RANK):
        part = slice(first, first + checks.MAX_RANK)
        serving.shrink(hidden[..., part], x, [matrix[..., part, :] for matrix in a], meta, scale)


def _slots_of(ids: Sequence[int], lora_index_to_id: list[int | None]) -> np.ndarray:
    """An id of 0 or less is no adapter. Any other that is in no slot raises KeyError."""
    slot_of = {own: slot for slot, own in enumerate(lora_index_to_id)}
    distinct, places = np.unique(np.fromiter(ids, np.int64, len(ids)), return_inverse=True)
    return np.array([slot_of[own] if own > 0 else -1 for own in distinct.tolist()], np.int64)[places]


class LoraOpsPunicaWrapper(PunicaWrapperBase):
    """The names of parameters are vLLM's. Every method writes into y."""

    def __init__(
        self,
        max_num_batched_tokens: int,
        max_batches: int,
        device: torch.device | str,
        *,
        lora_config: Any,
        **kwargs: Any,
    ) -> None:
        if obstacle := _obstacle(lora_config, device):
            _refuse(obstacle)
        if envs.VLLM_BATCH_INVARIANT:
            lora_ops.set_batch_invariant(True)
        super().__init__(max_num_batched_tokens, max_batches, device)
        self._is_tested = is_tested()
        # Another version might replay, with adapters, a CUDA graph that it captured without any.
        # And a row's bits would show which GEMM ran, and so whether any of its neighbours has an adapter.
        self._may_skip = self._is_tested and not invariance.is_on
        # vLLM's experts reach into the first by its name.
        self.token_mapping_meta = WrapperMeta(lora_config.max_loras, max_num_batched_tokens, device)
        self.prompt_mapping_meta = WrapperMeta(lora_config.max_loras, max_num_batched_tokens, device)

    def update_metadata(
        self, mapping: Any, lora_index_to_id: list[int | None], max_loras: int, vocab_size: int, **kwargs: Any
    ) -> None:
        """The base class would also describe a prefill's sequences, which reads the device."""
        self.is_prefill = mapping.is_prefill
        fill = self._fill_indices if self._is_tested else self._update_base_metadata
        fill(mapping, lora_index_to_id, max_loras, vocab_size)
        for meta, slots, ids in (
            (self.token_mapping_meta, self.token_lora_indices, mapping.index_mapping),
            (self.prompt_mapping_meta, self.sampler_indices, mapping.prompt_mapping),
        ):
            meta.prepare_tensors(slots, no_lora=self._may_skip and not any(ids))

    def _fill_indices(
        self, mapping: Any, lora_index_to_id: list[int | None], max_loras: int, vocab_size: int
    ) -> None:
        """As `_update_base_metadata`, whose Python loop over the tokens delays a prefill by milliseconds."""
        tokens = _slots_of(mapping.index_mapping, lora_index_to_id)
        sampled = _slots_of(mapping.prompt_mapping, lora_index_to_id)
        # In the order of `indices_len`.
        buffers = (
            (self._token_lora_indices, tokens),
            (self._sampler_indices, sampled),
            (self._sampler_indices_padded, sampled % max_loras * len(sampled) + np.arange(len(sampled))),
            (self._embeddings_indices, tokens.clip(0) * vocab_size),
        )
        for buffer, values in buffers:
            torch_utils.async_tensor_h2d(values, out=buffer[: len(values)])
        self.indices_len[:] = [len(values) for _, values in buffers]

    def add_shrink(
        self,
        y: Tensor | Sequence[Tensor],
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        scale: float,
        **kwargs: Any,
    ) -> None:
        """It overwrites y, unless the batch has no adapter, as vLLM's own wrappers do."""
        if isinstance(y, Tensor):
            _shrink(y, x, lora_a_stacked, self.token_mapping_meta, scale)
            return
        for part, matrix in zip(y, lora_a_stacked, strict=True):
            _shrink(part[None], x, [matrix], self.token_mapping_meta, scale)

    def add_expand(
        self,
        y: Tensor,
        x: Tensor | Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        _check_slices(lora_b_stacked)
        hidden = x if isinstance(x, Tensor) else torch.stack(list(x))
        serving.expand(y, hidden, lora_b_stacked, self.token_mapping_meta, offset_start, add_inputs)

    def add_lora_embedding(
        self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, add_inputs: bool = True, **kwargs: Any
    ) -> None:
        """The layer has looked up x, the tokens' columns of A, itself."""
        self.add_expand(y, x[None], [lora_b_stacked], [lora_b_stacked.shape[-2]], add_inputs=add_inputs)

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        *,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        _check_slices(lora_a_stacked)
        x = x.to(lora_a_stacked[0].dtype)
        shrink_and_expand(y, x, lora_a_stacked, lora_b_stacked, self.token_mapping_meta, scale, add_inputs)

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        **kwargs: Any,
    ) -> None:
        x = x.to(lora_a_stacked.dtype)
        shrink_and_expand(y, x, [lora_a_stacked], [lora_b_stacked], self.prompt_mapping_meta, scale)

    def apply_lora_full_linear(
        self, y: Tensor, x: Tensor, weight_stacked: Tensor, bias_stacked: Tensor, module_enabled: Tensor
    ) -> None:
        """An adapter's own classifier is a shrink, with a rank for each label."""
        scores = x.new_empty((1, x.shape[0], weight_stacked.shape[-2]), dtype=torch.float32)
        _shrink(scores, x, [weight_stacked], self.prompt_mapping_meta, 1.0)
        y.copy_(self._select_full_linear_output(y, scores[0], bias_stacked, module_enabled))

    def add_lora_w13(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        topk_ids: Tensor,
        topk_weights: Tensor,
        expert_map: Tensor | None,
        w1: Tensor,
        w2: Tensor,
        num_tokens: int,
        top_k_num: int,
        max_loras: int,
        adapter_enabled: Tensor,
        local_num_experts: int,
        top_k: int,
        num_slices: int,
        fully_sharded: bool,
        use_tuned_config: bool,
        add_inputs: bool = True,
        token_lora_mapping: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor | None, None, Tensor | None]:
        """vLLM hands the four results on to `add_lora_w2` unread. The first two are the routing and ranks."""
        if local_num_experts > checks.MAX_EXPERTS:
            _refuse(f"a layer must have at most {checks.MAX_EXPERTS} local experts, got {local_num_experts}")
        _check_experts(y, x, lora_a_stacked)
        # The ops accept a wider y, and would start up's columns in gate's padding.
        _check_unpadded("outputs", y.shape[-1], sum(matrix.shape[-2] for matrix in lora_b_stacked))
        # Tokens from other processes come with their own slots, of which the flag knows nothing.
        if token_lora_mapping is None:
            if add_inputs and self.token_mapping_meta.no_lora_flag_cpu.item():
                return None, None, None, None
            token_lora_mapping = self.token_mapping_meta.token_lora_mapping
        slots = token_lora_mapping[:num_tokens]
        routing = lora_ops.route_moe(slots, topk_ids, max_loras, local_num_experts, expert_map)
        # A rank of 0 switches a slot off, and the ops clamp any other to what the weights have.
        ranks = adapter_enabled[:max_loras].int() * checks.MAX_RANK
        adapters = lora_ops.Adapters(lora_a_stacked, lora_b_stacked, ranks=ranks)
        y = y.view(num_tokens, top_k_num, y.shape[-1])
        if fully_sharded:
            hidden = tensor_model_parallel_all_gather(lora_ops.shrink(x, adapters, routing))
            lora_ops.expand_(y, hidden, adapters, routing, add_inputs=add_inputs)
        else:
            lora_ops.add_moe_lora_(y, x, adapters, routing, add_inputs=add_inputs)
        return routing, ranks, None, slots

    def add_lora_w2(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        topk_weights: Tensor,
        sorted_token_ids_lora: Tensor | None,
        expert_ids_lora: Tensor | None,
        num_tokens_post_padded_lora: None,
        token_lora_mapping: Tensor | None,
        num_tokens: int,
        w1: Tensor,
        w2: Tensor,
        top_k_num: int,
        max_loras: int,
        adapter_enabled: Tensor,
        top_k: int,
        fully_sharded: bool,
        tp_rank: int,
        use_tuned_config: bool,
        add_inputs: bool = True,
    ) -> None:
        _check_experts(y, x, lora_a_stacked)
        routing, ranks = sorted_token_ids_lora, expert_ids_lora
        if routing is None:
            return
        adapters = lora_ops.Adapters(lora_a_stacked, lora_b_stacked, ranks=ranks)
        x = x.unflatten(0, (num_tokens, top_k_num))
        if fully_sharded:
            hidden = tensor_model_parallel_all_reduce(lora_ops.shrink(x, adapters, routing))
            offset = tp_rank * lora_b_stacked[0].shape[-2]
            lora_ops.expand_(y, hidden * topk_weights[..., None], adapters, routing, offset, add_inputs)
        else:
            lora_ops.add_moe_lora_(y, x, adapters, routing, topk_weights, add_inputs=add_inputs)
