"""Chooses the layers to adapt, and says why the others cannot be."""

import re
from collections.abc import Collection
from typing import cast

from torch import Tensor, nn

from fake_impls import checks


def obstacle(model: nn.Module, path: str) -> str | None:
    """Why the module at `path` cannot be adapted, or None if it can."""
    module = model.get_submodule(path)
    kind = type(module).__name__
    if "experts" in path.split("."):
        return "experts are not supported"
    if not isinstance(module, nn.Linear):
        return f"only nn.Linear is supported, not {kind}"
    if type(module).forward is not nn.Linear.forward:
        return f"{kind} has a forward of its own"
    if "forward" in vars(module):
        return "its forward has been replaced, as by accelerate's hooks"
    if isinstance(model.get_submodule(path.rpartition(".")[0]), nn.MultiheadAttention):
        return "nn.MultiheadAttention reads its weight without calling it"
    weight = module.weight
    if type(weight) not in (nn.Parameter, Tensor):
        return f"its weight is a {type(weight).__name__}, not a plain tensor"
    if weight.dtype not in checks.FLOAT_DTYPES:
        return f"its weight is {weight.dtype}, not float16, bfloat16 or float32"
    if weight.is_meta:
        return "its weight is on the meta device"
    return None


def select(model: nn.Module, targets: str | Collection[str] | None) -> dict[str, nn.Linear]:
    """The layers that `targets` names, by path; for None, all that can be adapted."""
    obstacles = {path: obstacle(model, path) for path, _ in model.named_modules() if path}
    if targets is None:
        paths = [path for path, reason in obstacles.items() if reason is None]
        if not paths:
            raise ValueError(
                f"{type(model).__name__} contains no plain nn.Linear in float16, bfloat16 or float32 to adapt"
            )
    else:
        paths = []
        for target, pattern in _patterns(targets).items():
            matches = [path for path in obstacles if pattern.fullmatch(path)]
            if not matches:
                raise ValueError(f"target {target!r} matches no module of the model")
            for path in matches:
                if obstacles[path]:
                    raise ValueError(f"target {target!r} cannot be adapted at {path}: {obstacles[path]}")
            paths += matches
    return {path: cast(nn.Linear, model.get_submodule(path)) for path in paths}


def _patterns(targets: str | Collection[str]) -> dict[str, re.Pattern[str]]:
    """As in PEFT, a string is a regular expression for whole paths, and a list holds paths or their tails."""
    if targets == "all-linear":
        raise ValueError("targets='all-linear' is not supported: targets=None adapts every linear layer")
    if isinstance(targets, str):
        try:
            return {targets: re.compile(targets)}
        except re.error as error:
            raise ValueError(f"targets {targets!r} is no regular expression: {error}") from None
    if not isinstance(targets, Collection) or not all(isinstance(target, str) for target in targets):
        raise TypeError(f"targets must be None, a string or a list of strings, got {targets!r}")
    if not targets:
        raise ValueError("targets is empty: name at least one layer, or pass None for all")
    return {target: re.compile(rf"(?:.*\.)?{re.escape(target)}") for target in targets}
