"""Which slot each row of a layer's input uses, kept so that changing it never changes a compiled graph."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from lora_ops.functional import route
from lora_ops.pool import rewinding
from lora_ops.pool.bank import Bank, Cell, static_zeros

NO_ADAPTER = -1
MAX_SEQUENCES = 1 << 16

_TOKEN_ARGUMENTS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")


class Rows:
    """The rows of a layer's input: `length` of them for each sequence in turn."""

    def __init__(self, slots: Tensor, length: int, num_slots: int) -> None:
        self.slots, self.length, self.num_slots = slots, length, num_slots
        self._routing: Tensor | None = None

    @property
    def sequences(self) -> int:
        return self.slots.shape[0]

    def row_slots(self) -> Tensor:
        return self.slots[:, None].expand(self.sequences, self.length).flatten()

    def routing(self) -> Tensor:
        if self._routing is None:
            self._routing = route(self.row_slots(), self.num_slots)
        return self._routing

    def by_sequence(self, tensor: Tensor) -> Tensor:
        """[sequences, length, features], from any shape with these rows."""
        return tensor.reshape(self.sequences, self.length, tensor.shape[-1])


class _Input(NamedTuple):
    """What the model, or a model within it, was called on."""

    sequences: int
    tokens: int | None  # of each sequence; None for images, sound or plain rows


class Choice(NamedTuple):
    """What one `use` stands for."""

    slots: int | Sequence[int] = NO_ADAPTER  # one for each sequence, or one for a batch of any size
    links: Mapping[Cell, Tensor] = {}


class Assignment:
    def __init__(self, bank: Bank) -> None:
        self._bank, self._num_slots = bank, bank.num_slots
        # The number of entries, and then the entries.
        self._entries = static_zeros(1 + MAX_SEQUENCES, torch.int32, bank.device)
        # The state of the forward pass that is running. There is none when a layer is called alone.
        self._inputs: list[_Input] = []
        self._rows: list[Rows] | None = None
        self._is_rewound = False
        self._choice = Choice()
        self.set(self._choice)

    def set(self, choice: Choice) -> None:
        """Does not wait for the device."""
        for cell in self._choice.links:
            cell.linked = None
        for cell, linked in choice.links.items():
            cell.linked = linked
        self._choice, slots = choice, choice.slots
        entries = [slots] if isinstance(slots, int) else slots
        is_cuda = self._entries.is_cuda
        staged = torch.tensor([len(entries), *entries], dtype=torch.int32, device="cpu", pin_memory=is_cuda)
        self._entries[: len(staged)].copy_(staged, non_blocking=is_cuda)
        # A graph would be specialised to the value of a plain int.
        self._count: int = DynamicInt(len(entries))
        # The size that a batch must have, or 0 for any multiple of the count.
        self._exact: int = DynamicInt(0 if isinstance(slots, int) else len(entries))

    def forward_pass(
        self, forward: Callable[..., Any], main_input: str | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a model's forward, with its layers sharing routings. Only Hugging Face's have a `main_input`.

        No routing outlives the pass, so a graph always builds its own, and keeps them out of its outputs.
        """
        inputs = _inputs_of(main_input, args, kwargs)
        if self._rows is not None:
            self._inputs += inputs
            return forward(*args, **kwargs)
        _check_not_recomputing()
        self._inputs, self._rows = inputs, []
        try:
            if _is_compiling_gradients():
                self._rows = [self._rows_of(size, tokens) for size, tokens in inputs if tokens is not None]
                for rows in self._rows:
                    rows.routing()
            outputs = forward(*args, **kwargs)
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                state = (self._bank.revision, self._choice, self._inputs, self._rows)
                rewinding.before_backward_of(outputs, functools.partial(self._rewind, *state))
            return outputs
        finally:
            self._inputs, self._rows = [], None

    def _rewind(self, revision: int, choice: Choice, inputs: list[_Input], rows: list[Rows]) -> None:
        if revision != self._bank.revision:
            raise RuntimeError(
                "the adapters were loaded, unloaded, paged or updated between this forward pass and its "
                "backward pass: call backward first"
            )
        if not self._is_rewound:
            rewinding.after_backward(
                functools.partial(self._return_to, self._choice, self._inputs, self._rows)
            )
        self._return_to(choice, inputs, rows)
        self._is_rewound = True

    def _return_to(self, choice: Choice, inputs: list[_Input], rows: list[Rows] | None) -> None:
        if choice is not self._choice:
            self.set(choice)
        self._inputs, self._rows, self._is_rewound = inputs, rows, False

    def generation(self, generate: Callable[..., Any], main_input: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run `generate`, which repeats each prompt in place for its beams or its returned sequences."""
        prompts = _inputs_of(main_input, args or (kwargs.get("inputs"),), kwargs)
        exact = self._exact
        if prompts and prompts[0].sequences == exact:
            self._exact = DynamicInt(0)
        try:
            return generate(*args, **kwargs)
        finally:
            self._exact = exact

    def sequences_with(self, tokens: int) -> int:
        """The batch size, for ids of shape [1, tokens] that all sequences share; 1 if it is not known."""
        for known in self._inputs:
            if known.tokens is not None and known.tokens == tokens:
                return known.sequences
        return 1

    def rows(self, shape: Sequence[int]) -> Rows | None:
        """For an input with these dimensions before its features. None if its rows cannot be told apart."""
        if self._rows is None:
            _check_not_recomputing()
        count, exact, split = self._count, self._exact, self._split(shape)
        if split is None:
            # With one entry for all, any split will do.
            return self._rows_of(1, math.prod(shape)) if count == 1 else None
        # `|` and `&` make one guard, true for every fitting count. `or` would compile each side apart.
        sequences = split[0]
        if any(known.tokens is not None and known.sequences == sequences for known in self._inputs):
            fits = (sequences % count == 0) & ((exact == 0) | (exact == sequences))
        else:
            fits = (count == sequences) | ((count == 1) & (exact == 0))
        return self._rows_of(*split) if fits else None

    def refusal(self, shape: Sequence[int], path: str) -> ValueError:
        """Why `rows` gave None."""
        if (split := self._split(shape)) is None:
            return ValueError(
                f"{path} got rows without a dimension of sequences, so it cannot tell their adapters. "
                "Use one name for the whole batch, or adapters that leave this layer alone"
            )
        return ValueError(
            f"pool.use got {int(self._count)} names, but {path} got a batch of {int(split[0])}. "
            "Give one entry for each sequence, or in generate for each prompt"
        )

    def _split(self, shape: Sequence[int]) -> tuple[int, int] | None:
        """The number of sequences and of rows in each."""
        if len(shape) > 1:
            return shape[0], math.prod(shape[1:])
        # Any other number of flattened rows may have been gathered from anywhere in the batch.
        for known in self._inputs[::-1] if shape else ():
            if known.tokens is not None and shape[0] == known.sequences * known.tokens:
                return known.sequences, known.tokens
            if shape[0] == known.sequences:
                return known.sequences, 1
        return None

    def _rows_of(self, sequences: int, length: int) -> Rows:
        # A list, since hashing a symbolic size would pin it.
        for known in self._rows or ():
            if known.sequences == sequences and known.length == length:
                return known
        index = torch.arange(sequences, device=self._entries.device) * self._entries[0] // sequences
        rows = Rows(self._entries[index + 1], length, self._num_slots)
        if self._rows is not None and not _is_compiling_gradients():
            self._rows.append(rows)
        return rows


def _is_compiling_gradients() -> bool:
    """A checkpointed part of such a graph may keep nothing, so the tokens' routing is built before any.

    Other routings are built for each layer, and the compiler merges those that are equal.
    """
    return torch.compiler.is_compiling() and torch.is_grad_enabled()


def _check_not_recomputing() -> None:
    if not torch.compiler.is_compiling() and rewinding.is_in_backward():
        raise RuntimeError(
            "backward is recomputing a forward pass whose adapters the pool cannot tell. Checkpoint parts "
            "of the model that was attached, call that model, and compute the loss from what it returns"
        )


def _inputs_of(main_input: str | None, args: Sequence[Any], kwargs: dict[str, Any]) -> list[_Input]:
    first = args[0] if args else None
    if main_input is None:
        # Nothing says how any other model flattens its sequences.
        is_rows = isinstance(first, Tensor) and first.dim() == 2 and first.is_floating_point()
        return [_Input(first.shape[0], None)] if is_rows and first is not None else []
    named = [(main_input, kwargs.get(main_input, first))]
    named += [(name, kwargs.get(name)) for name in _TOKEN_ARGUMENTS if name != main_input]
    return [
        _Input(tensor.shape[0], tensor.shape[1] if name in _TOKEN_ARGUMENTS else None)
        for name, tensor in named
        if isinstance(tensor, Tensor) and tensor.dim() > 1
    ]
