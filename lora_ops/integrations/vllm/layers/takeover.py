"""Once vLLM has built its LoRA layers, serves those that pass the check, and logs where they went."""

import functools
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.lora.model_manager import LoRAModelManager

import lora_ops
from lora_ops.integrations.engine import decision
from lora_ops.integrations.engine.check import Candidate, without_peers
from lora_ops.integrations.engine.decision import ENGINE, Decision, refusal
from lora_ops.integrations.engine.switch import ADD_ON
from lora_ops.integrations.vllm.four_bit import loading
from lora_ops.integrations.vllm.four_bit.experts import PackedExpertsTakeover
from lora_ops.integrations.vllm.four_bit.linear import PackedLinearTakeover
from lora_ops.integrations.vllm.interface import class_name
from lora_ops.integrations.vllm.layers import experts, linear
from lora_ops.integrations.vllm.layers.embedding import EmbeddingAddOn, LogitsAddOn
from lora_ops.integrations.vllm.layers.whole_experts import ExpertsTakeover
from lora_ops.integrations.vllm.metadata import Metadata
from lora_ops.integrations.vllm.plugin import SWITCH, logger
from lora_ops.integrations.vllm.wrapper import has_unknown_methods


def install() -> None:
    """Called in a worker, before it loads a model that will get adapters."""
    _hook_manager()
    if SWITCH.value() != ADD_ON:
        try:
            loading.begin()
        except Exception:  # 4-bit layers then stay on the add-on path
            logger.debug("lora-ops cannot follow the loading of 4-bit weights", exc_info=True)


@functools.cache
def _hook_manager() -> None:
    create = LoRAModelManager._create_lora_modules

    @functools.wraps(create)
    def create_and_serve(manager: Any, *args: Any, **kwargs: Any) -> Any:
        result = create(manager, *args, **kwargs)
        serve(manager)
        return result

    LoRAModelManager._create_lora_modules = create_and_serve


def serve(manager: Any) -> dict[str, Decision]:
    """Decides for each layer of a `LoRAModelManager` that holds no adapter yet.

    An error leaves all layers to vLLM. It is raised only if other workers already count on this one's layers.
    """
    decisions: dict[str, Decision] = {}
    is_counted_on = False
    try:
        with _agreeing_on_sharded_experts(manager, decisions) as shared:
            metadata = _metadata_by_wrapper(manager)
            _decide(manager, metadata, decisions)
        is_counted_on = any(decisions[name].way != ENGINE for name in shared)
        _follow_steps(manager, metadata, decisions)
    except Exception as error:
        if is_counted_on:
            raise
        decision.uninstall(decisions)
        decision.report_failure(error, "vLLM", logger)
        return {}
    finally:
        loading.end()
    decision.report(decisions, "vLLM", logger)
    return decisions


def _agreeing_on_sharded_experts(
    manager: Any, decisions: dict[str, Decision]
) -> AbstractContextManager[Collection[str]]:
    """Fully sharded experts have other collectives on our kernels than on vLLM's."""
    group = get_tp_group()
    if group.world_size == 1 or not manager.lora_config.fully_sharded_loras:
        return nullcontext(())
    names = [name for name, layer in manager.modules.items() if type(layer).__name__ in experts.CLASSES]
    return decision.agreeing_with_peers(decisions, names, group.cpu_group)


def _metadata_by_wrapper(manager: Any) -> dict[Any, Metadata]:
    """A multimodal model has a wrapper for each of its language model, its towers and its connector."""
    config, is_invariant = manager.lora_config, bool(getattr(envs, "VLLM_BATCH_INVARIANT", False))
    device = torch.device(manager.device)
    decision.require_within_limits(config.max_loras, config.max_lora_rank, device, is_invariant)
    if is_invariant:
        lora_ops.set_batch_invariant(True)
    wrappers = {layer.punica_wrapper for layer in manager.modules.values()}
    return {wrapper: Metadata(wrapper, config.max_loras, manager.vocab_size) for wrapper in wrappers}


def _decide(manager: Any, metadata: dict[Any, Metadata], decisions: dict[str, Decision]) -> None:
    kernel_config = getattr(get_current_vllm_config(), "kernel_config", None)
    warms_up, group = getattr(kernel_config, "enable_jit_warmup", True), get_tp_group()
    # All before the first check: a 4-bit layer that has passed could not be given back after an error here.
    ways = {name: _ways(manager, name, metadata[one.punica_wrapper]) for name, one in manager.modules.items()}
    with without_peers(group):
        for name in ways:
            decisions[name] = decision.decide(ways[name], warms_up, logger)
    for ours in metadata.values():  # so that no slot of the check stays selected
        ours.select([-1], [-1], for_vllm_too=True)


def _follow_steps(manager: Any, metadata: dict[Any, Metadata], decisions: dict[str, Decision]) -> None:
    """Has vLLM's updates reach our metadata, and its compile cache tell our decisions apart."""
    left = {manager.modules[name].punica_wrapper for name in decisions if decisions[name].way == ENGINE}
    for wrapper, ours in metadata.items():
        if wrapper in left or has_unknown_methods(wrapper):
            ours.keep_vllm_current()
    # vLLM loads a compiled model without its guards, so the key must hold all that the trace depended on.
    key = [f"{one.way}, {getattr(one.candidate, 'variant', None)}" for one in decisions.values()]
    key += sorted(f"routing {list(ours.tokens.routing.shape)}" for ours in metadata.values())
    envs.environment_variables[f"{SWITCH.variable}_LAYERS"] = lambda: key
    for wrapper, ours in metadata.items():
        wrapper.update_metadata = ours.update_metadata


def _ways(manager: Any, name: str, metadata: Metadata) -> list[Callable[[], Candidate]]:
    """Returns the ways that may serve a layer, the fastest first."""
    layer = manager.modules[name]
    kind, partial = class_name(layer), functools.partial
    takeovers: list[Callable[[], Candidate]]
    add_on: Callable[[], Candidate]
    if kind == "VocabParallelEmbeddingWithLoRA":
        return [refusal("embedding"), partial(EmbeddingAddOn, layer, metadata)]
    if kind == "LogitsProcessorWithLoRA":
        return [refusal("logits"), lambda: LogitsAddOn(layer, metadata, manager.model.get_submodule(name))]
    if kind in linear.CLASSES + linear.SHARDED_CLASSES:
        takeovers = [partial(linear.LinearTakeover, layer, metadata, shares) for shares in (True, False)]
        if loading.is_waiting(layer.base_layer):
            takeovers = [partial(PackedLinearTakeover, layer, metadata)]
        add_on = partial(linear.LinearAddOn, layer, metadata)
    elif kind in experts.CLASSES:
        is_packed = loading.is_waiting(getattr(layer.base_layer, "routed_experts", layer))
        takeovers = [partial(PackedExpertsTakeover if is_packed else ExpertsTakeover, layer, metadata)]
        add_on = partial(experts.ExpertsAddOn, layer, metadata)
    else:
        return [refusal(f"class {kind}")]
    if SWITCH.value() == ADD_ON:
        takeovers = [refusal(f"{SWITCH.variable}={ADD_ON}")]
    elif getattr(envs, "VLLM_LORA_ENABLE_DUAL_STREAM", False):
        takeovers = [refusal("VLLM_LORA_ENABLE_DUAL_STREAM is set")]
    return [*takeovers, add_on]
