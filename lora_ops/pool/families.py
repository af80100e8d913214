"""The registry of libraries whose models, callers or files the pool must be told about.

A library's integration lives under `lora_ops.integrations`, and is imported only when `attach` meets one of
its classes.
"""

import os
import pkgutil
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lora_ops.pool.files.reading import Saved
from lora_ops.pool.model import AdaptedModel

Source = str | os.PathLike[str] | Mapping[str, Tensor]

# A top-level package, and a `Family` for it. They are installed in this order, so later ones wrap earlier.
FAMILIES = (
    ("transformers", "lora_ops.integrations.transformers.family:Transformers"),
    ("transformers", "lora_ops.integrations.transformers.continuous_batching.manager:ContinuousBatching"),
    ("transformers", "lora_ops.integrations.transformers.pipelines:Pipelines"),
    # The pool may be attached to just the transformer of an embedder.
    ("transformers", "lora_ops.integrations.sentence_transformers:SentenceTransformers"),
    ("sentence_transformers", "lora_ops.integrations.sentence_transformers:SentenceTransformers"),
    ("diffusers", "lora_ops.integrations.diffusers.family:Diffusers"),
    # The pool may be attached to just a text encoder.
    ("transformers", "lora_ops.integrations.diffusers.pipelines:Pipelines"),
    ("diffusers", "lora_ops.integrations.diffusers.pipelines:Pipelines"),
)


class Family:
    """What one library adds to a pool. Each pool has its own instance, and each method may be left out."""

    def model_of(self, owner: Any) -> nn.Module | None:
        """The module to adapt, if `attach` was given something else of this library, such as a pipeline."""
        return None

    def prepare(self, model: nn.Module) -> None:
        """Runs before the layers are chosen. It may refuse the model."""

    def install(self, adapted: AdaptedModel) -> None:
        """Puts stand-ins in place, with `adapted.start_passes_at` and `adapted.wrap`, until `detach`."""

    def read(self, adapted: AdaptedModel, name: str, source: Source, config: Any) -> Saved | None:
        """An adapter in this library's format, under PEFT's keys. None leaves the source to the pool."""
        return None

    def save(self, adapted: AdaptedModel, name: str, folder: str | os.PathLike[str]) -> bool:
        """Writes an adapter in this library's format. False leaves that to the pool."""
        return False


def model_and_families(owner: object) -> tuple[nn.Module, list[Family]]:
    """The module to adapt for what `attach` was given, and a new instance of each family that it needs."""
    families = {name: pkgutil.resolve_name(name)() for name in _names_for([owner])}
    model = owner
    if not isinstance(model, nn.Module):
        model = next((found for f in families.values() if (found := f.model_of(owner)) is not None), None)
    if model is None:
        raise TypeError(f"model must be an nn.Module, got {type(owner).__name__}")
    names = _names_for([owner, *model.modules()])
    return model, [families.get(name) or pkgutil.resolve_name(name)() for name in names]


def _names_for(objects: list[object]) -> list[str]:
    classes = {base for kind in set(map(type, objects)) for base in kind.__mro__}
    packages = {kind.__module__.partition(".")[0] for kind in classes}
    return list(dict.fromkeys(name for package, name in FAMILIES if package in packages))
