"""The modules and parameters that a config selects. PEFT ignores a file's A and B for any others."""

import reprlib
from collections.abc import Collection, Sequence
from typing import Any

from lora_ops.pool.peft.patterns import Pattern, targets_budget


def names(field: str, value: object) -> frozenset[str]:
    if value is None:
        return frozenset()
    if not isinstance(value, (list, tuple, set)) or not all(isinstance(name, str) for name in value):
        raise ValueError(f"{field} must be a list of names, got {reprlib.repr(value)}")
    return frozenset(value)


def is_named(paths: Sequence[str], among: Collection[str]) -> bool:
    """Whether any of the paths, or its tail after a dot, is among the names."""
    return any(path.split(".", steps)[-1] in among for path in paths for steps in range(path.count(".") + 1))


class _Modules:
    """A field that is a regular expression for whole paths, or a list of paths and tails."""

    def __init__(self, field: str, value: object) -> None:
        self.pattern = Pattern(field, value, targets_budget()) if value and isinstance(value, str) else None
        self.names = frozenset() if isinstance(value, str) else names(field, value)

    def matches(self, paths: Sequence[str]) -> bool:
        return any(map(self.pattern.fullmatch, paths)) if self.pattern else is_named(paths, self.names)


class Targets:
    """Each method takes the spellings of one path: the file's and the model's."""

    def __init__(self, fields: dict[str, Any]) -> None:
        """Takes its own fields out of `fields`."""
        modules = fields.pop("target_modules", None)
        self._is_all_linear = isinstance(modules, str) and modules.lower() == "all-linear"
        self._modules = _Modules("target_modules", modules)
        self._excluded = _Modules("exclude_modules", fields.pop("exclude_modules", None))
        self._parameters = names("target_parameters", fields.pop("target_parameters", None))
        # PEFT writes its defaults into the configs that it saves, so this one was written by hand.
        self._is_open = not modules and not self._parameters
        self._layers = _layers(fields.pop("layers_to_transform", None))
        patterns, budget = fields.pop("layers_pattern", None) or None, targets_budget()
        patterns = [patterns] if isinstance(patterns, str) else patterns
        names("layers_pattern", patterns)
        self._layer_patterns = [
            Pattern("layers_pattern", pattern, budget, before=r"(?:.*?\.)??", after=r"\.(?P<layer>\d+)\..*")
            for pattern in patterns or [r"[^.]*\.[^.]*"]
        ]

    def has_parameter(self, paths: Sequence[str], name: str) -> bool:
        return bool(self._parameters) and is_named([f"{path}.{name}" for path in paths], self._parameters)

    def has_parameter_of(self, paths: Sequence[str], module: object) -> bool:
        """Whether `target_parameters` names any weight of the module at these paths."""
        tails = {name.rpartition(".")[2] for name in self._parameters}
        return any(hasattr(module, tail) and self.has_parameter(paths, tail) for tail in tails)

    def has_module(self, paths: Sequence[str], is_inner_linear: bool = True) -> bool:
        """`is_inner_linear` is false for the embeddings and the head, which "all-linear" leaves out."""
        if self._excluded.matches(paths):
            return False
        if self._is_all_linear:
            return is_inner_linear
        if not (self._is_open or self._modules.matches(paths)):
            return False
        if not self._layers or self._modules.pattern or self._modules.names.intersection(paths):
            return True
        return any(self._layer_of(path) in self._layers for path in paths)

    def names_any(self, modules: Collection[str]) -> bool:
        """Whether `target_modules` spells out one of these last steps."""
        last_steps = {name.rpartition(".")[2] for name in self._modules.names}
        return self._modules.matches([*modules]) or not last_steps.isdisjoint(modules)

    def _layer_of(self, path: str) -> int | None:
        found = (pattern.fullmatch(path) for pattern in self._layer_patterns)
        return next((int(match["layer"]) for match in found if match), None)


def _layers(value: object) -> frozenset[int]:
    layers = [] if value is None else [value] if isinstance(value, int) else value
    if not isinstance(layers, (list, tuple, range)) or not all(isinstance(layer, int) for layer in layers):
        raise ValueError(f"layers_to_transform must be a layer's index or a list, got {reprlib.repr(value)}")
    return frozenset(layers)
