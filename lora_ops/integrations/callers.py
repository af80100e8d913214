"""For libraries whose objects hold a model, and batch the user's inputs before it sees them.

A model does not know what holds it, and may get its pool before that object exists. So such a caller's
class gets the stand-ins, and they look for a pool in each instance. Without one they change nothing.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from lora_ops.pool import patches
from lora_ops.pool.choice.choice import Choice
from lora_ops.pool.choice.request import Request
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.model import AdaptedModel

_SELECTION = "_lora_ops_selection"


def mark(adapted: AdaptedModel) -> None:
    """Lets `selections_in` find this pool from its model, and from any Hugging Face model within that."""
    for module in adapted.model.modules():
        if module is adapted.model or hasattr(module, "save_pretrained"):
            patches.patch(module, _SELECTION, adapted.selection)


def watch_for(adapted: AdaptedModel, install: Callable[[Choice], None]) -> None:
    """Marks the pool's model, and calls `install` as each of its blocks and calls begins.

    By then the user has imported the caller's library, which may be slow to import, or absent.
    """
    mark(adapted)
    adapted.selection.checks.append(install)
    install(Choice())


def selections_in(model: object) -> list[Selection]:
    """Those of the pools that are attached to a model, or to parts of it."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return list(dict.fromkeys(vars(module)[_SELECTION] for module in modules if _SELECTION in vars(module)))


def stand_in(owner: type, name: str, around: Callable[..., Any]) -> None:
    """Has `around(method, instance, *args, **kwargs)` stand in for a class's method, if it does not yet."""
    method = getattr(owner, name, None)
    if method is not None and getattr(method, "lora_ops_stand_in", None) is not around:

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return around(method, *args, **kwargs)

        wrapped.lora_ops_stand_in = around  # type: ignore[attr-defined]
        setattr(owner, name, wrapped)


def run(function: Callable[[], Any], requests: Mapping[Selection, Request]) -> Any:
    """Runs a function as one call of each of these pools."""
    for selection, request in requests.items():
        function = functools.partial(selection.run, function, request)
    return function()
