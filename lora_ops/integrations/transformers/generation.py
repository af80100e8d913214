"""The stand-in for `generate`, which keeps each prompt's adapter through all of its passes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lora_ops.pool.calls import Method, request_of
from lora_ops.pool.choice.inputs import PassInputs, inputs_of, prompts_of
from lora_ops.pool.choice.selection import Selection


def generate(
    selection: Selection, method: Method, model: Any, /, *args: Any, adapter_names: Any = None, **kwargs: Any
) -> Any:
    function = functools.partial(_generate, selection, method, model, args, kwargs)
    return selection.run(function, request_of(adapter_names))


def _generate(selection: Selection, method: Method, model: Any, args: Any, kwargs: Any) -> Any:
    state = selection.local.state
    choice, main = state.table.choice, args[:1] or (kwargs.get("inputs"),)
    inputs, count = inputs_of(model.main_input_name, main, kwargs), len(choice.entries)
    if choice.has_index:
        raise ValueError("generate cannot follow an index, which has no entry for the tokens to come")
    if inputs and not choice.is_single and count != inputs[0].sequences:
        raise ValueError(
            f"the pool got {count} names, but generate got a batch of {inputs[0].sequences}. "
            "Give one entry for each prompt"
        )
    state.batch, state.row_map = PassInputs(prompts=prompts_of(model.main_input_name, main, kwargs)), None
    if inputs:
        selection.repeat(_repeats(model, args, kwargs))
    return method(*args, **kwargs)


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
