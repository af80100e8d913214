"""Writes an adapter as a folder that PEFT loads."""

import json
import os
import re
import shutil
import statistics
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor, nn

from lora_ops._files import replace_file
from lora_ops.pool.layers.base import Layer
from lora_ops.pool.layers.embedding import Embedding
from lora_ops.pool.layers.experts import Experts
from lora_ops.pool.layers.linear import Conv1D, Router
from lora_ops.pool.layers.lora_weights import LoraWeights
from lora_ops.pool.layers.matrix import MatrixLayer
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.files import CONFIG, WEIGHTS
from lora_ops.pool.slots.memory import SlotBuffer

# The release whose layout of the experts' A and B this is.
_PEFT_VERSION = "0.22.0"


class _Target(NamedTuple):
    name: str  # of the module or the parameter, as the config has it
    is_parameter: bool
    rank: int
    scaling: float
    tensors: dict[str, Tensor]  # by their keys, without the prefix


def save(adapted: AdaptedModel, values: Mapping[SlotBuffer, Tensor], folder: Path) -> None:
    tensors, config = state_dict_and_config(adapted, values)
    if bad := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"{bad[0]} has values that are not finite, so nothing was saved")
    weights = safetensors.torch.save(tensors, metadata={"format": "pt"})
    _write(folder.expanduser().resolve(), json.dumps(config, indent=2).encode() + b"\n", weights)


def state_dict_and_config(
    adapted: AdaptedModel, values: Mapping[SlotBuffer, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Copies of an adapter's A and B on the host, under PEFT's keys, and the fields of its config."""
    layers = [
        layer
        for layer in adapted.targets.values()
        if any(buffer in values for buffer in layer.buffers.values())
    ]
    targets = [target for layer in layers for target in _targets(layer, values)]
    tensors = {
        keys.PREFIX + key: tensor.detach().to("cpu", copy=True).contiguous()
        for target in targets
        for key, tensor in target.tensors.items()
    }
    config = _config(targets) | _base_fields(adapted.model)
    config["fan_in_fan_out"] = any(isinstance(layer, Conv1D) for layer in layers)
    return tensors, config


def _targets(layer: Layer, values: Mapping[SlotBuffer, Tensor]) -> Iterator[_Target]:
    own = {name: values[buffer] for name, buffer in layer.buffers.items() if buffer in values}
    if isinstance(layer, MatrixLayer):
        a, b, scaling = layer.lora.weights(own)
        parts = (keys.EMBEDDING_A, keys.EMBEDDING_B) if isinstance(layer, Embedding) else (keys.A, keys.B)
        name = f"{layer.path}.weight" if isinstance(layer, Router) else layer.path
        tensors = {f"{layer.path}.{part}": matrix for part, matrix in zip(parts, (a, b), strict=True)}
        yield _Target(name, isinstance(layer, Router), len(a), scaling / layer.output_scale, tensors)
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


def _write(folder: Path, config: bytes, weights: bytes) -> None:
    """No reader ever pairs one adapter's config with another's weights, and other files there stay."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, and an adapter needs a folder")
    exists = folder.exists()
    draft = (folder if exists else folder.parent) / f".{folder.name}.{uuid.uuid4().hex}.tmp"
    draft.mkdir(parents=True)
    try:
        replace_file(draft / CONFIG, config)
        replace_file(draft / WEIGHTS, weights)
        if not exists:
            draft.rename(folder)
        elif (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes() == config:
            os.replace(draft / WEIGHTS, folder / WEIGHTS)
        else:
            _swap_files(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _swap_files(draft: Path, folder: Path) -> None:
    """The config leaves first and comes last, so in between the folder is not taken for an adapter."""
    moves = [
        (folder / name, draft / f"old-{name}") for name in (CONFIG, WEIGHTS) if (folder / name).is_file()
    ]
    moves += [(draft / name, folder / name) for name in (WEIGHTS, CONFIG)]
    done = 0
    try:
        for source, destination in moves:
            os.replace(source, destination)
            done += 1
    except BaseException:
        for source, destination in reversed(moves[:done]):
            os.replace(destination, source)
        raise
