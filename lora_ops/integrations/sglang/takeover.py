"""Once SGLang has built its LoRA layers, serves those that pass the check, and logs where they went."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule

import lora_ops
from lora_ops.integrations.engine import decision
from lora_ops.integrations.engine.check import Candidate, Unsupported, without_peers
from lora_ops.integrations.engine.decision import Decision, refusal
from lora_ops.integrations.engine.switch import ADD_ON
from lora_ops.integrations.sglang import experts, linear
from lora_ops.integrations.sglang.candidate import Site
from lora_ops.integrations.sglang.plugin import SWITCH, logger
from lora_ops.integrations.sglang.steps import Steps

_BACKENDS = ("csgmv", "triton", "triton_v2", "torch_native")
_MOST_ROWS = 16384  # that the warm-up runs, if SGLang does not cut prefills shorter


def serve(manager: Any) -> dict[str, Decision]:
    """Decides for each layer of a `LoRAManager` that holds no adapter yet. It raises nothing."""
    decisions: dict[str, Decision] = {}
    try:
        with ExitStack() as undo:
            _require_known_batches(manager)
            with _agreeing_on_every_layer(decisions):
                steps, pool = _attached_steps(manager), manager.memory_pool
                undo.callback(steps.detach)
                undo.callback(decision.uninstall, decisions)
                undo.callback(setattr, pool, "max_rank_spaced_layout", pool.max_rank_spaced_layout)
                pool.max_rank_spaced_layout = True
                _decide(manager, steps, decisions)
            # Only a fused layer that has passed shows that the loader really spaces the slices out.
            pool.max_rank_spaced_layout = any(_has_slices(one.candidate) for one in decisions.values())
            steps.full_rank = manager.max_lora_rank if pool.max_rank_spaced_layout else None
            undo.pop_all()
    except Exception as error:
        decision.report_failure(error, "SGLang", logger)
        return {}
    decision.report(decisions, "SGLang", logger)
    return decisions


def _require_known_batches(manager: Any) -> None:
    """Refuses the modes in which a layer's rows are not the tokens of the batch that was prepared last."""
    if manager.lora_backend.name not in _BACKENDS:
        raise Unsupported(f"the LoRA back end is {manager.lora_backend.name}")
    for mode, is_on in {
        "data-parallel attention": manager.attn_dp_enabled,
        "two-batch overlap": get_exec().overlap.enable_two_batch_overlap,
        "UNO decoding": manager.speculative_algorithm == "UNO",
        "SGLANG_EXPERIMENTAL_LORA_OPTI": envs.SGLANG_EXPERIMENTAL_LORA_OPTI.get(),
    }.items():
        if is_on:
            raise Unsupported(f"{mode} is on")


def _agreeing_on_every_layer(decisions: dict[str, Decision]) -> AbstractContextManager[object]:
    """SGLang's row-parallel layers have one more collective than ours."""
    group = get_parallel().tp_group
    if group.world_size == 1:
        return nullcontext()
    return decision.agreeing_with_peers(decisions, decisions.keys(), group.cpu_group)


def _attached_steps(manager: Any) -> Steps:
    """Starts to follow SGLang's batches, or raises `Unsupported` if the ops cannot serve its settings."""
    num_slots, device = manager.max_device_loras, manager.device
    is_invariant = get_exec().deterministic.enable_deterministic_inference
    decision.require_within_limits(num_slots, manager.max_lora_rank, device, is_invariant)
    if is_invariant:
        lora_ops.set_batch_invariant(True)
    steps = Steps(manager.lora_backend, num_slots, device)
    steps.require_known_methods()
    steps.attach()
    return steps


def _has_slices(candidate: Candidate | None) -> bool:
    return isinstance(candidate, linear.LinearAddOn) and len(candidate.widths) > 1


def _decide(manager: Any, steps: Steps, decisions: dict[str, Decision]) -> None:
    parallel, chunk = get_parallel(), get_schedule().chunked_prefill_size or -1
    max_rows = min(chunk, _MOST_ROWS) if chunk > 0 else _MOST_ROWS
    with ExitStack() as alone:
        for group in {parallel.tp_group, parallel.attn_tp_group}:
            alone.enter_context(without_peers(group))
        for block, layers in enumerate(manager.lora_modules):
            for name, layer in layers.items():
                ways = _ways(Site(name, layer, block, manager.memory_pool, steps, max_rows))
                decisions[name] = decision.decide(ways, steps.device.type == "cuda", logger)
    for reason, layer in (("embedding", manager.embed_tokens_module), ("logits", manager.lm_head_module)):
        if layer is not None:
            decisions[reason] = Decision(None, reason)


def _ways(site: Site) -> list[Callable[[], Candidate]]:
    """Returns the ways that may serve a layer, the fastest first."""
    kind = type(site.layer)
    name = (
        kind.__name__ if kind.__module__ == "sglang.srt.lora.layers" else f"{kind.__module__}.{kind.__name__}"
    )
    if name not in (*linear.CLASSES, experts.CLASS):
        return [refusal(f"class {name}")]
    ways = [experts.ExpertsTakeover] if name == experts.CLASS else [linear.LinearTakeover, linear.LinearAddOn]
    makers: list[Callable[[], Candidate]] = [functools.partial(way, site) for way in ways]
    if SWITCH.value() == ADD_ON:
        makers[0] = refusal(f"{SWITCH.variable}={ADD_ON}")
    return makers
