"""Gives each text its own adapter, though sentence-transformers sorts the texts and splits them up."""

import functools
import sys
import traceback
from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from lora_ops.integrations import callers
from lora_ops.pool.calls import Method
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.families import Family
from lora_ops.pool.model import AdaptedModel

# The method of each class that sorts. Others, such as `encode_query` and `rank`, call it.
_METHODS = {
    "SentenceTransformer": "encode",
    "SparseEncoder": "encode",
    "MultiVectorEncoder": "encode",
    "CrossEncoder": "predict",
}
_UNKNOWN_ORDER = (
    "the pool cannot follow how this release or subclass of sentence-transformers batches its inputs: "
    "use a single name, or the classes of sentence-transformers 6"
)
_TAKEN_EARLY = (
    "this method was taken from the model before attach, so the pool cannot follow how it sorts its inputs: "
    "take it from the model again"
)


class SentenceTransformers(Family):
    """Serves a pool on an embedder, and one on a transformer that an embedder holds or may come to hold."""

    def install(self, adapted: AdaptedModel) -> None:
        callers.watch_for(adapted, _install)


def _install() -> None:
    library = sys.modules.get("sentence_transformers")
    for name, method in _METHODS.items() if library else ():
        if (kind := getattr(library, name, None)) is not None:
            _install_in(kind, method)


@functools.cache
def _install_in(kind: type, method: str) -> None:
    callers.stand_in_below(kind, {method: _encode})  # A subclass may sort in its own way.
    callers.stand_in(kind, "rank", _rank)
    callers.stand_in(kind, "preprocess", _preprocess)
    callers.stand_in(kind, "_multi_process", _refuse_processes)


class _Inputs(list[Any]):
    """The inputs of one call. They note the order in which the library takes them out, once it has sorted."""

    def __init__(self, inputs: Sequence[Any], selections: Sequence[Selection]) -> None:
        super().__init__(inputs)
        self._entries = {selection: selection.local.state.table.choice.entries for selection in selections}
        self._order: deque[int] = deque()
        self.served = 0

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, np.integer):  # Only `argsort` gives it such an index.
            self._order.append(int(index))
        return super().__getitem__(index)

    def begin_batch(self, batch: Sequence[Any]) -> None:
        """Has the running call go on with the adapters of the next inputs, which must be these."""
        positions = [self._order.popleft() for _ in batch if self._order]
        if [id(self[position]) for position in positions] != list(map(id, batch)):
            raise RuntimeError(_UNKNOWN_ORDER)
        for selection, entries in self._entries.items():
            selection.repeat(1, entries[positions])
        self.served += len(batch)


_RUNNING: ContextVar[_Inputs | None] = ContextVar("lora_ops_inputs", default=None)


def _encode(method: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `encode` and `predict`. All of their batches are one call of the pool."""
    # "sentences" is the name that earlier releases had.
    inputs = args[0] if args else kwargs.get("inputs", kwargs.get("sentences"))
    if isinstance(inputs, _Inputs):  # A subclass has passed them on.
        return method(model, *args, **kwargs)
    asked = callers.take_requests(callers.selections_in(model), kwargs)
    requests = {selection: request.simplified() for selection, request in asked.items()}
    call = functools.partial(method, model, *args, **kwargs)
    if any(not request.is_single for request in asked.values()):
        if inputs is None or not hasattr(model, "is_singular_input"):
            raise RuntimeError(_UNKNOWN_ORDER)
        for request in asked.values():
            request.check_inputs(1 if model.is_singular_input(inputs) else len(inputs), method.__name__)
        if listed := [selection for selection, request in requests.items() if not request.is_single]:
            options = {name: kwargs[name] for name in kwargs.keys() - {"inputs", "sentences"}}
            items = inputs.tolist() if isinstance(inputs, np.ndarray) else inputs
            call = functools.partial(_in_batches, method, model, items, listed, args[1:], options)
    return callers.run(call, requests)


def _rank(method: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Lets `rank` take `adapter_names`, which it would not pass on to `predict`."""
    requests = callers.take_requests(callers.selections_in(model), kwargs)
    return callers.run(functools.partial(method, model, *args, **kwargs), requests)


def _in_batches(
    method: Method, model: Any, items: Sequence[Any], selections: Sequence[Selection], args: Any, kwargs: Any
) -> Any:
    inputs = _Inputs(items, selections)
    token = _RUNNING.set(inputs)
    try:
        result = method(model, inputs, *args, **kwargs)
    finally:
        _RUNNING.reset(token)
    if inputs.served != len(inputs):
        raise RuntimeError(_UNKNOWN_ORDER)
    return result


def _preprocess(method: Method, model: Any, /, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """The library calls this with each batch of inputs, just before it runs the model on them."""
    selections = callers.selections_in(model)
    if selections and (running := _RUNNING.get()) is not None:
        running.begin_batch(inputs)
    elif selections and _is_sorting() and any(not selection.request().is_single for selection in selections):
        raise RuntimeError(_TAKEN_EARLY)
    return method(model, inputs, *args, **kwargs)


def _is_sorting() -> bool:
    """Whether one of the library's methods that sort is running, and not a user's own loop over batches."""
    return any(
        frame.f_code.co_name in _METHODS.values()
        and frame.f_globals.get("__name__", "").startswith("sentence_transformers.")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _refuse_processes(method: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(selection.request().distinct_names() for selection in callers.selections_in(model)):
        raise ValueError(
            "other processes do not have the pool's adapters: encode without pool= or a list of devices"
        )
    return method(model, *args, **kwargs)
