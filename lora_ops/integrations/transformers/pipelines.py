"""Gives each input of a transformers `pipeline` its own adapter, however it is batched or cut into chunks."""

import functools
import importlib
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from torch import nn

from lora_ops.integrations import callers
from lora_ops.pool.calls import Method, request_of
from lora_ops.pool.choice.request import Request
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.families import Family
from lora_ops.pool.model import AdaptedModel

_MODULE = "transformers.pipelines.base"
_CALLER = "the pipeline"
# They encode the labels once for a whole batch, so the labels' rows belong to no one input.
_SHARING_LABELS = {"ZeroShotImageClassificationPipeline", "ZeroShotAudioClassificationPipeline"}


class _Batch(NamedTuple):
    inputs: Any  # for the pipeline's `forward`
    positions: list[int]  # of the user's input that each item comes from
    requests: Mapping[Selection, Request]  # for all of the user's inputs


class Pipelines(Family):
    """Serves a pool on a pipeline, and one on a model that a pipeline holds or may come to hold."""

    def model_of(self, owner: Any) -> nn.Module | None:
        is_pipeline = isinstance(owner, getattr(sys.modules.get(_MODULE), "Pipeline", ()))
        return getattr(owner.model, "_orig_mod", owner.model) if is_pipeline else None

    def install(self, adapted: AdaptedModel) -> None:
        """It imports the pipelines, since the first call of one from later may have `adapter_names`."""
        callers.mark(adapted)
        try:
            base = importlib.import_module(_MODULE)
        except (ImportError, OSError, RuntimeError):  # from a broken library for images or sounds
            return
        callers.stand_in(base.Pipeline, "__call__", _call)
        callers.stand_in(base.Pipeline, "get_iterator", _get_iterator)
        callers.stand_in(base.ChunkPipeline, "get_iterator", _get_iterator)


def _call(method: Method, pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Takes `adapter_names`, which many pipelines would hand to their tokenizer, to be ignored there."""
    selections = callers.selections_in(pipeline.model)
    named = request_of(kwargs.pop("adapter_names", None)) if selections else None
    return callers.run(functools.partial(method, pipeline, *args, **kwargs), dict.fromkeys(selections, named))


def _get_iterator(
    method: Method,
    pipeline: Any,
    /,
    inputs: Any,
    num_workers: int,
    batch_size: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The iterator keeps the adapters that were chosen where it was made, since it may run after that."""
    kept = {selection: selection.explicit_request() for selection in callers.selections_in(pipeline.model)}
    may_be_mixed = any(
        not isinstance(inputs, list) if request is None else not request.is_single
        for request in kept.values()
    )
    if may_be_mixed and any(kind.__name__ in _SHARING_LABELS for kind in type(pipeline).__mro__):
        batch_size = 1
    results = method(pipeline, inputs, num_workers, batch_size, *args, **kwargs)
    if kept:
        for request in filter(None, kept.values()) if isinstance(inputs, Sized) else ():
            request.check_inputs(len(inputs), _CALLER)
        outputs = results.loader  # of the model, which `results` hands to `postprocess`
        outputs.loader = _Batches(outputs.loader, kept)
        outputs.infer = functools.partial(_forward, outputs.infer)
    return results


class _Batches:
    """A `DataLoader`'s batches, each with the places of its rows among the inputs.

    Where `kept` has None, no block was open when it was made, and it follows the block that it runs in.
    """

    def __init__(self, loader: Any, kept: Mapping[Selection, Request | None]) -> None:
        self._loader, self._kept = loader, kept
        loader.collate_fn = functools.partial(_collate, loader.collate_fn)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[_Batch]:
        finished = 0
        for inputs, are_last in self._loader:
            *positions, finished = itertools.accumulate(are_last, initial=finished)
            yield _Batch(inputs, positions, self._requests())
        for request in self._requests().values():
            request.check_inputs(finished, _CALLER)

    def _requests(self) -> dict[Selection, Request]:
        return {selection: request or selection.request() for selection, request in self._kept.items()}


def _collate(collate: Method, items: Sequence[Any]) -> tuple[Any, list[bool]]:
    """Returns the batch, and whether each item is its input's last. It may run in a worker process."""
    return collate(items), [
        not isinstance(item, Mapping) or bool(item.get("is_last", True)) for item in items
    ]


def _at(request: Request, positions: list[int]) -> Request:
    """Returns the request for a batch whose rows come from the inputs at these positions."""
    if request.index is not None or positions[-1] >= len(request.names):
        request.check_inputs(positions[-1] + 1, _CALLER)
    return request.take(positions).simplified()  # One item may have several rows.


def _forward(forward: Method, batch: _Batch, /, **options: Any) -> Any:
    call = functools.partial(forward, batch.inputs, **options)
    for selection, whole in batch.requests.items():
        request, running = _at(whole, batch.positions), selection.local.state.choice
        if running is not None and running.request is whole:  # so that a `load` meanwhile changes nothing
            call = functools.partial(callers.run_following, selection, request, call)
        else:
            call = functools.partial(selection.run, call, request)
    return call()
