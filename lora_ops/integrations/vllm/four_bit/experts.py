"""vLLM's 4-bit expert layers on `moe`."""

from typing import Any

from lora_ops.integrations.engine.check import Unsupported
from lora_ops.integrations.vllm.four_bit import loading
from lora_ops.integrations.vllm.four_bit.loading import Projection
from lora_ops.integrations.vllm.layers.whole_experts import ExpertsTakeover, Weights, has_hook


class PackedExpertsTakeover(ExpertsTakeover):
    is_packed = True

    def find_operands(self) -> tuple[Weights, dict[str, Any]]:
        config = self.layer.moe_config
        if config.moe_parallel_config.enable_eplb:
            raise Unsupported("4-bit experts that move between workers")
        if has_hook(self.kernel.fused_experts):
            raise Unsupported("4-bit experts whose results the model combines itself")
        if hasattr(self.routed, "w13_weight_triton"):  # a view, which would keep vLLM's copy alive
            raise Unsupported("4-bit experts on triton_kernels")
        w13, w2 = self.projections = [
            Projection(weight, None if bias is None else bias.to(config.in_dtype))
            for weight, bias in loading.claim(self.routed, self.device)
        ]
        return (w13.weight, w2.weight), dict(bias13=w13.bias, bias2=w2.bias)

    def commit(self) -> None:
        loading.make_only_copy(self.routed, self.projections)
