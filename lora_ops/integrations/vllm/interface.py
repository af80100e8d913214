"""Recognises vLLM's classes and methods, and refuses those whose interface is not the one that we know."""

import functools
import inspect
from typing import Any

from lora_ops.integrations.engine.check import require_known_parameters


def class_name(value: object) -> str:
    """Returns the name of a value's class. Unless the class is vLLM's, the name includes its module."""
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith("vllm.") else f"{kind.__module__}.{kind.__name__}"


def require_same_parameters(theirs: type, ours: type, *methods: str) -> None:
    """Raises `Unsupported` if one of vLLM's methods has a parameter that ours would not understand."""
    for method in methods:
        require_known_parameters(theirs, method, inspect.signature(getattr(ours, method)).parameters)


@functools.cache
def with_mixin(mixin: type, kind: type) -> Any:
    """Returns a subclass of one of vLLM's classes. It keeps the name, by which vLLM tells some apart."""
    require_same_parameters(
        kind,
        mixin,
        *(name for name in ("apply", "forward", "set_lora", "reset_lora") if hasattr(mixin, name)),
    )
    # Registered here under a name of its own, so that pickle finds it for vLLM's compile cache.
    unique = f"{mixin.__name__}_{kind.__name__}"
    globals()[unique] = type(kind.__name__, (mixin, kind), {"__module__": __name__, "__qualname__": unique})
    return globals()[unique]
