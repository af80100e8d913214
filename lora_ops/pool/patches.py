"""Puts our methods in the place of an object's own, and takes them away again."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

# Set on every object with attributes that a pool stands in for. It holds a `_Patch` for each.
_PATCHED = "_lora_ops_patched"


class _Patch(NamedTuple):
    earlier: object | None  # the instance's own value before ours, if it had one
    ours: object
    steps: tuple[Callable[[], None], ...]  # in order, they put ours over whatever the attribute is then


def has_pool(model: nn.Module) -> bool:
    return any(_PATCHED in vars(module) for module in model.modules())


def patch(owner: object, name: str, value: object, again: Callable[[], None] | None = None) -> None:
    """Sets an attribute on one instance, until `restore`. `again` repeats that for `keeping_forwards`."""
    patched = vars(owner).setdefault(_PATCHED, {})
    earlier, _, steps = patched.get(name, (vars(owner).get(name), None, ()))
    patched[name] = _Patch(earlier, value, steps if again is None else (*steps, again))
    vars(owner)[name] = value


@contextmanager
def keeping_forwards(model: nn.Module) -> Iterator[None]:
    """For a block that may rebind forwards to equivalent ones: ours then stand in for the new ones."""
    modules = [module for module in model.modules() if "forward" in vars(module).get(_PATCHED, ())]
    before = [vars(module).get("forward") for module in modules]
    try:
        yield
    finally:
        for module, forward in zip(modules, before, strict=True):
            if vars(module).get("forward") is not forward:
                for step in vars(module)[_PATCHED].pop("forward").steps:
                    step()


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the instance has a forward that may compute something else than its class's does.

    accelerate's only moves tensors, and one from the Hub's `kernels` is a quicker form of the class's.
    """
    return "forward" in vars(module) and vars(module).keys().isdisjoint(("_hf_hook", "_kernel_repo"))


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
    return not any(value is attributes[_PATCHED]["forward"].ours for value in kept)


def wrap(owner: object, name: str, around: Callable[..., Any], selection: object, context: object) -> None:
    """Has `around(selection, method, context, *args, **kwargs)` stand in for a method, if there is one."""
    if (method := getattr(owner, name, None)) is not None:
        # A partial follows its model into a deep copy. `generate` reads the signature to see what to pass.
        wrapped = functools.partial(around, selection, method, context)
        again = functools.partial(wrap, owner, name, around, selection, context)
        patch(owner, name, functools.update_wrapper(wrapped, method, updated=()), again)


def surround(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Has `around(method, *args, **kwargs)` stand in for a method that must exist, for the object's life."""
    setattr(owner, name, functools.partial(around, getattr(owner, name)))


def restore(owner: object) -> None:
    """Undoes every `patch` and `wrap` of one instance."""
    if has_lost_forward(owner):  # The earlier one would call a hook that is gone.
        del vars(owner)[_PATCHED]["forward"]
    for name, (earlier, _, _) in vars(owner).pop(_PATCHED, {}).items():
        vars(owner).pop(name, None)
        if earlier is not None:
            vars(owner)[name] = earlier
