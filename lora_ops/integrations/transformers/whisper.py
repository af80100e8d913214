"""Whisper's `generate` drops recordings from its batch as they end, and decodes some of them again."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lora_ops.pool.choice.selection import Selection


@dataclass
class _Round:
    """The segments that are being decoded at one temperature."""

    entries: Tensor
    least: int  # with a static cache, the batch is padded to this size
    is_repeated: list[bool] = field(default_factory=list)  # of those that have been judged

    def padded(self) -> Tensor:
        return self.entries[[*range(len(self.entries)), *[-1] * (self.least - len(self.entries))]]


_ROUND: ContextVar[_Round | None] = ContextVar("lora_ops_whisper_round", default=None)


def generate_with_fallback(
    selection: Selection, method: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """It decodes one segment of each recording in `batch_idx_map`."""
    choice = selection.local.state.choice
    if choice is None or choice.is_single or args:
        return method(*args, **kwargs)
    # `seek` has an entry for each returned sequence.
    entries = choice.entries[
        [row * len(choice.entries) // len(kwargs["seek"]) for row in kwargs["batch_idx_map"]]
    ]
    # The detector of silence runs the model on all of these segments, whichever are being decoded.
    for processor in kwargs["logits_processor"] or ():
        if hasattr(processor, "set_model"):
            stand_in = functools.partial(_call, selection, entries, 1, model)
            used = ("forward", "prepare_inputs_for_generation")
            processor.set_model(functools.update_wrapper(stand_in, model, used, updated=()))
    config = kwargs["generation_config"]
    current = _Round(entries, kwargs["batch_size"] if config.cache_implementation == "static" else 0)
    token = _ROUND.set(current)
    try:
        return _call(selection, current.padded(), config.num_beams or 1, method, **kwargs)
    finally:
        _ROUND.reset(token)


def need_fallback(
    selection: Selection, method: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """It judges each segment of a round in turn. The next round samples, so it has no beams."""
    result, current = method(*args, **kwargs), _ROUND.get()
    if current is not None:
        current.is_repeated.append(bool(result[0]))
        if len(current.is_repeated) == len(current.entries) and any(current.is_repeated):
            current.entries, current.is_repeated = current.entries[current.is_repeated], []
            selection.repeat(1, current.padded())
    return result


def _call(
    selection: Selection, entries: Tensor, repeats: int, function: Callable[..., Any], /, **kwargs: Any
) -> Any:
    def call() -> Any:
        selection.repeat(repeats, entries)
        return function(**kwargs)

    return selection.run(call)
