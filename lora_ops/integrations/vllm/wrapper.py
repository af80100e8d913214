"""The methods of vLLM's Punica wrapper, on the kernels of lora-ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather, tensor_model_parallel_all_reduce

import lora_ops
from fake_impls import checks
from lora_ops import Adapters
from lora_ops.integrations.engine.check import Unsupported
from lora_ops.integrations.vllm import serving
from lora_ops.integrations.vllm.metadata import Metadata
from lora_ops.integrations.vllm.plugin import SWITCH

# These are called only by vLLM's wrapper itself, by a forward that we replace, and by classifiers.
_NEVER_CALLED = {"add_lora_fused_moe", "add_lora_embedding", "apply_lora_full_linear"}


def has_unknown_methods(vllm_wrapper: Any) -> bool:
    """Whether vLLM's wrapper can apply adapters in a way that ours cannot."""
    methods = {name for name in dir(type(vllm_wrapper)) if name.startswith(("add_", "apply_"))}
    return bool(methods - _NEVER_CALLED - set(dir(LoraOpsPunicaWrapper)))


def _require_dtype(y: Tensor, x: Tensor, a: Sequence[Tensor]) -> None:
    for name, tensor in (("inputs", x), ("outputs", y)):
        if tensor.dtype != a[0].dtype:
            raise Unsupported(f"experts whose {name} are {tensor.dtype}, and not in lora_dtype")


def _padded_parts(adapters: Adapters, y: Tensor, has_halves: bool) -> list[tuple[slice, Adapters, int]]:
    """Splits w13's adapters into parts that are contiguous in y: their slices, their weights, their offset.

    A kernel that pads the intermediate size, as Marlin's does, pads gate and up each at its end.
    """
    width = sum(matrix.shape[-2] for matrix in adapters.b)
    if width == y.shape[-1] or (len(adapters.b) == 1 and not has_halves):
        return [(slice(None), adapters, 0)]
    gate_and_up = adapters.b if len(adapters.b) == 2 else adapters.b[0].chunk(2, -2)
    parts = []
    for half, b in enumerate(gate_and_up):
        index = half % len(adapters.a)
        part = adapters._replace(a=[adapters.a[index]], b=[b])
        parts.append((slice(index, index + 1), part, half * y.shape[-1] // 2))
    return parts


class LoraOpsPunicaWrapper:
    """What a layer that we serve holds in place of vLLM's wrapper. Whatever it lacks comes from that one.

    The names of parameters are vLLM's. Every method writes into y. `has_halves` says that the layer is
    one of experts, whose w13 has gate in its first half and up in its second.
    """

    def __init__(self, metadata: Metadata, has_halves: bool = False) -> None:
        self.metadata, self.tokens, self.sampled = metadata, metadata.tokens, metadata.sampled
        self._has_halves = has_halves

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "metadata":  # as pickle and copy ask, of an empty instance
            raise AttributeError(name)
        if not self.metadata.is_vllm_current and hasattr(self.metadata.vllm_wrapper, name):
            if torch.compiler.is_compiling():
                # A restart from the compile cache would not come this way, and would read stale slots.
                raise RuntimeError(f"lora-ops did not expect vLLM to read {name}. Unset {SWITCH.variable}.")
            self.metadata.keep_vllm_current()
        return getattr(self.metadata.vllm_wrapper, name)

    @property
    def token_lora_indices(self) -> Tensor:
        return self.tokens.slots[: self.metadata.num_tokens]

    def add_shrink(
        self,
        y: Tensor | Sequence[Tensor],
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        scale: float,
        **kwargs: Any,
    ) -> None:
        """Overwrites y, unless the batch has no adapter, as vLLM's own wrappers do."""
        x = x.to(lora_a_stacked[0].dtype)
        if isinstance(y, Tensor):
            serving.shrink(y, x, lora_a_stacked, self.tokens, scale)
            return
        for part, matrix in zip(y, lora_a_stacked, strict=True):
            serving.shrink(part[None], x, [matrix], self.tokens, scale)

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
        hidden = x if isinstance(x, Tensor) else torch.stack(list(x))
        serving.expand(y, hidden, lora_b_stacked, self.tokens, offset_start, add_inputs)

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
        x = x.to(lora_a_stacked[0].dtype)
        serving.shrink_and_expand(y, x, lora_a_stacked, lora_b_stacked, self.tokens, scale, add_inputs)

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
        serving.shrink_and_expand(y, x, [lora_a_stacked], [lora_b_stacked], self.sampled, scale)

    def add_lora_grouped_linear(
        self, y: Tensor, x: Tensor, lora_a_stacked: Tensor, lora_b_stacked: Tensor
    ) -> None:
        """Adds adapters that differ by head, as MLA's do. To the ops, a head is an expert of every token.

        x is [T, heads, K] and y is [T, heads, N].
        """
        if self.tokens.is_idle.item():
            return
        rows, heads, _ = x.shape
        head_ids = torch.arange(heads, dtype=torch.int32, device=x.device).expand(rows, heads)
        routing = lora_ops.route_moe(self.tokens.slots[:rows], head_ids, self.tokens.num_slots, heads)
        lora_ops.add_moe_lora_(y, x, Adapters([lora_a_stacked], [lora_b_stacked]), routing)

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
        """Adds gate's and up's adapters. Returns a routing and ranks, which reach `add_lora_w2` unread."""
        _require_dtype(y, x, lora_a_stacked)
        # Tokens from other processes come with their own slots, of which the flag knows nothing.
        if token_lora_mapping is None:
            if add_inputs and self.tokens.is_idle.item():
                return None, None, None, None
            token_lora_mapping = self.tokens.slots
        slots = token_lora_mapping[:num_tokens]
        routing = lora_ops.route_moe(slots, topk_ids, max_loras, local_num_experts, expert_map)
        # A rank of 0 switches a slot off, and the ops clamp any other to what the weights have.
        ranks = adapter_enabled[:max_loras].int() * checks.MAX_RANK
        adapters = Adapters(lora_a_stacked, lora_b_stacked, ranks=ranks)
        y, x = y.view(num_tokens, top_k_num, y.shape[-1]), x[..., : lora_a_stacked[0].shape[-1]]
        hidden = (
            tensor_model_parallel_all_gather(lora_ops.shrink(x, adapters, routing)) if fully_sharded else None
        )
        for slices, part, offset in _padded_parts(adapters, y, self._has_halves):
            if hidden is None:
                lora_ops.add_moe_lora_(y, x, part, routing, None, offset, add_inputs)
            else:
                lora_ops.expand_(y, hidden[slices], part, routing, offset, add_inputs)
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
        _require_dtype(y, x, lora_a_stacked)
        routing, ranks = sorted_token_ids_lora, expert_ids_lora
        if routing is None:
            return
        adapters = Adapters(lora_a_stacked, lora_b_stacked, ranks=ranks)
        x = x.unflatten(0, (num_tokens, top_k_num))[..., : lora_a_stacked[0].shape[-1]]
        if fully_sharded:
            hidden = tensor_model_parallel_all_reduce(lora_ops.shrink(x, adapters, routing))
            offset = tp_rank * lora_b_stacked[0].shape[-2]
            lora_ops.expand_(y, hidden * topk_weights[..., None], adapters, routing, offset, add_inputs)
        else:
            lora_ops.add_moe_lora_(y, x, adapters, routing, topk_weights, add_inputs=add_inputs)
