"""For libraries whose objects hold a model, and batch the user's inputs before it sees them.

A model does not know what holds it, and may get its pool before that object exists. So such a caller's
class gets the stand-ins, and they look for a pool in each instance. Without one they change nothing. They
refer to no pool, and stay after `detach`, since other pools and deep copies of this one still need them.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from lora_ops.pool import patches
from lora_ops.pool.calls import Method, request_of
from lora_ops.pool.choice.request import Request
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.model import AdaptedModel

_SELECTION = "_lora_ops_selection"
_STANDS_IN_BELOW = "_lora_ops_stands_in_below"


def mark(adapted: AdaptedModel) -> None:
    """Lets `selections_in` find this pool from its model, and from any Hugging Face model within that."""
    for module in adapted.model.modules():
        if module is adapted.model or hasattr(module, "save_pretrained"):
            patches.patch(module, _SELECTION, adapted.selection)


def watch_for(adapted: AdaptedModel, install: Callable[[], None]) -> None:
    """Marks the pool's model, and calls `install` now and as each of its blocks and calls begins.

    By then the user has imported the caller's library, which may be slow to import, or absent.
    """
    mark(adapted)
    adapted.selection.checks.append(lambda _: install())
    install()


def selections_in(model: object) -> list[Selection]:
    """Returns the selection of each pool that is attached to a model, or to a part of it."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return list(dict.fromkeys(vars(module)[_SELECTION] for module in modules if _SELECTION in vars(module)))


def stand_in(owner: type, name: str, around: Method) -> None:
    """Has `around(method, instance, *args, **kwargs)` stand in for a class's method, if it does not yet."""
    method = inspect.getattr_static(owner, name, None)
    if inspect.isfunction(method) and getattr(method, "lora_ops_stand_in", None) is not around:

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return around(method, *args, **kwargs)

        wrapped.lora_ops_stand_in = around  # type: ignore[attr-defined]
        setattr(owner, name, wrapped)


def stand_in_below(base: Any, stand_ins: Mapping[str, Method]) -> None:
    """Calls `stand_in` for a class and for all of its subclasses, also those that are defined later."""

    def install(kind: Any) -> None:
        for name, around in stand_ins.items():
            stand_in(kind, name, around)
        subclasses: list[type] = kind.__subclasses__()
        for subclass in subclasses:
            install(subclass)

    def init_subclass(kind: Any, /, **options: Any) -> None:
        (earlier.__get__(None, kind) if earlier else super(base, kind).__init_subclass__)(**options)
        install(kind)

    if _STANDS_IN_BELOW not in vars(base):
        earlier = vars(base).get("__init_subclass__")
        base.__init_subclass__ = classmethod(init_subclass)
        install(base)
        setattr(base, _STANDS_IN_BELOW, True)


def take_requests(selections: Sequence[Selection], kwargs: dict[str, Any]) -> dict[Selection, Request]:
    """Returns what each pool is asked for: by `adapter_names`, which it takes out, or else by its block."""
    named = request_of(kwargs.pop("adapter_names", None)) if selections else None
    return {selection: named or selection.request() for selection in selections}


def run(function: Callable[[], Any], requests: Mapping[Selection, Request | None]) -> Any:
    """Runs a function as one call of each of these pools. None stands for the running block's request."""
    for selection, request in requests.items():
        function = functools.partial(selection.run, function, request)
    return function()


def run_following(selection: Selection, request: Request, function: Callable[[], Any]) -> Any:
    """Runs a function with another request for the adapters of the running call or block, as it has them."""

    def following() -> Any:
        selection.follow(request)
        return function()

    return selection.run(following)
