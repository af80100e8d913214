"""Puts our methods in the place of an object's own, and takes them away again."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

# Set on every object with attributes that a pool stands in for: their earlier values, or None.
_PATCHED = "_lora_ops_patched"


def has_pool(model: nn.Module) -> bool:
    return any(_PATCHED in vars(module) for module in model.modules())


def patch(owner: object, name: str, value: object) -> None:
    """Sets an attribute on one instance, until `restore`."""
    vars(owner).setdefault(_PATCHED, {}).setdefault(name, vars(owner).get(name))
    vars(owner)[name] = value


def wrap(owner: object, name: str, around: Callable[..., Any], selection: object, context: object) -> None:
    """Has `around(selection, method, context, *args, **kwargs)` stand in for a method, if there is one."""
    if (method := getattr(owner, name, None)) is not None:
        # A partial follows its model into a deep copy. `generate` reads the signature to see what to pass.
        wrapped = functools.partial(around, selection, method, context)
        patch(owner, name, functools.update_wrapper(wrapped, method, updated=()))


def surround(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Has `around(method, *args, **kwargs)` stand in for a method that must exist, for the object's life."""
    setattr(owner, name, functools.partial(around, getattr(owner, name)))


def restore(owner: object) -> None:
    """Undoes every `patch` and `wrap` of one instance."""
    for name, earlier in vars(owner).pop(_PATCHED, {}).items():
        vars(owner).pop(name, None)
        if earlier is not None:
            vars(owner)[name] = earlier
