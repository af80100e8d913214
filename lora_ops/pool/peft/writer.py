"""Writes an adapter as a folder that PEFT loads."""

import json
import os
import re
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from lora_ops.pool.layers.base import Layer, Values
from lora_ops.pool.layers.embedding import Embedding
from lora_ops.pool.layers.experts import Experts
from lora_ops.pool.layers.linear import Conv1D, Router
from lora_ops.pool.layers.lora_weights import LoraWeights
from lora_ops.pool.layers.matrix import MatrixLayer
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import keys, own_tensors
from lora_ops.pool.peft.config import parse
from lora_ops.pool.peft.folder import write
from lora_ops.pool.slots.memory import SlotBuffer

# The release whose layout of the experts' A and B this is.
_PEFT_VERSION = "0.22.0"
# Embeddings whose parent reads their `num_embeddings` or `padding_idx`, by its class and their name.
_READ_BY_PARENT = {("WhisperEncoder", "embed_positions"), ("KyutaiSpeechToTextEmbeddings", "embed_tokens")}
# In these models PEFT refuses `out_proj` as a module, but adapts its weight as a parameter.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


class _Target(NamedTuple):
    name: str  # of the module or the parameter, as the config has it
    is_parameter: bool
    rank: int
    scaling: float
    tensors: dict[str, Tensor]  # by their keys, without the prefix


def save(
    adapted: AdaptedModel,
    values: Mapping[SlotBuffer, Tensor],
    folder: str | os.PathLike[str],
    fields: Mapping[str, Any] | None = None,
) -> None:
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"folder must be a path, got {type(folder).__name__}")
    if folder == "":
        raise ValueError("folder is an empty string: give '.' for the working directory")
    for layer, own in _by_layer(adapted, values).items():
        if "rank" in own and not can_peft_wrap(adapted.model, layer):
            raise ValueError(
                f"PEFT could not run this adapter, since its wrapper for {layer.path} hides attributes that "
                "the model reads. Leave that module out of the targets"
            )
    tensors, config = state_dict_and_config(adapted, values, fields)
    if bad := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"{bad[0]} has values that are not finite, so nothing was saved")
    weights = safetensors.torch.save(tensors, metadata={"format": "pt"})
    write(Path(folder).expanduser().resolve(), json.dumps(config, indent=2).encode() + b"\n", weights)


def can_peft_wrap(model: nn.Module, layer: Layer) -> bool:
    parent, _, name = layer.path.rpartition(".")
    return (type(model.get_submodule(parent)).__name__, name) not in _READ_BY_PARENT


def _by_layer(adapted: AdaptedModel, values: Mapping[SlotBuffer, Tensor]) -> dict[Layer, Values]:
    found = {
        layer: {name: values[buffer] for name, buffer in layer.buffers.items() if buffer in values}
        for layer in adapted.layers.values()
    }
    return {layer: own for layer, own in found.items() if own}


@torch.no_grad()
def state_dict_and_config(
    adapted: AdaptedModel, values: Mapping[SlotBuffer, Tensor], fields: Mapping[str, Any] | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Copies of an adapter's tensors on the host, under PEFT's keys, and the fields of its config.

    `fields` is the config that the adapter came with. It gives only what the values cannot tell.
    """
    source, layers = parse(fields or {}, "the adapter's config"), _by_layer(adapted, values)
    is_mamba = getattr(getattr(adapted.model, "config", None), "model_type", None) in _MAMBA_TYPES
    targets = [target for layer, own in layers.items() for target in _targets(layer, own, is_mamba)]
    tensors, other_fields = own_tensors.of(adapted.model, layers, source)
    tensors |= {key: tensor for target in targets for key, tensor in target.tensors.items()}
    config = _config(targets) | other_fields | _base_fields(adapted.model)
    config["fan_in_fan_out"] = any(
        isinstance(layer, Conv1D) and "rank" in own for layer, own in layers.items()
    )
    config["lora_dropout"] = (fields or {}).get("lora_dropout") or 0.0
    config["ensure_weight_tying"] = source.ties_lora or source.ties_saved_modules
    copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    return {keys.PREFIX + key: tensor for key, tensor in copies.items()}, config


def _targets(layer: Layer, own: Values, is_mamba: bool) -> Iterator[_Target]:
    if isinstance(layer, MatrixLayer) and "rank" in own:
        a, b, scaling = layer.lora.weights(own)
        parts = (keys.EMBEDDING_A, keys.EMBEDDING_B) if isinstance(layer, Embedding) else (keys.A, keys.B)
        is_parameter = isinstance(layer, Router) or (is_mamba and layer.path.endswith(".out_proj"))
        name = layer.path + ".weight" * is_parameter
        tensors = {f"{layer.path}.{part}": matrix for part, matrix in zip(parts, (a, b), strict=True)}
        yield _Target(name, is_parameter, len(a), scaling / layer.output_scale, tensors)
    elif isinstance(layer, Experts):
        found = {
            name: weight.weights(own) for name, weight in layer.weights.items() if weight.rank_name in own
        }
        # PEFT wraps the module once for each parameter, the first innermost.
        for depth, (name, lora_weights) in enumerate(reversed(found.items())):
            yield _experts_target(f"{layer.path}.{name}", layer.path + ".base_layer" * depth, lora_weights)


def _experts_target(name: str, path: str, lora_weights: LoraWeights) -> _Target:
    a, b, scaling = lora_weights
    tensors = {f"{path}.{keys.A}": a.flatten(0, 1), f"{path}.{keys.B}": b.permute(1, 2, 0).flatten(1)}
    return _Target(name, True, a.shape[1], scaling, tensors)


def _config(targets: list[_Target]) -> dict[str, Any]:
    ranks = {target.name: target.rank for target in targets}
    alphas = {target.name: _alpha(target.scaling * target.rank) for target in targets}
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    return {
        "peft_type": "LORA",
        "peft_version": _PEFT_VERSION,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {f"^{re.escape(name)}": own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {f"^{re.escape(name)}": own for name, own in alphas.items() if own != alpha},
        "target_modules": [target.name for target in targets if not target.is_parameter],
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
