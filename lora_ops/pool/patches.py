"""Puts our methods in the place of an object's own, and takes them away again."""

import functools
import gc
from collections.abc import Callable
from typing import Any

from torch import nn

# Set on every object with attributes that a pool stands in for: each one's earlier value or None, and ours.
_PATCHED = "_lora_ops_patched"


def has_pool(model: nn.Module) -> bool:
    return any(_PATCHED in vars(module) for module in model.modules())


def patch(owner: object, name: str, value: object) -> None:
    """Sets an attribute on one instance, until `restore`."""
    patched = vars(owner).setdefault(_PATCHED, {})
    patched[name] = patched[name][0] if name in patched else vars(owner).get(name), value
    vars(owner)[name] = value


def accelerate_hook(module: nn.Module) -> object | None:
    return getattr(module, "_hf_hook", None)


def has_lost_forward(module: object) -> bool:
    """Whether a method of the module has taken the place of our `forward`, and cannot be calling it.

    accelerate does that as it removes or replaces a hook that is older than ours. So does `kernelize`.
    """
    attributes = vars(module)
    if "forward" not in attributes.get(_PATCHED, ()):
        return False
    forward = attributes.get("forward")
    if "_hf_hook" in attributes and isinstance(forward, functools.partial) and forward.args == (module,):
        forward = attributes.get("_old_forward")
    if forward is not None and getattr(forward, "__self__", None) is not module:
        return False
    # A wrapper keeps what it wraps, on the module or in its closure.
    kept = [*attributes.values(), *gc.get_referents(*(getattr(forward, "__closure__", None) or ()))]
    return not any(value is attributes[_PATCHED]["forward"][1] for value in kept)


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
    if has_lost_forward(owner):  # The earlier one would call a hook that is gone.
        del vars(owner)[_PATCHED]["forward"]
    for name, (earlier, _) in vars(owner).pop(_PATCHED, {}).items():
        vars(owner).pop(name, None)
        if earlier is not None:
            vars(owner)[name] = earlier
