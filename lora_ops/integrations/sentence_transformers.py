"""Gives each text its own adapter, though sentence-transformers sorts the texts and splits them up."""

import functools
import sys
from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from lora_ops.integrations import callers
from lora_ops.pool.calls import Method, request_of
from lora_ops.pool.choice.choice import Choice
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.families import Family
from lora_ops.pool.model import AdaptedModel

# Their other methods, such as `encode_query` and `rank`, call these.
_METHODS = {
    "SentenceTransformer": "encode",
    "SparseEncoder": "encode",
    "MultiVectorEncoder": "encode",
    "CrossEncoder": "predict",
}
_UNKNOWN_ORDER = (
    "the pool cannot follow how this release or subclass of sentence-transformers batches its inputs: "
    "use a single name, or sentence-transformers 6"
)


class SentenceTransformers(Family):
    def install(self, adapted: AdaptedModel) -> None:
        callers.watch_for(adapted, _install)


def _install(_: Choice) -> None:
    library = sys.modules.get("sentence_transformers")
    for name, method in _METHODS.items() if library else ():
        if (kind := getattr(library, name, None)) is not None:
            callers.stand_in(kind, method, _encode)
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
    selections = callers.selections_in(model)
    # "sentences" is the name that earlier releases had.
    inputs = args[0] if args else kwargs.get("inputs", kwargs.get("sentences"))
    if not selections or inputs is None or isinstance(inputs, _Inputs):
        return method(model, *args, **kwargs)
    named = request_of(kwargs.pop("adapter_names", None))
    requests = {selection: named or selection.request() for selection in selections}
    call = functools.partial(method, model, *args, **kwargs)
    if listed := [selection for selection, request in requests.items() if not request.is_single]:
        if not hasattr(model, "is_singular_input"):
            raise RuntimeError(_UNKNOWN_ORDER)
        is_one = model.is_singular_input(inputs)
        for request in requests.values():
            request.check_inputs(1 if is_one else len(inputs), method.__name__)
        if not is_one:
            options = {name: kwargs[name] for name in kwargs.keys() - {"inputs", "sentences"}}
            items = inputs.tolist() if isinstance(inputs, np.ndarray) else inputs
            call = functools.partial(_in_batches, method, model, items, listed, args[1:], options)
    return callers.run(call, requests)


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
    if (running := _RUNNING.get()) is not None and callers.selections_in(model):
        running.begin_batch(inputs)
    return method(model, inputs, *args, **kwargs)


def _refuse_processes(method: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(selection.request().distinct_names() for selection in callers.selections_in(model)):
        raise ValueError(
            "other processes do not have the pool's adapters: encode without pool= or a list of devices"
        )
    return method(model, *args, **kwargs)
