"""Writes an adapter as the file that diffusers' `load_lora_weights` looks for."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY, LORA_WEIGHT_NAME_SAFE

from lora_ops._files import replace_file
from lora_ops.integrations.diffusers.components import SECOND_DENOISER, by_prefix
from lora_ops.integrations.diffusers.sources import DENOISER_KEY
from lora_ops.pool.files import writer
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import keys

_FIELDS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "target_modules", "exclude_modules")


class NotForDiffusers(ValueError):
    """diffusers' format cannot hold the adapter."""


def content_of(adapted: AdaptedModel, name: str) -> bytes:
    """The file's bytes: each component's tensors behind its prefix, and its config in the metadata."""
    packed = adapted.checked(name)
    saved, fields = writer.state_dict_and_config(adapted, packed.values(), packed.fields)
    writer.check_finite(saved)
    if other := next((key for key in saved if ".lora_" not in key), None):
        raise NotForDiffusers(f"diffusers' files hold only LoRA, and {name!r} has {other}")
    layers = adapted.by_layer(packed.values())
    loras = [lora for layer, values in layers.items() for lora in layer.saved_loras(values)]
    tensors: dict[str, Any] = {}
    configs: dict[str, Any] = {}
    metadata = {"format": "pt"}
    for prefix, (start, module) in by_prefix(adapted.model).items():
        within = [
            lora._replace(name=lora.name.removeprefix(start)) for lora in loras if lora.name.startswith(start)
        ]
        if not within:
            continue
        if prefix == SECOND_DENOISER:
            if any(key.startswith("transformer.") for key in tensors):
                raise NotForDiffusers(
                    f"{name!r} is on both denoisers, and diffusers' files hold one: make an adapter for each"
                )
            metadata[DENOISER_KEY], prefix = prefix, "transformer"
        config = writer.config_of(module, within)
        config = {field: config[field] for field in _FIELDS} | {
            key: fields[key] for key in ("use_dora", "lora_bias")
        }
        configs |= {f"{prefix}.{field}": value for field, value in config.items()}
        old = keys.PREFIX + start
        found = {f"{prefix}.{key.removeprefix(old)}": saved[key] for key in saved if key.startswith(old)}
        tensors |= _recognisable(found) if prefix.startswith("text_encoder") else found
    return safetensors.torch.save(tensors, metadata | {LORA_ADAPTER_METADATA_KEY: json.dumps(configs)})


def _recognisable(tensors: dict[str, Any]) -> dict[str, Any]:
    """diffusers tells a text encoder's format by its attention's keys. With none, it needs its older keys."""
    if any(key.endswith(f"_proj.{keys.A}") for key in tensors):
        return tensors
    return {
        key.replace(".lora_A.", ".lora_linear_layer.down.").replace(
            ".lora_B.", ".lora_linear_layer.up."
        ): tensor
        for key, tensor in tensors.items()
    }


def file_in(folder: str | os.PathLike[str]) -> Path:
    return writer.checked_folder(folder) / LORA_WEIGHT_NAME_SAFE


def write(file: Path, content: bytes) -> None:
    if file.parent.is_file():
        raise ValueError(f"{file.parent} is a file, and an adapter needs a folder")
    file.parent.mkdir(parents=True, exist_ok=True)
    replace_file(file, content)
