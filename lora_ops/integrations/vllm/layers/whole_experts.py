"""vLLM's expert layers on `moe`.

It replaces the `apply` of the layer's `FusedMoEKernel`. A reload of the base weights keeps that object and
replaces its parts, so those are looked up at each call.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

import lora_ops
from lora_ops import Adapters, PackedWeight
from lora_ops.integrations.engine import fp8, samples
from lora_ops.integrations.engine.check import Candidate, Unsupported, refusal_as_reason
from lora_ops.integrations.engine.hardware import require_hopper
from lora_ops.integrations.engine.slots import TokenSlots
from lora_ops.integrations.vllm.interface import class_name, with_mixin
from lora_ops.integrations.vllm.layers.experts import ExpertsAddOn, exchanges_tokens, is_fully_sharded
from lora_ops.integrations.vllm.metadata import Metadata

# From vLLM's names to ours.
_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "swigluoai": "swiglu_oai",
    "relu2_no_mul": "relu2",
}


Weights = tuple[Tensor | PackedWeight, Tensor | PackedWeight]


def _operands(config: Any, w13: Tensor, w2: Tensor) -> tuple[Weights, dict[str, Any]]:
    """Returns the base's arguments of `moe`, from vLLM's weights and its experts' `quant_config`."""
    biases = dict(bias13=config.w1_bias, bias2=config.w2_bias)
    return (w13, w2), biases | dict(w13_scale=config.w1_scale, w2_scale=config.w2_scale)


class _Kernel:
    adapters: tuple[Adapters, Adapters]
    tokens: TokenSlots
    packed: tuple[Weights, dict[str, Any]] | None  # the arguments of `moe`, if vLLM has no copy of them
    fused_experts: Any
    impl: Any
    most_tokens = 0

    def apply(
        self,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """Runs the routed experts. With no exchange of tokens to overlap, the caller runs the shared ones."""
        experts, rows = self.fused_experts, hidden_states.shape[0]
        if self.packed is None and (self.tokens.is_idle.item() or has_hook(experts)):
            return super().apply(  # type: ignore[misc]
                hidden_states=hidden_states, w1=w1, w2=w2, topk_weights=topk_weights, topk_ids=topk_ids,
                activation=activation, global_num_experts=global_num_experts, expert_map=expert_map,
                apply_router_weight_on_input=apply_router_weight_on_input, shared_experts=shared_experts,
                shared_experts_input=shared_experts_input,
            )  # fmt: skip
        if self.packed is None and rows > self.most_tokens:
            # Batches with no adapter need vLLM's workspace, which it sizes with adapters and then locks.
            self.impl._allocate_buffers(
                hidden_states.dtype, hidden_states.device, rows, rows, *w1.shape[1:], topk_ids.shape[1],
                global_num_experts, w1.shape[0], None, activation,
            )  # fmt: skip
            self.most_tokens = rows
        weights, keywords = self.packed or _operands(experts.quant_config, w1, w2)
        return lora_ops.moe(
            hidden_states, *weights, *self.adapters, self.tokens.slots[:rows], topk_ids, topk_weights,
            activation=_ACTIVATIONS[activation.value], expert_map=expert_map, **keywords,
        )  # fmt: skip


def has_hook(experts: Any) -> bool:
    """Whether the model combines the experts' results itself."""
    return getattr(experts, "post_gemm2_hook", None) is not None


def _require_plain(layer: Any) -> None:
    """Refuses what the check would not notice: an exchange, or a clamp far out."""
    kernel, routed = layer._moe_kernel, layer.base_layer.routed_experts
    experts, activation = kernel.fused_experts, routed.activation.value
    if is_fully_sharded(layer):
        raise Unsupported("fully sharded")
    if exchanges_tokens(layer):
        raise Unsupported("experts that receive tokens from other processes")
    for part, name in (
        (kernel, "FusedMoEKernel"),
        (kernel.prepare_finalize, "MoEPrepareAndFinalizeNoDPEPModular"),
    ):
        if class_name(part) != name:
            raise Unsupported(f"experts run by {class_name(part)}")
    if routed.apply_router_weight_on_input:
        raise Unsupported("router weights on the experts' input")
    if activation not in _ACTIVATIONS:
        raise Unsupported(f"activation {activation}")
    # vLLM's swigluoai has GPT-OSS's constants, whatever the config says.
    if activation != "swigluoai" and experts.activation_config != type(experts.activation_config)():
        raise Unsupported(f"activation {activation} with constants of its own")


class ExpertsTakeover(ExpertsAddOn):
    """For 16-bit and FP8 weights."""

    way = "moe"
    is_packed = False

    def __init__(self, layer: Any, metadata: Metadata) -> None:
        _require_plain(layer)
        super().__init__(layer, metadata)
        routed, self._kernel_class = self.routed, self.kernel.__class__
        self._our_kernel_class = with_mixin(_Kernel, self._kernel_class)
        self.weights, keywords = self.operands = self.find_operands()
        activation = _ACTIVATIONS[routed.activation.value]
        self.keywords: dict[str, Any] = keywords | dict(activation=activation, expert_map=routed.expert_map)
        self.views = (
            Adapters(layer.w13_lora_a_stacked, layer.w13_lora_b_stacked, ranks=self.ranks),
            Adapters(layer.w2_lora_a_stacked, layer.w2_lora_b_stacked, ranks=self.ranks),
        )
        x, topk_ids, topk_weights = self.sample(0)
        with refusal_as_reason():
            (w13, w2), slots = self.weights, metadata.tokens.slots[:0]
            lora_ops.moe(x, w13, w2, *self.views, slots, topk_ids, topk_weights, **self.keywords)
        scales = keywords.get("w13_scale"), keywords.get("w2_scale")
        self.gains = [samples.weight_gain(*pair) for pair in zip(self.weights, scales, strict=True)]
        self.input_size = 1 / self.gains[0]
        self.tolerance = Candidate.tolerance if scales[0] is None else fp8.EXPERTS_TOLERANCE

    def find_operands(self) -> tuple[Weights, dict[str, Any]]:
        """Returns the base's arguments of `moe`, or raises `Unsupported`."""
        experts, routed = self.kernel.fused_experts, self.routed
        if class_name(experts) != "TritonExperts":  # the others are faster, or hold other formats
            raise Unsupported(f"experts run by {class_name(experts)}")
        config = experts.quant_config
        if config.use_fp8_w8a8:
            require_hopper(routed.w13_weight.device, "FP8")
            if config.a1_scale is not None or config.a2_scale is not None:
                raise Unsupported("FP8 experts with static input scales")
        elif config.is_quantized or config.weight_quant_dtype is not None:
            raise Unsupported(f"experts quantised to {config.weight_quant_dtype}")
        return _operands(config, routed.w13_weight, routed.w2_weight)

    def install(self) -> None:
        super().install()
        self.kernel.adapters, self.kernel.tokens = self.views, self.metadata.tokens
        self.kernel.packed = self.operands if self.is_packed else None
        self.kernel.__class__ = self._our_kernel_class

    def uninstall(self) -> None:
        self.kernel.__class__, self.kernel.packed = self._kernel_class, None
        super().uninstall()

    def term(self, sample: tuple[Tensor, ...], choice: Tensor) -> Tensor:
        return samples.experts_term(sample, self.weights, self._padded_adapters(), choice, self.keywords)

    def _padded_adapters(self) -> tuple[Adapters, Adapters]:
        """Returns the check's adapters with zeros where vLLM has padded the intermediate size."""
        (w13, w2), padding = self.adapters, self.weights[1].shape[-1] - self.inner

        def padded(b: Tensor) -> Tensor:
            if self.is_fused and self.keywords["activation"] == "swiglu_oai":
                return F.pad(b, (0, 0, 0, 2 * padding))
            return F.pad(b.unflatten(2, (-1, self.inner)), (0, 0, 0, padding)).flatten(2, 3)

        return w13._replace(b=[padded(b) for b in w13.b]), w2._replace(a=[F.pad(w2.a[0], (0, padding))])
