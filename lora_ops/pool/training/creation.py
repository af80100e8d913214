"""A new adapter's config and first values, from the arguments of `create`."""

import importlib
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from torch import nn

from lora_ops.pool.files.replacements import Ties
from lora_ops.pool.files.writer import can_peft_wrap
from lora_ops.pool.layers.base import Creation
from lora_ops.pool.layers.targets import is_inner_linear, matching
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft.config import Config, alters_base
from lora_ops.pool.peft.targeting import names
from lora_ops.pool.training import tokens
from lora_ops.pool.training.trainable import Adapter, saved_modules

# PEFT trains these heads along, by the config's `task_type`.
_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
# The linear layers that an expert once was, by the model type whose old checkpoints a model shares.
_EXPERT_MODULES: dict[str | None, tuple[str, ...]] = {
    "mixtral": ("w1", "w2", "w3"),
    "qwen2_moe": ("gate_proj", "up_proj", "down_proj"),
}


def fields_of_arguments(
    model: nn.Module, rank: int, alpha: float, dropout: float, modules_to_save: Collection[str] | None
) -> dict[str, Any]:
    if isinstance(alpha, bool) or not isinstance(alpha, Real):
        raise TypeError(f"alpha must be a number, got {type(alpha).__name__}")
    if not abs(alpha) < 1e38:
        raise ValueError(f"alpha must be finite, and below 1e38 to fit float32, got {alpha}")
    saved = sorted(names("modules_to_save", modules_to_save))
    if unknown := [name for name in saved if not saved_modules(model, [name])]:
        raise ValueError(f"modules_to_save has {unknown[0]!r}, which matches no module of the model")
    return {"r": rank, "lora_alpha": float(alpha), "lora_dropout": dropout, "modules_to_save": saved}


def fields_of_config(model: nn.Module, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config's fields, with the targets and the heads that PEFT would fill in."""
    fields, task = dict(given), given.get("task_type")
    if fields.get("init_lora_weights", True) not in (True, False, "gaussian"):
        advice = "make the adapter with PEFT, and load it"
        if alters_base(fields["init_lora_weights"]):
            advice = "it alters the base weights, which all adapters of a pool share"
        raise ValueError(
            f"create does not support init_lora_weights = {fields['init_lora_weights']!r:.80}: {advice}"
        )
    heads = _HEADS.get(str(getattr(task, "value", task)), ())
    fields["modules_to_save"] = sorted({*names("modules_to_save", fields.get("modules_to_save")), *heads})
    if not (fields.get("target_modules") or fields.get("target_parameters")):
        kind = getattr(getattr(model, "config", None), "model_type", None)
        usual = importlib.import_module("peft.utils").TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        if kind not in usual:
            raise ValueError(f"the config has no target_modules, and PEFT has no default for {kind}")
        fields["target_modules"] = usual[kind]
    return fields


def of_targets(adapted: AdaptedModel, config: Config, targets: str | Collection[str] | None) -> Adapter:
    """Returns a new adapter on these targets, with the same rank in every layer."""
    saved = saved_modules(adapted.model, config.modules_to_save)
    layers = {layer.path: layer for layer in adapted.targets.values()}
    paths: Collection[str] = [path for path, layer in layers.items() if can_peft_wrap(adapted.model, layer)]
    if targets is not None:
        paths = matching(layers, targets, "layer that attach has adapted")
    rank, scaling = config.rank.default, config.scaling()
    return _checked(
        {layers[path]: layers[path].initial(rank, scaling) for path in paths if path not in saved}
    )


def of_config(adapted: AdaptedModel, config: Config, init: bool | str) -> Adapter:
    """Returns a new adapter with the layers, ranks and scalings that PEFT would choose."""
    model, saved = adapted.model, saved_modules(adapted.model, config.modules_to_save)
    tied = dict(Ties(model).of_embeddings()) if config.ties_lora else {}
    copied = dict(Ties(model).of_embeddings()) if config.ties_saved_modules else {}
    layers = adapted.targets.values()
    expert_modules = _expert_modules(model) if any(layer.holds_experts for layer in layers) else ()
    linear = {
        layer.path for layer in layers if is_inner_linear(model, layer.module) and can_peft_wrap(model, layer)
    }
    creation = Creation(config, init, adapted.max_rank, expert_modules, linear, tied)
    adapter: Adapter = {}
    for path, module in model.named_modules():
        if path in saved or path in copied:
            continue
        if (layer := adapted.targets.get(module)) is not None:
            adapter[layer] = layer.created(creation)
        elif path and _is_selected(path, module, config):
            raise ValueError(f"the config selects {path}, which attach has not adapted")
    adapter = _checked({layer: values for layer, values in adapter.items() if values})
    if config.use_dora:
        with adapted.without_autocast():
            adapter = {layer: layer.with_dora(values) for layer, values in adapter.items()}
    for layer, rows in tokens.initial_rows(adapted, config, adapter, {*saved, *copied}).items():
        adapter[layer] = adapter.get(layer, {}) | rows
    return adapter


def _expert_modules(model: nn.Module) -> tuple[str, ...]:
    """Returns the names by which PEFT lets a model's fused experts be targeted as if they were modules."""
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    layouts = importlib.import_module("transformers.conversion_mapping")._MODEL_TO_CONVERSION_PATTERN
    return _EXPERT_MODULES.get(model_type) or _EXPERT_MODULES.get(layouts.get(model_type), ())


def _is_selected(path: str, module: nn.Module, config: Config) -> bool:
    """Whether the config selects a module by its name. "all-linear" takes only what is adapted."""
    return config.targets.has_module([path], False) or config.targets.has_parameter_of([path], module)


def _checked(adapter: Adapter) -> Adapter:
    if not adapter:
        raise ValueError("the targets select no layer that attach has adapted, outside modules_to_save")
    return adapter
