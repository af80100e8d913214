"""SGLang's expert layers on `moe`. They have no add-on path: those that it cannot run stay SGLang's."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatcher
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopKOutputChecker
from torch import Tensor

import lora_ops
from lora_ops import Adapters
from lora_ops.integrations.engine import fp8, samples
from lora_ops.integrations.engine.check import Unsupported, refusal_as_reason
from lora_ops.integrations.engine.hardware import require_hopper
from lora_ops.integrations.sglang.candidate import SCALING, LayerCandidate, Site

CLASS = "FusedMoEWithLoRA"
# They have the same names here.
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_CONSTANTS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")


def _require_plain(layer: Any) -> None:
    """Refuses what the check would not notice: an exchange, a faster kernel, or a clamp far out."""
    base, runner = layer.base_layer, layer._lora_runner_backend
    config = base.moe_runner_config
    if not (runner.is_triton() or runner.is_lora()):
        raise Unsupported(f"experts run by {runner.value}")
    if type(base.dispatcher) is not StandardDispatcher:
        raise Unsupported("experts that receive tokens from other processes")
    if base.reduce_results and base.moe_tp_size * base.moe_ep_size > 1:
        raise Unsupported("experts that sum over the workers themselves")
    if config.activation not in _ACTIVATIONS or not config.is_gated:
        raise Unsupported(f"activation {config.activation}" + " with no gate" * (not config.is_gated))
    if any(getattr(config, name) is not None for name in _CONSTANTS):
        raise Unsupported(f"activation {config.activation} with constants of its own")
    if (
        config.apply_router_weight_on_input
        or config.no_combine
        or base.should_fuse_routed_scaling_factor_in_topk
    ):
        raise Unsupported("experts whose results are weighted in another way")
    if not hasattr(base, "w13_weight") or not base.w13_weight.dtype.is_floating_point:
        raise Unsupported(f"experts quantised by {type(base.quant_method).__name__}")
    if fp8.is_fp8(base, "w13_weight"):
        require_hopper(base.w13_weight.device, "FP8")
        if getattr(base, "w13_input_scale", None) is not None:
            raise Unsupported("FP8 experts with static input scales")


class ExpertsTakeover(LayerCandidate):
    """Its adapters have the size of this worker's shard. SGLang's loader gets a copy for each worker."""

    way = "moe"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        layer, base = self.layer, self.base
        _require_plain(layer)
        self._their_forward = layer.forward
        self.a13, self.b13 = (
            layer.gate_up_lora_a_weights.chunk(2, 2),
            layer.gate_up_lora_b_weights.chunk(2, 2),
        )
        self.a2, self.b2 = [layer.down_lora_a_weights], [layer.down_lora_b_weights]
        self.layouts = None
        if fp8.is_fp8(base, "w13_weight"):
            self.layouts = [fp8.layout_of(base, name) for name in ("w13_weight", "w2_weight")]
            self.tolerance = fp8.EXPERTS_TOLERANCE
        self.input_size = 1.0
        with refusal_as_reason():
            self._moe(*self.sample(0))
        weights, keywords = self._weights_and_keywords()
        scales = keywords["w13_scale"], keywords["w2_scale"]
        self.gains = [samples.weight_gain(*pair) for pair in zip(weights, scales, strict=True)]
        self.input_size = 1 / self.gains[0]

    def forward(self, hidden_states: Tensor, topk_output: Any, **kwargs: Any) -> Tensor:
        """Stands in for the layer's."""
        steps, dispatcher = self.steps, self.base.dispatcher
        if steps.backend.batch_info is None or steps.batch.is_idle:
            return self.base.forward(hidden_states, topk_output, **kwargs)
        if not (
            steps.covers(hidden_states, self.a2[0].dtype)
            and TopKOutputChecker.format_is_standard(topk_output)
        ):
            return self._their_forward(hidden_states, topk_output, **kwargs)
        # Under expert parallelism this makes the ids local, and -1 for the experts of other workers.
        top_k = dispatcher.dispatch(hidden_states=hidden_states, topk_output=topk_output).topk_output
        y = self._moe(hidden_states, top_k.topk_ids, self._scaled(top_k.topk_weights))
        return dispatcher.combine(combine_input=StandardCombineInput(hidden_states=y))

    def _scaled(self, topk_weights: Tensor) -> Tensor:
        factor = self.base.moe_runner_config.routed_scaling_factor
        return topk_weights if factor in (None, 1) else topk_weights * factor

    def _weights_and_keywords(self) -> tuple[tuple[Tensor, Tensor], dict[str, Any]]:
        """Looks up the base's arguments of `moe`. An update of the weights may have replaced the tensors."""
        base = self.base
        (w13, w13_scale), (w2, w2_scale) = (
            [(base.w13_weight, None), (base.w2_weight, None)]
            if self.layouts is None
            else [layout.weight_and_scale(base) for layout in self.layouts]
        )
        return (w13, w2), dict(
            activation=base.moe_runner_config.activation, w13_scale=w13_scale, w2_scale=w2_scale,
            bias13=getattr(base, "w13_weight_bias", None), bias2=getattr(base, "w2_weight_bias", None),
        )  # fmt: skip

    def _moe(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        batch, (weights, keywords) = self.steps.batch, self._weights_and_keywords()
        adapters = (
            Adapters(self.a13, self.b13, ranks=batch.ranks),
            Adapters(self.a2, self.b2, ranks=batch.ranks),
        )
        slots = batch.tokens.slots[: x.shape[0]]
        return lora_ops.moe(x, *weights, *adapters, slots, topk_ids, topk_weights, **keywords)

    def install(self) -> None:
        self.layer.forward = self.forward

    def uninstall(self) -> None:
        vars(self.layer).pop("forward", None)

    def sample(self, rows: int) -> tuple[Tensor, ...]:
        base, a = self.base, self.a13[0]
        first, top_k = base.moe_ep_rank * base.num_local_experts, base.moe_runner_config.top_k
        is_local = [first <= expert < first + base.num_local_experts for expert in range(base.num_experts)]
        x, topk_ids, weights = samples.expert_inputs(self, (rows, a.shape[-1]), a.dtype, is_local, top_k)
        return x * self.input_size, topk_ids, weights

    def call(self, sample: tuple[Tensor, ...]) -> Tensor:
        x, topk_ids, weights = (tensor.clone() for tensor in sample)
        return self.layer(x, StandardTopKOutput(weights, topk_ids, weights))

    def load_adapters(self, sample: tuple[Tensor, ...], base_output: Tensor) -> None:
        w13, w2 = (
            samples.random_adapters(
                self, a[0].shape[1:], [one.shape[1:] for one in b], a[0].dtype, gain / SCALING
            )
            for a, b, gain in ((self.a13, self.b13, self.gains[0]), (self.a2, self.b2, self.gains[1]))
        )
        workers = self.base.moe_tp_size
        for index, slot in enumerate(self.slots):
            (a13, b13), ((a2,), (b2,)) = samples.factors(w13, index), samples.factors(w2, index)
            local = {
                "gate_up_proj.lora_A": torch.cat(a13, 1),
                "gate_up_proj.lora_B": torch.cat([b.repeat(1, workers, 1) for b in b13], 1),
                "down_proj.lora_A": a2.repeat(1, 1, workers),
                "down_proj.lora_B": b2,
            }
            self.load(slot, a2.shape[1], {name: self._for_all_experts(one) for name, one in local.items()})
        scaling = torch.full((len(self.slots),), SCALING, device=self.device)
        self.adapters = [adapters._replace(scaling=scaling) for adapters in (w13, w2)]

    def _for_all_experts(self, local: Tensor) -> Tensor:
        is_shared = len(local) == 1 and self.layer.experts_shared_outer_loras
        return local if is_shared else local.repeat(self.base.moe_ep_size, 1, 1)

    def term(self, sample: tuple[Tensor, ...], choice: Tensor) -> Tensor:
        (x, topk_ids, topk_weights), (weights, keywords) = sample, self._weights_and_keywords()
        local = x, topk_ids - self.base.moe_ep_rank * self.base.num_local_experts, self._scaled(topk_weights)
        return samples.experts_term(local, weights, self.adapters, choice, keywords)
