"""transformers' continuous batching shares cached prefixes among requests, whatever their adapters.

It also orders the sequences as it likes. So a manager serves one adapter, for as long as its cache lives.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from lora_ops.pool import torch_internals
from lora_ops.pool.choice.choice import Choice
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.families import Family
from lora_ops.pool.model import AdaptedModel

_ONE_ADAPTER = "continuous batching serves one adapter at a time"
# The adapter whose results the manager's cache holds.
_CACHED: WeakKeyDictionary[Selection, object] = WeakKeyDictionary()
_REQUESTS: WeakKeyDictionary[Selection, Any] = WeakKeyDictionary()


class ContinuousBatching(Family):
    def install(self, adapted: AdaptedModel) -> None:
        torch_internals.skip_frames(_forward)
        for module in adapted.model.modules():
            if hasattr(module, "main_input_name"):
                adapted.wrap(module, "forward", _forward, module)
                adapted.wrap(module, "generate_batch", generate_batch, module)
                adapted.wrap(module, "init_continuous_batching", init_continuous_batching, module)


def _forward(
    selection: Selection, method: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if type(kwargs.get("cache")).__name__ != "PagedAttentionCache" or selection.local.state.choice:
        return method(*args, **kwargs)
    return selection.run(functools.partial(method, *args, **kwargs), _REQUESTS.get(selection))


def generate_batch(
    selection: Selection, method: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """It would log our errors and go on, so they are raised before it starts."""
    if "adapter_names" in kwargs:
        raise ValueError(f"{_ONE_ADAPTER}: name it with pool.use, not with adapter_names")

    def call() -> Any:
        if _CACHED.get(selection) not in (None, _adapter_of(selection.local.state.table.choice)):
            model.destroy_cached_continuous_batching_manager()
        return method(*args, **kwargs)

    return selection.run(call)


def init_continuous_batching(
    selection: Selection, method: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    manager = method(*args, **kwargs)
    if "add_request" not in vars(manager):
        _CACHED[selection] = None
        manager.add_request = functools.partial(_add_request, selection, manager, manager.add_request)
    return manager


def check_forward(selection: Selection, choice: Choice) -> None:
    """In the manager's thread, which follows the open block."""
    if _CACHED.get(selection) not in (None, _adapter_of(choice)):
        raise RuntimeError(f"{_ONE_ADAPTER}, and it was changed or its pool.use ended during a request")


def _add_request(
    selection: Selection, manager: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    adapter = selection.run(lambda: _adapter_of(selection.local.state.table.choice))
    is_shared = getattr(getattr(manager, "continuous_batching_config", None), "allow_block_sharing", True)
    if is_shared and _CACHED.get(selection) not in (None, adapter):
        raise ValueError(f"{_ONE_ADAPTER}, and this manager's cache has another's prefixes: make a new one")
    _CACHED[selection], _REQUESTS[selection] = adapter, selection.request()
    return method(*args, **kwargs)


def _adapter_of(choice: Choice) -> tuple[object, ...]:
    """Equal for choices that compute the same."""
    if choice.has_index or not choice.is_single:
        raise ValueError(f"{_ONE_ADAPTER}: give pool.use a single name")
    strengths = None if choice.blends is None else choice.blends[0, 1].tolist()
    return strengths, *((page.source, page.version) for page in choice.pages)
