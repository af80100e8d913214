"""Stand-ins for a model's `forward` and `generate`, which choose the adapters and tell the layers the batch.

Each takes the selection, the method that it stands in for, and what it needs to know of the model.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lora_ops import _compat
from lora_ops.pool import continuous_batching
from lora_ops.pool.media import Encoder
from lora_ops.pool.slots.inputs import Batch, inputs_of, prompts_of
from lora_ops.pool.slots.rows import RowMap, is_tracing_gradients
from lora_ops.pool.slots.selection import Selection

Method = Callable[..., Any]

# Where diffusers passes the strength of a LoRA.
_SCALE_ARGUMENTS = ("attention_kwargs", "cross_attention_kwargs", "joint_attention_kwargs")


class Forward(NamedTuple):
    """A model's `forward`."""

    main_input: str | None  # only Hugging Face's models have one
    has_one_sequence: bool  # it is no encoder-decoder

    def batch(self, outer: Batch, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch:
        if outer.media is not None:
            return outer
        inputs = outer.inputs + inputs_of(self.main_input, args, kwargs)
        if outer.is_in_model or self.main_input is None:
            return Batch(inputs, outer.prompts, None, outer.is_in_model)
        prompts = prompts_of(self.main_input, args, kwargs) if self.has_one_sequence else None
        return Batch(inputs, prompts, None, True)


class Encoding(NamedTuple):
    """A method that turns images, videos or sounds into features for the prompts' placeholder tokens."""

    encoder: Encoder
    tower: Forward | None = None  # if it is the `forward` of a model

    def batch(self, outer: Batch, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch:
        # Called on its own, it has a name for each item.
        if outer.media is not None or not (
            outer.is_in_model or (outer.prompts is not None and not outer.inputs)
        ):
            return outer if self.tower is None else self.tower.batch(outer, args, kwargs)
        return Batch(outer.inputs, outer.prompts, self.encoder.media(args, kwargs), outer.is_in_model)


def forward(
    selection: Selection,
    method: Method,
    kind: Forward | Encoding,
    /,
    *args: Any,
    adapter_names: Any = None,
    **kwargs: Any,
) -> Any:
    """`torch.compile(model)` runs this frame as plain Python, and compiles the pass within it."""
    if _compat.is_tracing() and adapter_names is None:
        return _forward_pass(selection, method, kind, args, kwargs)
    entered = selection.enter(adapter_names)
    try:
        _check_arguments(selection, kind, args, kwargs)
        result = _forward_pass(selection, method, kind, args, kwargs)
        if entered is not None and torch.is_grad_enabled():
            _guard_backward(selection, result)
        return result
    finally:
        selection.end(entered)


def _forward_pass(
    selection: Selection, method: Method, kind: Forward | Encoding, args: Any, kwargs: Any
) -> Any:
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
            outer = Batch(batch.inputs, batch.prompts, None, outer.is_in_model)
            outer_map = state.row_map
        _set_batch(selection, outer, outer_map)


def _new_map(selection: Selection, batch: Batch) -> RowMap:
    row_map = RowMap(selection.local.state.table, batch, selection.memory.num_slots)
    if is_tracing_gradients() and batch.media is None:
        row_map.prepare_graph()
    return row_map


def _set_batch(selection: Selection, batch: Batch, row_map: RowMap | None) -> None:
    state = selection.local.state
    state.batch, state.row_map = batch, row_map
    if row_map is not None:
        row_map.batch = batch
    if not _compat.is_tracing():
        selection.record()


@_compat.never_traced
def _check_arguments(selection: Selection, kind: Forward | Encoding, args: Any, kwargs: Any) -> None:
    """What only Python can check, since it reads a tensor's values or warns."""
    selection.note_pass()
    state = selection.local.state
    choice = state.table.choice
    if state.batch.is_in_model or not isinstance(kind, Forward):
        return
    state.has_skipped_gradients &= state.row_map is not None
    if type(kwargs.get("cache")).__name__ == "PagedAttentionCache":
        continuous_batching.check_forward(selection, choice)
    if choice.repeats > 1 and not choice.is_single:
        # Once the prompts are repeated, a batch of their own number would be one that has shrunk.
        sizes = [own.sequences for own in inputs_of(kind.main_input, args, kwargs) if own.tokens is not None]
        if len(choice.entries) * choice.repeats in sizes:
            return selection.repeat(1, choice.entries.repeat_interleave(choice.repeats, 0))
    for name in _SCALE_ARGUMENTS:
        if choice.pages and isinstance(kwargs.get(name), Mapping) and kwargs[name].get("scale", 1) != 1:
            warnings.warn(f"the scale in {name} is for PEFT's layers: the pool ignores it", stacklevel=2)
    if kind.main_input is None or choice.is_single or choice.has_index or kwargs.get("position_ids") is None:
        return
    prompts, count = prompts_of(kind.main_input, args, kwargs), len(choice.entries)
    if prompts and count > prompts.sequences and not selection.memory.is_capturing():
        packed = prompts.packed_sequences()
        if packed is not None and (found := int(packed[-1, -1]) + 1) != count:
            raise ValueError(
                f"the pool got {count} names, but position_ids shows {found} packed sequences in a batch of "
                f"{prompts.sequences}. Give one entry for each of those sequences"
            )


@_compat.never_traced
def _guard_backward(selection: Selection, result: Any) -> None:
    """After `detach`, a reentrant checkpoint would recompute the base alone, and nothing would notice."""

    def check(_: Tensor) -> None:
        if selection.is_detached:
            raise RuntimeError("the pool was detached before this checkpointed backward pass: call it first")

    state = selection.local.state
    if state.has_skipped_gradients and state.table.choice.pages:
        for tensor in _compat.tensors_in(result):
            if tensor.grad_fn is not None:
                tensor.register_hook(check)


def generate(
    selection: Selection, method: Method, model: Any, /, *args: Any, adapter_names: Any = None, **kwargs: Any
) -> Any:
    state = selection.local.state
    entered = selection.enter(adapter_names) or selection.begin(held=state.choice)
    try:
        choice, main = entered.call.choice, args[:1] or (kwargs.get("inputs"),)
        inputs, count = inputs_of(model.main_input_name, main, kwargs), len(choice.entries)
        if choice.has_index:
            raise ValueError("generate cannot follow an index, which has no entry for the tokens to come")
        if inputs and not choice.is_single and count != inputs[0].sequences:
            raise ValueError(
                f"the pool got {count} names, but generate got a batch of {inputs[0].sequences}. "
                "Give one entry for each prompt"
            )
        state.batch, state.row_map = Batch(prompts=prompts_of(model.main_input_name, main, kwargs)), None
        if inputs:
            selection.repeat(_repeats(model, args, kwargs))
        return method(*args, **kwargs)
    finally:
        selection.end(entered)


def _repeats(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """The number of sequences that `generate` makes of each prompt."""
    configs = (
        args[1] if len(args) > 1 else kwargs.get("generation_config"),
        getattr(model, "generation_config", None),
    )

    def setting(name: str) -> int:
        values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if isinstance(value, int)), 1)

    return max(setting("num_beams"), setting("num_return_sequences"))
