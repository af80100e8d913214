"""Turns the files of diffusers, kohya and ComfyUI into one PEFT adapter, by diffusers' own converters."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import diffusers
from diffusers import utils
from diffusers.utils.state_dict_utils import StateDictType
from torch import Tensor, nn

from lora_ops._files import printable
from lora_ops.integrations.diffusers.components import by_prefix, denoiser_prefix
from lora_ops.integrations.diffusers.sources import AdapterFile
from lora_ops.pool.files.reading import Saved
from lora_ops.pool.files.writer import config_of
from lora_ops.pool.layers.base import SavedLora
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config, parse

# diffusers drops the first with a warning, and runs the adapter without its norms.
_NOT_LORA = {
    ".dora_scale": "kohya's DoRA",
    ".lokr_": "LoKr",
    ".hada_": "LoHa",
    ".oft_": "OFT",
    ".lora_mid": "Tucker",
}
_PREFIXES = ("unet.", "transformer.", "transformer_2.", "text_encoder")
# diffusers drops these from a file's metadata.
_MEGATRON = ("megatron_config", "megatron_core")
_CLIP = "text_model."  # a step that only some of CLIP's classes have

Tensors = dict[str, Tensor]


def converted(adapted: AdaptedModel, file: AdapterFile) -> Saved:
    try:
        return joined(adapted.model, dict(_components(adapted, file)), file.name)
    except ValueError as error:
        raise ValueError(printable(f"{file.name}: {error}")) from error.__cause__


def _components(adapted: AdaptedModel, file: AdapterFile) -> Iterator[tuple[str, tuple[Tensors, Config]]]:
    """Each component's tensors under PEFT's keys, and its config."""
    present, first = by_prefix(adapted.model), denoiser_prefix(adapted.model)
    tensors, alphas = _in_diffusers_format(adapted, file.tensors)
    configs = file.configs
    if not any(key.startswith(_PREFIXES) or key.partition(".")[0] in present for key in tensors):
        # A denoiser's own `save_lora_adapter` writes no prefix.
        tensors, alphas, configs = (
            {f"{first}.{key}": part[key] for key in part} for part in (tensors, alphas, configs)
        )
    for prefix in dict.fromkeys(key.partition(".")[0] for key in tensors):
        name, found = file.denoiser or prefix if prefix == first else prefix, _under(prefix, tensors)
        example = f"{prefix}.{next(iter(found), '')}"
        if name in present:
            is_text_encoder = name.startswith("text_encoder")
            found = _in_peft_format(found, is_text_encoder)
            fields = _under(prefix, configs) or _inferred(found, _under(prefix, alphas), is_text_encoder)
            yield name, (found, parse({key: fields[key] for key in fields if key not in _MEGATRON}, prefix))
        elif isinstance(vars(adapted.owner).get(name), nn.Module):
            reason = f"diffusers loads no LoRA into the {name} of {type(adapted.owner).__name__}"
            warnings.warn(printable(f"load ignored {example} and the like, since {reason}"), stacklevel=2)
        else:
            raise ValueError(f"{example} matches nothing: what the pool is attached to has no {name}")


def _under(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    start = f"{prefix}."
    return {key.removeprefix(start): value for key, value in entries.items() if key.startswith(start)}


def _in_diffusers_format(adapted: AdaptedModel, tensors: Mapping[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """The tensors with the components' prefixes and paths, and the alphas that are not folded into them."""
    # Some converters scale what they are given in place.
    copies = {key: keys.entry_of(key, tensor).tensor.clone() for key, tensor in tensors.items()}
    for mark, kind in _NOT_LORA.items():
        if key := next((key for key in copies if mark in key), None):
            raise ValueError(f"{key} belongs to {kind}, which the pool does not serve")
    if not copies or (loader := _loader(adapted)) is None:
        return copies, {}
    unet = by_prefix(adapted.model).get("unet")
    options = {"unet_config": unet[1].config} if unet else {"return_alphas": True}
    try:
        result = loader.lora_state_dict(copies, **options)
    except Exception as error:  # A converter raises nearly any type at a key that it does not know.
        raise ValueError(f"diffusers cannot convert it for this model: {error!r:.300}") from error
    found, alphas = result if isinstance(result, tuple) else (result, None)
    return found, {key: float(alpha) for key, alpha in (alphas or {}).items()}


def _loader(adapted: AdaptedModel) -> Any:
    """What has the `lora_state_dict` for this model: its pipeline, or the mixin that is named after it."""
    if hasattr(adapted.owner, "lora_state_dict"):
        return adapted.owner
    name = type(adapted.model).__name__
    family = "StableDiffusionXL" if "UNet" in name else name.partition("Transformer")[0]
    return getattr(diffusers.loaders, f"{family}LoraLoaderMixin", None)


def _in_peft_format(tensors: Tensors, is_text_encoder: bool) -> Tensors:
    if not is_text_encoder:
        return utils.convert_unet_state_dict_to_peft(tensors)
    # Left to guess the format, diffusers misses the older one in a file without `out_proj`.
    for spelling in (StateDictType.DIFFUSERS_OLD, StateDictType.DIFFUSERS):
        tensors = utils.convert_state_dict_to_peft(tensors, spelling)
    return tensors


def _ranks(tensors: Tensors) -> dict[str, int]:
    """By the layers' paths."""
    parts = (f".{keys.B}", f".{keys.EMBEDDING_B}")
    found = (
        (key.removesuffix(part), b) for part in parts for key, b in tensors.items() if key.endswith(part)
    )
    return {path: b.shape[1] for path, b in found if b.dim() > 1}


def _inferred(tensors: Tensors, alphas: Mapping[str, float], is_text_encoder: bool) -> dict[str, Any]:
    """The config that diffusers makes for a file without one. With no alpha, it takes the rank."""
    if not (ranks := {f"^{path}.{keys.B}": rank for path, rank in _ranks(tensors).items()}):
        raise ValueError(f"there are no LoRA tensors, only {next(iter(tensors))} and the like")
    fields = utils.get_peft_kwargs(ranks, alphas, tensors, is_unet=not is_text_encoder)
    return {key: fields[key] for key in fields if key != "target_modules"}


def joined(model: nn.Module, components: Mapping[str, tuple[Tensors, Config]], name: str) -> Saved:
    """One adapter for the whole model. Its config spells out each layer, with its component's numbers."""
    tensors: Tensors = {}
    layers, present = [], by_prefix(model)
    has_dora = any(config.use_dora for _, config in components.values())
    has_bias = any(key.endswith(keys.BIAS) for found, _ in components.values() for key in found)
    for component, (found, config) in components.items():
        start, module = present[component]
        tensors |= {start + _spelled_for(module, key): tensor for key, tensor in found.items()}
        for path in _ranks(found):
            spellings, placed = (path, path.removeprefix(_CLIP)), start + _spelled_for(module, path)
            layers.append(
                SavedLora(placed, False, config.rank.at(*spellings), config.scaling(*spellings), {})
            )
            if has_bias and (b := found.get(f"{path}.{keys.B}")) is not None:
                # A file may have biases for only some of its layers.
                tensors.setdefault(f"{placed}.{keys.BIAS}", b.new_zeros(len(b)))
    if not layers:
        raise ValueError("there are no LoRA tensors for this model")
    return Saved(
        config_of(model, layers) | {"use_dora": has_dora, "lora_bias": has_bias}, name, tensors, name
    )


def _spelled_for(module: nn.Module, key: str) -> str:
    """Returns a key with the step `text_model` if this module has it, and without it otherwise."""
    bare = key.removeprefix(_CLIP)
    return _CLIP + bare if hasattr(getattr(module, "text_model", None), bare.partition(".")[0]) else bare
