"""What a model's arguments tell about its batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

_TOKEN_ARGUMENTS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")


class Input(NamedTuple):
    """What the model, or a model within it, was called on."""

    sequences: int
    tokens: int | None  # of each sequence; None for images, sound or plain rows


def inputs_of(main_input: str | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Input]:
    """Only Hugging Face's models have a `main_input`."""
    first = args[0] if args else None
    if main_input is None:
        # Nothing says how any other model flattens its sequences.
        is_rows = isinstance(first, Tensor) and first.dim() == 2 and first.is_floating_point()
        return [Input(first.shape[0], None)] if is_rows and first is not None else []
    named = [(main_input, kwargs.get(main_input, first))]
    named += [(name, kwargs.get(name)) for name in _TOKEN_ARGUMENTS if name != main_input]
    return [
        Input(tensor.shape[0], tensor.shape[1] if name in _TOKEN_ARGUMENTS else None)
        for name, tensor in named
        if isinstance(tensor, Tensor) and tensor.dim() > 1
    ]
