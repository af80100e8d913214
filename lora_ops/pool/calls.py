"""Stand-ins for the `forward` of a model, which choose the adapters and tell the layers the batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lora_ops.pool import torch_internals
from lora_ops.pool.choice.inputs import PassInputs, inputs_of
from lora_ops.pool.choice.request import Request
from lora_ops.pool.choice.rows import RowMap, is_tracing_gradients
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.layers.base import AdaptedLayer

Method = Callable[..., Any]


class Forward:
    """How to read the arguments of a method that runs adapted layers. This one knows nothing of its model."""

    def batch(self, outer: PassInputs, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PassInputs:
        """What the layers learn of the batch, given what an enclosing pass knew. It is traced."""
        if outer.media is not None:
            return outer
        return PassInputs(
            outer.inputs + inputs_of(None, args, kwargs), outer.prompts, None, outer.is_in_model
        )

    def check(self, selection: Selection, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Runs in plain Python before the pass, so it may read a tensor's values, or warn."""


@torch_internals.never_traced
def request_of(adapter_names: Any) -> Request | None:
    return None if adapter_names is None else Request.of_adapter_names(adapter_names)


def forward(
    selection: Selection,
    method: Method,
    kind: Forward,
    /,
    *args: Any,
    adapter_names: Any = None,
    **kwargs: Any,
) -> Any:
    """`torch.compile(model)` runs this frame as plain Python, and compiles the pass within it."""
    if torch_internals.is_tracing() and adapter_names is None:
        return _forward_pass(selection, method, kind, args, kwargs)
    if adapter_names is None and _is_in_call(selection):
        _check_arguments(selection, kind, args, kwargs)
        return _forward_pass(selection, method, kind, args, kwargs)
    function = functools.partial(_whole_call, selection, method, kind, args, kwargs)
    return selection.run(function, request_of(adapter_names))


@torch_internals.never_traced
def _is_in_call(selection: Selection) -> bool:
    selection.restore()
    return selection.local.state.choice is not None


def _whole_call(selection: Selection, method: Method, kind: Forward, args: Any, kwargs: Any) -> Any:
    _check_arguments(selection, kind, args, kwargs)
    result = _forward_pass(selection, method, kind, args, kwargs)
    if torch.is_grad_enabled():
        selection.check_result(result)
    return result


def leave_to_python() -> None:
    """Has `torch.compile` start at the pass, and not at the frames that choose its adapters."""
    # Compiled as a frame of its own, `is_tracing` would answer for itself and not for its caller.
    torch_internals.skip_frames(forward, _whole_call, Selection.run, torch_internals.is_tracing)


def _forward_pass(selection: Selection, method: Method, kind: Forward, args: Any, kwargs: Any) -> Any:
    """No routing outlives the pass, so a graph always builds its own, and keeps them out of its outputs."""
    state = selection.local.state
    if state.table.refusal is not None:
        raise RuntimeError(state.table.refusal)
    outer, outer_map = state.batch, state.row_map
    batch = kind.batch(outer, args, kwargs)
    is_inner = outer_map is not None and batch.prompts is outer.prompts and batch.media is outer.media
    try:
        _set_batch(selection, batch, outer_map if is_inner else _new_map(selection, batch))
        return method(*args, **kwargs)
    finally:
        # What follows a model within a pass, such as a head, has that model's batch.
        if outer_map is not None and batch.media is None:
            outer = PassInputs(batch.inputs, batch.prompts, None, outer.is_in_model)
            outer_map = state.row_map
        _set_batch(selection, outer, outer_map)


def _new_map(selection: Selection, batch: PassInputs) -> RowMap:
    row_map = RowMap(selection.local.state.table, batch, selection.memory.num_slots)
    if is_tracing_gradients() and batch.media is None:
        row_map.prepare_graph()
    return row_map


def _set_batch(selection: Selection, batch: PassInputs, row_map: RowMap | None) -> None:
    state = selection.local.state
    state.batch, state.row_map = batch, row_map
    if row_map is not None:
        row_map.batch = batch
    if not torch_internals.is_tracing():
        selection.record()


@torch_internals.never_traced
def _check_arguments(selection: Selection, kind: Forward, args: Any, kwargs: Any) -> None:
    selection.note_pass()
    kind.check(selection, args, kwargs)
    if not (outer := selection.local.state.batch).is_in_model:
        for hook in selection.before_pass:
            hook(selection, kind.batch(outer, args, kwargs))


def watching_forward(
    selection: Selection, method: Method, layers: Sequence[AdaptedLayer], /, *args: Any, **kwargs: Any
) -> Any:
    """For a parent that calls these layers on some paths, and on others may only read their weights."""
    if torch_internals.is_tracing():
        return method(*args, **kwargs)
    if not _is_in_call(selection):
        return selection.run(
            functools.partial(watching_forward, selection, method, layers, *args, **kwargs), is_whole=False
        )
    called = selection.local.state.called
    called.difference_update(layers)
    result = method(*args, **kwargs)
    for layer in layers:
        if layer not in called and layer.is_used():
            raise ValueError(
                f"the parent of {layer.path} reads its weight without calling it, so the adapter has no "
                "effect there. Switch off the parent's fused kernel, or leave this layer out"
            )
    return result
