"""Chooses the layers that `attach` adapts."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection

from torch import Tensor, nn

from lora_ops.pool.layers.base import AdaptedLayer
from lora_ops.pool.layers.convolution import CONVOLUTIONS
from lora_ops.pool.layers.kinds import layer_at
from lora_ops.pool.layers.obstacles import Obstacle
from lora_ops.pool.peft.patterns import Pattern, targets_budget

ALL_LINEAR = "all-linear"


def select(model: nn.Module, targets: str | Collection[str] | None, max_rank: int) -> list[AdaptedLayer]:
    """The layers that `targets` names; for None, all that can be adapted."""
    paths = [path for path, _ in model.named_modules() if path]
    layers: dict[str, AdaptedLayer] = {}
    if targets == ALL_LINEAR:
        paths = [path for path in paths if is_inner_linear(model, model.get_submodule(path))]
    if targets is None or targets == ALL_LINEAR:
        left_out: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            try:
                layers[path] = layer_at(model, path, max_rank)
            except Obstacle as reason:
                if _has_matrix(model.get_submodule(path)):
                    left_out[str(reason)].append(path)
        listing = "".join(f"\n  {_abridged(group)}: {reason}" for reason, group in left_out.items())
        if not layers:
            raise ValueError(f"{type(model).__name__} contains no layer that can be adapted{listing}")
        if left_out:
            warnings.warn(
                f"attach left out these layers; give targets to silence this:{listing}", stacklevel=3
            )
        return list(layers.values())
    for path, target in matching(paths, targets, "module of the model").items():
        try:
            layers[path] = layer_at(model, path, max_rank)
        except Obstacle as reason:
            raise ValueError(f"target {target!r} cannot be adapted at {path}: {reason}") from None
    return list(layers.values())


def is_inner_linear(model: nn.Module, module: nn.Module) -> bool:
    """PEFT's "all-linear" leaves out the embeddings, the head and convolutions."""
    return not (
        isinstance(module, (nn.Embedding, *CONVOLUTIONS))
        or module is getattr(model, "get_output_embeddings", lambda: None)()
    )


def _has_matrix(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    is_matrix = isinstance(weight, Tensor) and (nn.parameter.is_lazy(weight) or weight.dim() > 1)
    # A wrapper around a linear layer, as sentence-transformers' `Dense` is, only repeats that layer's sizes.
    is_linear = hasattr(module, "in_features") and not any(map(_has_matrix, module.children()))
    return is_matrix or is_linear or hasattr(module, "_apply_gate")


def _abridged(paths: Collection[str]) -> str:
    """Paths that differ only in their numbers stand as one, with a star and a count."""
    groups: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        groups[re.sub(r"\b\d+\b", "*", path)].append(path)
    return ", ".join(
        f"{name} ({len(group)})" if len(group) > 1 else group[0] for name, group in groups.items()
    )


def matching(paths: Collection[str], targets: str | Collection[str], what: str) -> dict[str, str]:
    """The paths that the targets name, in their own order, and the target that names each."""
    found: dict[str, str] = {}
    for target, pattern in _patterns(targets).items():
        matches = dict.fromkeys(filter(pattern.fullmatch, paths), target)
        if not matches:
            hint = ": a string must match whole paths, and a list takes tails" * isinstance(targets, str)
            raise ValueError(f"target {target!r} matches no {what}{hint}")
        found |= matches
    return {path: found[path] for path in paths if path in found}


def _patterns(targets: str | Collection[str]) -> dict[str, Pattern | re.Pattern[str]]:
    """As in PEFT, a string is a regular expression for whole paths, and a list holds paths or their tails."""
    if isinstance(targets, str):
        return {targets: Pattern("targets", targets, targets_budget())}
    if not isinstance(targets, Collection) or not all(isinstance(target, str) for target in targets):
        raise TypeError(f"targets must be None, a string or a list of strings, got {targets!r}")
    if not targets:
        raise ValueError("targets is empty: name at least one layer, or pass None for all")
    return {target: re.compile(rf"(?:.*\.)?{re.escape(target)}") for target in targets}
