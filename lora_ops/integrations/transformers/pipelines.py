"""Gives each input of a transformers `pipeline` its own adapter, however it is batched or cut into chunks."""

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

from torch import nn

from lora_ops.integrations import callers
from lora_ops.pool.calls import Method
from lora_ops.pool.choice.choice import Choice
from lora_ops.pool.choice.request import Request
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.families import Family
from lora_ops.pool.model import AdaptedModel

_MODULE = "transformers.pipelines.base"
_CALLER = "the pipeline"

Requests = Mapping[Selection, Request]


class Pipelines(Family):
    def model_of(self, owner: Any) -> nn.Module | None:
        is_pipeline = isinstance(owner, getattr(sys.modules.get(_MODULE), "Pipeline", ()))
        return getattr(owner.model, "_orig_mod", owner.model) if is_pipeline else None

    def install(self, adapted: AdaptedModel) -> None:
        callers.watch_for(adapted, _install)


def _install(_: Choice) -> None:
    base: Any = sys.modules.get(_MODULE)
    if hasattr(base, "ChunkPipeline"):
        callers.stand_in(base.Pipeline, "get_iterator", _get_iterator)
        callers.stand_in(base.ChunkPipeline, "get_iterator", _get_iterator)


def _get_iterator(method: Method, pipeline: Any, /, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """The iterator keeps the adapters of the block that it was made in, since it may run after that."""
    asked = {selection: selection.request() for selection in callers.selections_in(pipeline.model)}
    requests = {selection: request for selection, request in asked.items() if request.distinct_names()}
    results = method(pipeline, inputs, *args, **kwargs)
    if requests:
        if isinstance(inputs, Sized):
            for request in requests.values():
                request.check_inputs(len(inputs), _CALLER)
        outputs = results.loader  # of the model, which `results` hands to `postprocess`
        outputs.loader = _Batches(outputs.loader, requests)
        outputs.infer = functools.partial(_forward, outputs.infer)
    return results


class _Batches:
    """A `DataLoader`'s batches, each with the requests for its rows."""

    def __init__(self, loader: Any, requests: Requests) -> None:
        self._loader, self._requests = loader, requests
        loader.collate_fn = functools.partial(_collate, loader.collate_fn)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[Any, Requests]]:
        finished = 0
        for batch, are_last in self._loader:
            positions = [finished + sum(are_last[:row]) for row in range(len(are_last))]
            finished += sum(are_last)
            yield batch, {selection: _at(request, positions) for selection, request in self._requests.items()}
        for request in self._requests.values():
            request.check_inputs(finished, _CALLER)


def _collate(collate: Method, items: Sequence[Any]) -> tuple[Any, list[bool]]:
    """Returns the batch, and whether each item is its input's last. It may run in a worker process."""
    return collate(items), [
        not isinstance(item, Mapping) or bool(item.get("is_last", True)) for item in items
    ]


def _at(request: Request, positions: list[int]) -> Request:
    if request.index is not None or positions[-1] >= len(request.names):
        request.check_inputs(positions[-1] + 1, _CALLER)
    return request.take(positions).simplified()  # One item may have several rows.


def _forward(forward: Method, batch: tuple[Any, Requests], /, **options: Any) -> Any:
    return callers.run(functools.partial(forward, batch[0], **options), batch[1])
