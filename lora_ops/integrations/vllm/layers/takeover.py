"""Once vLLM has built its LoRA layers, takes over those that it can, and logs how many went which way."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.lora.layers import VocabParallelEmbeddingWithLoRA
from vllm.lora.model_manager import LoRAModelManager

from lora_ops.integrations.vllm import plugin
from lora_ops.integrations.vllm.layers import experts, linear
from lora_ops.integrations.vllm.layers.candidate import Unsupported, class_name
from lora_ops.integrations.vllm.layers.check import take_over_if_it_agrees, warm_up
from lora_ops.integrations.vllm.layers.embedding import FlatEmbedding

# Only loggers under this name reach vLLM's log.
_logger = init_logger("vllm.lora_ops")
_CANDIDATES: dict[type, Any] = {
    **dict.fromkeys(linear.SUBCLASSES, linear.LinearCandidate),
    **dict.fromkeys(experts.SUBCLASSES, experts.ExpertsCandidate),
}
_OPS = ("linear", "moe")
_DISAGREES = "RESULTS DIFFERED from vLLM's in the check at start-up"


@functools.cache
def install() -> None:
    create = LoRAModelManager._create_lora_modules

    @functools.wraps(create)
    def create_and_take_over(manager: Any) -> None:
        create(manager)
        take_over(manager.modules)

    LoRAModelManager._create_lora_modules = create_and_take_over


@torch.no_grad()
def take_over(layers: Mapping[str, Any]) -> dict[str, str]:
    """For layers that hold no adapter yet. Returns by name each one's op, or why it keeps the add-on path."""
    paths = {}
    for name, layer in layers.items():
        if type(layer) is VocabParallelEmbeddingWithLoRA:
            layer.__class__ = FlatEmbedding
        try:
            paths[name] = _take_over(layer)
        except Unsupported as reason:
            paths[name] = str(reason)
        except Exception as error:
            raise RuntimeError(
                f"lora-ops failed while it checked {name}. "
                f"With {plugin.VARIABLE}={plugin.ADD_ON}, it leaves the base layers to vLLM."
            ) from error
    # vLLM loads a compiled model without its guards, so the key of that cache must tell these choices apart.
    choices = [f"{paths[name]}, {getattr(layer, 'fp8_layout', None)}" for name, layer in layers.items()]
    envs.environment_variables[f"{plugin.VARIABLE}_LAYERS"] = lambda: choices
    log = _logger.warning if _DISAGREES in paths.values() else _logger.info
    log("%s", _summary(Counter(paths.values())))
    return paths


def _take_over(layer: Any) -> str:
    if plugin.setting() == plugin.ADD_ON:
        raise Unsupported(f"{plugin.VARIABLE}={plugin.ADD_ON}")
    if type(layer) not in _CANDIDATES:
        raise Unsupported(_kind_of(layer))
    if envs.VLLM_LORA_ENABLE_DUAL_STREAM:
        raise Unsupported("VLLM_LORA_ENABLE_DUAL_STREAM is set")
    candidate = _CANDIDATES[type(layer)](layer)
    if not take_over_if_it_agrees(candidate):
        return _DISAGREES
    if get_current_vllm_config().kernel_config.enable_jit_warmup:
        warm_up(candidate)
    return candidate.op


def _kind_of(layer: Any) -> str:
    if type(layer) is FlatEmbedding:
        return "embedding"
    if class_name(layer) == "LogitsProcessorWithLoRA":
        return "logits"
    return "fully sharded" if class_name(layer).endswith("WithShardedLoRA") else f"class {class_name(layer)}"


def _summary(counts: Counter[str]) -> str:
    reasons = {reason: count for reason, count in counts.items() if reason not in _OPS}
    why = "; ".join(f"{count}: {reason}" for reason, count in reasons.items())
    return (
        f"lora-ops: {counts['linear']} layers run linear, {counts['moe']} run moe, "
        f"{sum(reasons.values())} stay on the add-on path" + (f" ({why})" if why else "")
    )
