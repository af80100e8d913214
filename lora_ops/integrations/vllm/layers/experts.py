"""vLLM's expert layers on the add-on path, where vLLM's kernels run the experts in any format."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls import checks
from lora_ops import reference
from lora_ops.integrations.engine import samples
from lora_ops.integrations.engine.check import Unsupported
from lora_ops.integrations.vllm.layers.candidate import LayerCandidate, WithRanks
from lora_ops.integrations.vllm.metadata import Metadata
from lora_ops.integrations.vllm.wrapper import LoraOpsPunicaWrapper

CLASSES = ("FusedMoEWithLoRA", "FusedMoE3DWithLoRA")


def _is_interleaved(layer: Any) -> bool:
    """Whether gate and up alternate in w13's rows, as GPT-OSS's do."""
    return layer.base_layer.routed_experts.activation.value == "swigluoai"


def _has_halves(layer: Any) -> bool:
    return layer.moe_config.is_act_and_mul and not _is_interleaved(layer)


def exchanges_tokens(layer: Any) -> bool:
    parallel = layer.moe_config.moe_parallel_config
    return parallel.dp_size > 1 or parallel.pcp_size > 1 or parallel.is_sequence_parallel


def is_fully_sharded(layer: Any) -> bool:
    return layer.fully_sharded and layer.tp_size > 1


def _dominant_sizes(dtype: torch.dtype, has_bias: bool) -> tuple[float, float, float]:
    """Returns the size of x, and the gains of w13's and w2's adapters, beside which the base is negligible.

    The reference cannot read packed weights, so it leaves the base out. Float16's range limits the gains.
    """
    if dtype == torch.float16:
        return (1 / 8, 128, 32) if has_bias else (1 / 128, 128, 128)
    return (256 if has_bias else 1) / 4096, 4096, 4096


class _Experts(WithRanks):
    tp_size: int
    w13_lora_b_stacked: tuple[Tensor, ...]

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        # Without tensor parallelism, vLLM would copy a fused B whole into its padded slot, and up's rows
        # would begin in gate's padding.
        if len(lora_b) == 2 and self.tp_size == 1 and _has_halves(self):
            padding = (self.w13_lora_b_stacked[0].shape[-2] - lora_b[0].shape[-2]) // 2
            if padding > 0:
                halves = F.pad(lora_b[0].unflatten(1, (2, -1)), (0, 0, 0, padding))
                lora_b = [halves.flatten(1, 2), lora_b[1]]
        super().set_lora(index, lora_a, lora_b)


class ExpertsAddOn(LayerCandidate):
    """Its adapters have the size of this worker's shard. vLLM's loader gets a copy for each worker."""

    mixin = _Experts
    tolerance = 0.25

    def __init__(self, layer: Any, metadata: Metadata) -> None:
        super().__init__(layer, metadata)
        if layer.local_num_experts > checks.MAX_EXPERTS:
            raise Unsupported(f"more than {checks.MAX_EXPERTS} local experts")
        self.wrapper = LoraOpsPunicaWrapper(metadata, _has_halves(layer))
        self.kernel, self.routed = layer._moe_kernel, layer.base_layer.routed_experts
        self.is_fused = type(layer).__name__ == "FusedMoE3DWithLoRA"
        # The width of an adapter's shard, which is less than that of a padded slot.
        self.inner = getattr(layer, "_tp_shard_size", layer.w2_lora_a_stacked[0].shape[-1])
        has_bias = self.kernel.fused_experts.quant_config.w1_bias is not None
        self.input_size, *self.gains = _dominant_sizes(layer.moe_config.in_dtype, has_bias)

    def install(self) -> None:
        super().install()
        if exchanges_tokens(self.layer):  # their slots travel with them, and are read from vLLM's wrapper
            self.metadata.keep_vllm_current()

    def sample(self, rows: int) -> tuple[Tensor, ...]:
        config, expert_map = self.layer.moe_config, self.routed.expert_map
        count, shape = self.routed.global_num_experts, (rows, config.hidden_dim)
        is_local = [True] * count if expert_map is None else (expert_map[:count] >= 0).tolist()
        x, topk_ids, weights = samples.expert_inputs(
            self, shape, config.in_dtype, is_local, config.experts_per_token
        )
        return x * self.input_size, topk_ids, weights

    def call(self, sample: tuple[Tensor, ...]) -> Tensor:
        (x, topk_ids, weights), method = sample, self.routed.quant_method
        if exchanges_tokens(self.layer):
            method.moe_kernel = self._kernel_without_exchange()
        try:
            # A copy of the result, which may lie in vLLM's workspace.
            return method.apply(self.routed, x.clone(), weights, topk_ids, None, None).clone()
        finally:
            method.moe_kernel = self.kernel

    def _kernel_without_exchange(self) -> Any:
        from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular

        return type(self.kernel)(MoEPrepareAndFinalizeNoDPEPModular(), self.kernel.fused_experts)

    def load_adapters(self, sample: tuple[Tensor, ...], base_output: Tensor) -> None:
        layer, is_sharded = self.layer, is_fully_sharded(self.layer)
        a13, b13, a2, b2 = (
            stacked[0].shape[1:]
            for stacked in (
                layer.w13_lora_a_stacked,
                layer.w13_lora_b_stacked,
                layer.w2_lora_a_stacked,
                layer.w2_lora_b_stacked,
            )
        )
        rank, dtype = b13[2], layer.w2_lora_a_stacked[0].dtype
        b13_shapes = [(b13[0], self.inner * (1 + self.is_fused), rank)] * len(layer.w13_lora_b_stacked)
        w13 = samples.random_adapters(
            self, (a13[0], rank, a13[2]), b13_shapes, dtype, self.gains[0], is_sharded
        )
        w2 = samples.random_adapters(self, (a2[0], rank, self.inner), [b2], dtype, self.gains[1], is_sharded)
        if is_sharded:  # the ranks of the other workers are copies of this one's
            w13 = w13._replace(a=[a[:, :, : a13[1]].repeat(1, 1, layer.tp_size, 1) for a in w13.a])
        for index, slot in enumerate(self.slots):
            layer.set_lora(
                slot, *self._whole_adapter(samples.factors(w13, index), samples.factors(w2, index))
            )
        if is_sharded:  # each worker expands into its own columns
            before, after = layer.tp_rank * b2[1], (layer.tp_size - 1 - layer.tp_rank) * b2[1]
            w2 = w2._replace(b=[F.pad(w2.b[0], (0, 0, before, after))])
        self.adapters = w13, w2

    def _whole_adapter(
        self, w13: tuple[list[Tensor], list[Tensor]], w2: tuple[list[Tensor], list[Tensor]]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the arguments of `set_lora`, of which every worker's shard is the given one."""
        (a13, b13), ((a2,), (b2,)), workers = w13, w2, self.layer.tp_size
        parts = 2 if self.is_fused and _has_halves(self.layer) else 1
        b13 = [b.unflatten(1, (parts, -1)).repeat(1, 1, workers, 1).flatten(1, 2) for b in b13]
        a2, b2 = a2.repeat(1, 1, workers), b2.repeat(1, workers if is_fully_sharded(self.layer) else 1, 1)
        if self.is_fused:
            return [a13[0], a2], [b13[0], b2]
        return [a13[0], a2, a13[-1]], [b13[0], b2, b13[-1]]

    def term(self, sample: tuple[Tensor, ...], choice: Tensor) -> Tensor:
        (x, topk_ids, weights), (w13, w2), routed = sample, self.adapters, self.routed
        experts = topk_ids.long() if routed.expert_map is None else routed.expert_map[topk_ids].long()
        gate_up = reference.delta(x, w13, choice, experts)
        if routed.apply_router_weight_on_input:
            gate_up = gate_up * weights[..., None]
        if len(w13.b) == 2 and _is_interleaved(self.layer):
            gate_up = gate_up.unflatten(-1, (2, -1)).mT.flatten(-2)
        inner = x.new_empty(topk_ids.numel(), self.inner)
        # The activation is the base layer's business, so vLLM's own serves, whichever it is.
        self.kernel.fused_experts.activation(routed.activation, inner, gate_up.flatten(0, 1).to(x.dtype))
        return reference.delta(inner.unflatten(0, topk_ids.shape), w2, choice, experts, weights).sum(1)
