"""A new adapter's config and first values, from the arguments of `create`."""

import importlib
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from torch import nn

from lora_ops.pool.layers.base import Layer, Values
from lora_ops.pool.layers.experts import GATE_UP, Experts
from lora_ops.pool.layers.linear import Router
from lora_ops.pool.layers.lora_weights import LoraSlots
from lora_ops.pool.layers.targets import is_inner_linear, matching
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.expert_tensors import MODULES
from lora_ops.pool.peft.replacements import Ties
from lora_ops.pool.peft.targeting import names
from lora_ops.pool.peft.writer import can_peft_wrap
from lora_ops.pool.training.trainable import Adapter, saved_modules

# PEFT trains these heads along, by the config's `task_type`.
_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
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
    """With what PEFT would fill in."""
    fields, task = dict(given), given.get("task_type")
    if fields.get("init_lora_weights", True) not in (True, False, "gaussian"):
        raise ValueError(
            f"create does not support init_lora_weights = {fields['init_lora_weights']!r:.80}: "
            "make the adapter with PEFT, and load it"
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
    """Every layer has the one rank."""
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
    """The layers, ranks and scalings that PEFT would choose."""
    model, saved = adapted.model, saved_modules(adapted.model, config.modules_to_save)
    tied = dict(Ties(model).of_embeddings()) if config.ties_lora else {}
    copied = dict(Ties(model).of_embeddings()) if config.ties_saved_modules else {}
    experts = [layer for layer in adapted.targets.values() if isinstance(layer, Experts)]
    # Only experts that were once linear layers, and their routers, answer to the names of modules.
    were_linear = any(not layer.module.is_transposed for layer in experts)
    adapter: Adapter = {}
    for path, module in model.named_modules():
        layer = adapted.targets.get(module)
        if path in saved or path in copied:
            continue
        if isinstance(layer, Experts):
            adapter[layer] = _of_experts(layer, config, init, were_linear, adapted.max_rank)
        elif layer is not None:
            is_linear = is_inner_linear(model, module) and can_peft_wrap(model, layer)
            is_parameter = config.targets.has_parameter([path], "weight")
            is_module = config.targets.has_module(
                [path], is_linear and (were_linear or not isinstance(layer, Router))
            )
            if is_parameter or is_module or path in tied:
                spelling = path + ".weight" * is_parameter
                rank, scaling = (
                    config.rank.at(spelling),
                    config.scaling(spelling) * getattr(layer, "output_scale", 1),
                )
                adapter[layer] = _initial(layer, layer.loras()[0], rank, scaling, init, adapted.max_rank)
        elif path and _is_selected(path, module, config):
            raise ValueError(f"the config selects {path}, which attach has not adapted")
    return _checked({layer: values for layer, values in adapter.items() if values})


def _is_selected(path: str, module: nn.Module, config: Config) -> bool:
    """By its name: "all-linear" takes only what is adapted."""
    own = (name for name, _ in module.named_parameters(recurse=False))
    return config.targets.has_module([path], False) or any(
        config.targets.has_parameter([path], name) for name in own
    )


def _of_experts(layer: Experts, config: Config, init: bool | str, were_linear: bool, max_rank: int) -> Values:
    values: Values = {}
    for name, lora in layer.weights.items():
        path, modules = f"{layer.path}.{name}", [f"{layer.path}.0.{own}" for own in MODULES[name]]
        rank, scaling = config.rank.at(path), config.scaling(path)
        if config.targets.has_parameter([layer.path], name):
            values |= _initial(layer, lora, rank, scaling, init, max_rank)
        elif were_linear and (named := [own for own in modules if config.targets.has_module([own])]):
            if name == GATE_UP and len(named) == 1:
                raise ValueError(f"gate and up are one weight in {layer.path}: target both or neither")
            values |= _initial(layer, lora, rank * (1 + (name == GATE_UP)), scaling, init, max_rank)
    return values


def _initial(
    layer: Layer, lora: LoraSlots, rank: int, scaling: float, init: bool | str, max_rank: int
) -> Values:
    keys.check_rank(layer.path, rank, lora.max_rank, max_rank)
    weights = lora.initial(rank, scaling)
    if init == "gaussian" and not lora.is_table:
        weights.a.normal_(std=1 / rank)
    elif init is False and lora.is_table:
        weights.a.normal_()
    elif init is False:
        weights.b.uniform_(-(rank**-0.5), rank**-0.5)
    return lora.values(weights)


def _checked(adapter: Adapter) -> Adapter:
    if not adapter:
        raise ValueError("the targets select no layer that attach has adapted, outside modules_to_save")
    return adapter
