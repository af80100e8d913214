"""What `attach`, `load` and `save` do for a diffusers pipeline or model."""

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import diffusers
from diffusers import DiffusionPipeline  # This loads the class, which `pipelines` then finds at `attach`.
from torch import nn

from lora_ops.integrations.diffusers import conversion, denoisers, saving, sources
from lora_ops.integrations.diffusers.components import (
    SECOND_DENOISER,
    Components,
    Unchanged,
    by_prefix,
    denoiser_prefix,
)
from lora_ops.pool.families import Family, Source
from lora_ops.pool.files import reading
from lora_ops.pool.layers.matrix import LORA_BIAS
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import parse

# The one field of `load`'s config for a file. diffusers' `load_lora_weights` has it under this name.
_INTO_SECOND = "load_into_transformer_2"


class Diffusers(Family):
    def model_of(self, owner: Any) -> nn.Module | None:
        if not isinstance(owner, DiffusionPipeline):
            return None
        if getattr(owner, "_all_hooks", None):
            raise ValueError(
                "enable_model_cpu_offload moves the weights away from the pool's slots: call "
                "remove_all_hooks, and move the pipeline to its device before attach"
            )
        return Components(owner)

    def install(self, adapted: AdaptedModel) -> None:
        if not (models := list(_outermost(adapted.model))):
            return
        for model in models:
            denoisers.install(adapted, model)
        # Stacks and biases are usual here, so a graph is ready for them from its first compilation.
        within = {module for model in models for module in model.modules()}
        adapted.reserve([layer for module, layer in adapted.targets.items() if module in within], [LORA_BIAS])
        adapted.memory.has_symbolic_width = True
        if isinstance(adapted.model, Components):
            adapted.selection.checks.append(Unchanged(adapted.owner, adapted.model))

    def read(self, adapted: AdaptedModel, name: str, source: Source, config: Any) -> reading.Saved | None:
        is_pipeline = isinstance(adapted.model, Components)
        has_peft_config = config is not None and not (isinstance(config, Mapping) and _INTO_SECOND in config)
        if has_peft_config or not by_prefix(adapted.model) or source == "":
            return None
        denoiser = SECOND_DENOISER if config and config[_INTO_SECOND] else None
        if isinstance(source, Mapping):
            return conversion.converted(
                adapted, sources.AdapterFile(f"state dict of {name!r}", source, {}, denoiser)
            )
        if not isinstance(source, (str, os.PathLike)):
            return None
        if (file := sources.read(source, prefers_peft=not is_pipeline)) is not None:
            second = denoiser or file.denoiser if is_pipeline else None
            return conversion.converted(adapted, file._replace(denoiser=second))
        return _for_component(adapted.model, reading.read(source), denoiser) if is_pipeline else None

    def save(self, adapted: AdaptedModel, name: str, folder: str | os.PathLike[str]) -> bool:
        """A denoiser that has the pool by itself gets PEFT's files too."""
        if not by_prefix(adapted.model):
            return False
        file, is_pipeline = saving.file_in(folder), isinstance(adapted.model, Components)
        try:
            saving.write(file, saving.content_of(adapted, name))
        except saving.NotForDiffusers as error:
            if is_pipeline:
                raise
            warnings.warn(f"only PEFT's files are saved: {error}", stacklevel=4)
            file.unlink(missing_ok=True)
        return is_pipeline


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    """diffusers' models in a module, without those that they hold."""
    if isinstance(module, diffusers.ModelMixin):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _for_component(model: nn.Module, saved: reading.Saved, denoiser: str | None) -> reading.Saved:
    """PEFT saves a folder for one model. That is the denoiser if it has the keys' modules."""
    name, present = denoiser or denoiser_prefix(model), by_prefix(model)
    tensors = {str(key).removeprefix(keys.PREFIX): tensor for key, tensor in saved.tensors.items()}
    children = dict(present[name][1].named_children()) if name in present else {}
    if not all(key.partition(".")[0] in children for key in tensors):
        return saved
    return conversion.joined(
        model, {name: (tensors, parse(saved.fields, saved.config_name))}, saved.tensors_name
    )
