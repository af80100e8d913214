"""What a model's arguments tell about its batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_TOKEN_ARGUMENTS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")


class Input(NamedTuple):
    """What the model, or a model within it, was called on."""

    sequences: int
    tokens: int | None  # of each sequence; None for images, sound or plain rows


class Prompts(NamedTuple):
    """The tokens of a Hugging Face model's call, if they are its only sequences."""

    sequences: int
    tokens: int
    ids: Tensor | None
    positions: Tensor | None  # if they may show packed sequences
    kept: int | Tensor  # `logits_to_keep`

    def packed_sequences(self) -> Tensor | None:
        """Each token's sequence, counted through the rows. One starts where positions do not rise by 1."""
        if self.positions is None:
            return None
        starts = torch.diff(self.positions, prepend=self.positions[:, :1]) != 1
        return starts.flatten().cumsum(0).view(starts.shape) - 1


class Media(NamedTuple):
    """Images, videos or sounds, whose features will take the place of some token in the prompts."""

    token_id: int | None
    # The first dimensions that a layer's input may have if each of its items stands for as many tokens.
    even_sizes: tuple[int, ...] | None = ()  # None for any
    items: tuple[int, ...] = ()  # or how many items each unbroken run of placeholders stands for
    item_tokens: Tensor | None = None  # or how many tokens each item gives; flat rows are then those tokens


class PassInputs(NamedTuple):
    inputs: tuple[Input, ...] = ()
    prompts: Prompts | None = None
    media: Media | None = None  # while it is being encoded
    is_in_model: bool = False  # of Hugging Face


def inputs_of(main_input: str | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Input, ...]:
    """Only Hugging Face's models have a `main_input`."""
    if main_input is None:
        # Nothing says how any other model flattens its sequences.
        first = args[0] if args else None
        is_rows = isinstance(first, Tensor) and first.dim() == 2 and first.is_floating_point()
        return (Input(first.shape[0], None),) if is_rows and first is not None else ()
    return tuple(
        Input(tensor.shape[0], tensor.shape[1] if _holds_tokens(name, tensor) else None)
        for name, tensor in _batched(main_input, args, kwargs)
    )


def prompts_of(main_input: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Prompts | None:
    found = _batched(main_input, args, kwargs)
    if len(found) != 1 or not _holds_tokens(*found[0]):
        return None
    tensor, positions, kept = found[0][1], kwargs.get("position_ids"), kwargs.get("logits_to_keep")
    sequences, tokens = tensor.shape[:2]
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    # With a mask for padding, transformers takes each row for one sequence.
    is_padded = isinstance(mask, Tensor) and mask.dim() == 2
    if (
        is_padded
        or not isinstance(positions, Tensor)
        or positions.shape != (sequences, tokens)
        or tokens == 1
    ):
        positions = None
    return Prompts(
        sequences, tokens, tensor if tensor.dim() == 2 else None, positions, 0 if kept is None else kept
    )


def _batched(main_input: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    named = [(main_input, kwargs.get(main_input, args[0] if args else None))]
    named += [(name, kwargs.get(name)) for name in _TOKEN_ARGUMENTS if name != main_input]
    return [(name, tensor) for name, tensor in named if isinstance(tensor, Tensor) and tensor.dim() > 1]


def _holds_tokens(name: str, tensor: Tensor) -> bool:
    """Some vision towers call their patches `input_ids`."""
    return name in _TOKEN_ARGUMENTS and (name.endswith("embeds") or not tensor.is_floating_point())
