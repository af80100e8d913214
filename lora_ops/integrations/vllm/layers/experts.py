"""vLLM's expert layers on `moe`.

It replaces the `apply` of the layer's `FusedMoEKernel`. A reload of the base weights keeps that object and
replaces its parts, so those are looked up at each call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.lora import layers
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

import lora_ops
from fake_impls.checks import SCALE_BLOCK
from lora_ops.integrations.vllm.layers.candidate import (
    Candidate,
    Unsupported,
    WithRanks,
    class_name,
    gain,
    refusal_as_reason,
    require_fast_fp8,
)

_ACTIVATIONS = {
    MoEActivation.SILU: "silu",
    MoEActivation.GELU: "gelu",
    MoEActivation.GELU_TANH: "gelu_tanh",
    MoEActivation.SWIGLUOAI: "swiglu_oai",
    MoEActivation.RELU2_NO_MUL: "relu2",
}


class _Kernel(FusedMoEKernel):
    adapters: tuple[lora_ops.Adapters, lora_ops.Adapters]
    most_tokens = 0

    def apply(
        self,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """With no exchange of tokens to overlap them with, the caller runs the shared experts."""
        experts, tokens = self.fused_experts, hidden_states.shape[0]
        meta = experts._lora_context.punica_wrapper.token_mapping_meta
        if meta.no_lora_flag_cpu.item() or experts.post_gemm2_hook is not None:
            return super().apply(
                hidden_states, w1, w2, topk_weights, topk_ids, activation, global_num_experts, expert_map,
                apply_router_weight_on_input, shared_experts, shared_experts_input,
            )  # fmt: skip
        if tokens > self.most_tokens:
            # Batches with no adapter need vLLM's workspace, which it sizes with adapters and then locks.
            self.impl._allocate_buffers(
                hidden_states.dtype, hidden_states.device, tokens, tokens, *w1.shape[1:], topk_ids.shape[1],
                global_num_experts, w1.shape[0], None, activation,
            )  # fmt: skip
            self.most_tokens = tokens
        slots = meta.token_lora_mapping[:tokens]
        return _moe(
            experts,
            hidden_states,
            w1,
            w2,
            self.adapters,
            slots,
            topk_ids,
            topk_weights,
            activation,
            expert_map,
        )


def _moe(
    experts: Any,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    adapters: tuple[lora_ops.Adapters, lora_ops.Adapters],
    slots: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: MoEActivation,
    expert_map: Tensor | None,
) -> Tensor:
    config = experts.quant_config
    return lora_ops.moe(
        x, w13, w2, *adapters, slots, topk_ids, topk_weights,
        activation=_ACTIVATIONS[activation], bias13=config.w1_bias, bias2=config.w2_bias,
        w13_scale=config.w1_scale, w2_scale=config.w2_scale, expert_map=expert_map,
    )  # fmt: skip


# vLLM tells these two apart by their names.
class FusedMoEWithLoRA(WithRanks, layers.FusedMoEWithLoRA): ...


class FusedMoE3DWithLoRA(WithRanks, layers.FusedMoE3DWithLoRA): ...


SUBCLASSES = {own.__bases__[1]: own for own in (FusedMoEWithLoRA, FusedMoE3DWithLoRA)}


def _require_known(layer: Any) -> None:
    kernel, routed = layer._moe_kernel, layer.base_layer.routed_experts
    experts, parallel = kernel.fused_experts, layer.moe_config.moe_parallel_config
    if layer.fully_sharded and layer.tp_size > 1:
        raise Unsupported("fully sharded")
    if parallel.dp_size > 1 or parallel.pcp_size > 1 or parallel.is_sequence_parallel:
        raise Unsupported("experts that receive tokens from other processes")
    for part, name in (
        (routed.quant_method, "FusedMoEModularMethod"),
        (kernel, "FusedMoEKernel"),
        (kernel.prepare_finalize, "MoEPrepareAndFinalizeNoDPEPModular"),
        (experts, "TritonExperts"),
    ):
        if class_name(part) != name:
            raise Unsupported(f"experts run by {class_name(part)}")
    if routed.apply_router_weight_on_input:
        raise Unsupported("router weights on the experts' input")
    if routed.activation not in _ACTIVATIONS:
        raise Unsupported(f"activation {routed.activation.value}")
    # vLLM's swigluoai has GPT-OSS's constants, whatever the config says.
    if (
        routed.activation is not MoEActivation.SWIGLUOAI
        and experts.activation_config != ApplyMoEActivationConfig()
    ):
        raise Unsupported(f"activation {routed.activation.value} with constants of its own")
    config = experts.quant_config
    if config.use_fp8_w8a8:
        require_fast_fp8(routed.w13_weight.device)
        if config.block_shape not in (None, [SCALE_BLOCK, SCALE_BLOCK]):
            raise Unsupported(f"FP8 in blocks of {tuple(config.block_shape)}")
        if config.a1_scale is not None or config.a2_scale is not None:
            raise Unsupported("FP8 experts with static input scales")
    elif config.is_quantized or config.weight_quant_dtype is not None:
        raise Unsupported(f"experts quantised to {config.weight_quant_dtype}")


class ExpertsCandidate(Candidate):
    op = "moe"

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        _require_known(layer)
        self.original, self.kernel, self.routed = (
            type(layer),
            layer._moe_kernel,
            layer.base_layer.routed_experts,
        )
        self.adapters = (
            lora_ops.Adapters(layer.w13_lora_a_stacked, layer.w13_lora_b_stacked, ranks=self.ranks),
            lora_ops.Adapters(layer.w2_lora_a_stacked, layer.w2_lora_b_stacked, ranks=self.ranks),
        )
        routed, experts = self.routed, self.kernel.fused_experts
        weights, scales = (routed.w13_weight, routed.w2_weight), (experts.w1_scale, experts.w2_scale)
        x, ids, topk_weights = self._inputs(0, None)
        with refusal_as_reason():
            slots = self.meta.token_lora_mapping[:0]
            _moe(
                experts,
                x,
                *weights,
                self.adapters,
                slots,
                ids,
                topk_weights,
                routed.activation,
                routed.expert_map,
            )
        self.chooses_fp8_scales = experts.quant_config.use_fp8_w8a8
        self.gains = [
            gain(weight[0], None if scale is None else scale[0])
            for weight, scale in zip(weights, scales, strict=True)
        ]

    def take_over(self) -> None:
        self.layer.lora_ranks, self.kernel.adapters = self.ranks, self.adapters
        self.layer.__class__, self.kernel.__class__ = SUBCLASSES[self.original], _Kernel

    def give_back(self) -> None:
        self.layer.__class__, self.kernel.__class__ = self.original, FusedMoEKernel

    def enable_slots(self, count: int) -> None:
        super().enable_slots(count)
        self.layer.adapter_enabled.zero_()
        self.layer.adapter_enabled[:count] = 1

    def projections(self) -> list[tuple[lora_ops.Adapters, float]]:
        return list(zip(self.adapters, self.gains, strict=True))

    def sample_call(self, rows: int, generator: torch.Generator) -> Callable[[], Tensor]:
        x, ids, weights = self._inputs(rows, generator)
        x /= self.gains[0]
        return lambda: self.routed.quant_method.apply(self.routed, x, weights, ids, None, None)

    def _inputs(self, rows: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        """Every token has a local expert, so that no row of the result is empty."""
        config, device, expert_map = self.layer.moe_config, self.ranks.device, self.routed.expert_map
        x = torch.randn(rows, config.hidden_dim, dtype=config.in_dtype, device=device, generator=generator)
        scores = torch.rand(rows, self.routed.global_num_experts, device=device, generator=generator)
        if expert_map is not None:
            scores.scatter_(1, (scores * (expert_map[: scores.shape[1]] >= 0)).argmax(1, keepdim=True), 1)
        top = scores.topk(config.experts_per_token)
        return x, top.indices.int(), top.values.softmax(1)
