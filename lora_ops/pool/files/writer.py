"""Writes an adapter as a folder that PEFT loads."""

import json
import os
import re
import statistics
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from lora_ops.pool.files import other_tensors
from lora_ops.pool.files.folder import write
from lora_ops.pool.layers.base import AdaptedLayer, SavedLora, Values
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import parse
from lora_ops.pool.peft.targeting import is_named
from lora_ops.pool.store.memory import SlotBuffer

# The release whose layout of the experts' A and B this is.
_PEFT_VERSION = "0.22.0"
# Embeddings whose parent reads their `num_embeddings` or `padding_idx`, by its class and their name.
_READ_BY_PARENT = {("WhisperEncoder", "embed_positions"), ("KyutaiSpeechToTextEmbeddings", "embed_tokens")}
# In these models PEFT refuses to adapt `out_proj`.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


@torch.no_grad()
def save(
    adapted: AdaptedModel,
    values: Mapping[SlotBuffer, Tensor],
    folder: str | os.PathLike[str],
    fields: Mapping[str, Any] | None = None,
) -> None:
    place = checked_folder(folder)
    layers = adapted.by_layer(values)
    if merged := [
        layer for layer in layers if "rank" in layers[layer] and not can_peft_wrap(adapted.model, layer)
    ]:
        warnings.warn(
            f"PEFT cannot run LoRA on {', '.join(layer.path for layer in merged)}, so the whole weight is "
            "saved there, with BA added. Leave such layers out of the targets",
            stacklevel=3,
        )
        layers |= {layer: layer.folded(layers[layer]) for layer in merged}
    tensors, config = _as_peft(adapted.model, layers, fields or {})
    if config["target_parameters"]:
        if config["use_dora"] or config["lora_bias"]:
            raise ValueError(f"PEFT cannot run use_dora or lora_bias on {config['target_parameters'][0]}")
        config["lora_dropout"] = 0.0  # PEFT would refuse any other, and inference does not use it.
    check_finite(tensors)
    weights = safetensors.torch.save(tensors, metadata={"format": "pt"})
    write(place, json.dumps(config, indent=2).encode() + b"\n", weights)


def checked_folder(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"folder must be a path, got {type(folder).__name__}")
    if folder == "":
        raise ValueError("folder is an empty string: give '.' for the working directory")
    return Path(folder).expanduser().resolve()


def check_finite(tensors: Mapping[str, Tensor]) -> None:
    if bad := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"{bad[0]} has values that are not finite, so nothing was saved")


def can_peft_wrap(model: nn.Module, layer: AdaptedLayer) -> bool:
    parent, _, name = layer.path.rpartition(".")
    if name == "out_proj" and getattr(getattr(model, "config", None), "model_type", None) in _MAMBA_TYPES:
        return False
    return (type(model.get_submodule(parent)).__name__, name) not in _READ_BY_PARENT


def state_dict_and_config(
    adapted: AdaptedModel, values: Mapping[SlotBuffer, Tensor], fields: Mapping[str, Any] | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Copies of an adapter's tensors on the host, under PEFT's keys, and the fields of its config.

    `fields` is the config that the adapter came with. It gives only what the values cannot tell.
    """
    return _as_peft(adapted.model, adapted.by_layer(values), fields or {})


@torch.no_grad()
def _as_peft(
    model: nn.Module, layers: Mapping[AdaptedLayer, Values], fields: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    source = parse(fields, "the adapter's config")
    targets = [target for layer, values in layers.items() for target in layer.saved_loras(values)]
    if not targets:
        raise ValueError("PEFT cannot run LoRA on any of the adapter's layers")
    tensors, other_fields = other_tensors.of(model, layers, source)
    tensors |= {key: tensor for target in targets for key, tensor in target.tensors.items()}
    config = config_of(model, targets) | other_fields | _base_fields(model)
    config["fan_in_fan_out"] = any(
        layer.is_transposed and "rank" in values and not layer.loras()[0].is_table
        for layer, values in layers.items()
    )
    config["lora_dropout"] = fields.get("lora_dropout") or 0.0
    config["ensure_weight_tying"] = source.ties_lora or source.ties_saved_modules
    copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    return {keys.PREFIX + key: tensor for key, tensor in copies.items()}, config


def config_of(model: nn.Module, targets: list[SavedLora]) -> dict[str, Any]:
    """The fields of a config that selects just these layers, each with its rank and alpha."""
    modules = dict.fromkeys(target.name for target in targets if not target.is_parameter)
    # PEFT takes a target for the tail of a path too, and Git's head is named like its blocks' `output`.
    others = [path for path, _ in model.named_modules() if path not in modules and is_named([path], modules)]
    ranks = {target.name: target.rank for target in targets}
    alphas = {target.name: _alpha(target.scaling * target.rank) for target in targets}
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    return {
        "peft_type": "LORA",
        "peft_version": _PEFT_VERSION,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {
            f"^{re.escape(name)}": layer_rank for name, layer_rank in ranks.items() if layer_rank != rank
        },
        "alpha_pattern": {
            f"^{re.escape(name)}": layer_alpha for name, layer_alpha in alphas.items() if layer_alpha != alpha
        },
        "target_modules": list(modules),
        "exclude_modules": "|".join(map(re.escape, others)) or None,
        "target_parameters": [target.name for target in targets if target.is_parameter] or None,
    }


def _base_fields(model: nn.Module) -> dict[str, Any]:
    """For PEFT's auto classes. Under the other task types, it would expect a saved head."""
    kind = type(model)
    return {
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "task_type": "CAUSAL_LM" if kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) else None,
        "auto_mapping": {"base_model_class": kind.__name__, "parent_library": kind.__module__},
    }


def _alpha(value: float) -> float:
    """The slots hold scalings in float32, which would turn 8 into 7.9999998."""
    return round(value) if abs(value - round(value)) <= 2e-7 * abs(value) else value
