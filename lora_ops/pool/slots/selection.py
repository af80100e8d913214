"""Which slot each row of a layer's input uses, kept so that changing it never changes a compiled graph."""

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from lora_ops.functional import route
from lora_ops.pool.slots.inputs import Input, inputs_of
from lora_ops.pool.slots.memory import SlotBuffer, SlotMemory, static_zeros
from lora_ops.pool.training import recomputation

NO_ADAPTER = -1
MAX_SEQUENCES = 1 << 16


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


class Choice(NamedTuple):
    """What one `use` stands for."""

    slots: int | Sequence[int] = NO_ADAPTER  # one for each sequence, or one for a batch of any size
    links: Mapping[SlotBuffer, Tensor] = {}


NO_CHOICE = Choice()


class Selection:
    def __init__(self, memory: SlotMemory) -> None:
        self._memory, self._num_slots = memory, memory.num_slots
        # The number of entries, and then the entries.
        self._entries = static_zeros(1 + MAX_SEQUENCES, torch.int32, memory.device)
        recomputation.watch(self._entries, self._check_recomputed_graph)
        # The state of the forward pass that is running. There is none when a layer is called alone.
        self._inputs: list[Input] = []
        self._rows: list[Rows] | None = None
        self._graph_rows: list[Rows] = []
        self._history: recomputation.History[tuple[Choice, list[Input]]] = recomputation.History()
        self._restored: recomputation.Moment | None = None
        self._generating_thread: int | None = None
        self._is_interrupted = False
        self._choice = NO_CHOICE
        self.set(NO_CHOICE)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is outside any `use`."""
        return Selection, (self._memory,)

    def set(self, choice: Choice) -> None:
        """Does not wait for the device."""
        self._is_interrupted |= self._generating_thread not in (None, threading.get_ident())
        self._apply(choice)
        self._record()

    def _apply(self, choice: Choice) -> None:
        for buffer in self._choice.links:
            buffer.linked = None
        for buffer, linked in choice.links.items():
            buffer.linked = linked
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
        """Run a model's forward, with its layers sharing routings.

        No routing outlives the pass, so a graph always builds its own, and keeps them out of its outputs.
        """
        if self._is_interrupted:
            raise RuntimeError(
                "pool.use began or ended during generate: enter it in the thread that generates"
            )
        self.restore_for_recomputation()
        inputs = inputs_of(main_input, args, kwargs)
        if self._rows is not None:
            self._inputs += inputs
            return forward(*args, **kwargs)
        self._inputs, self._rows = inputs, []
        try:
            self._record()
            if _is_compiling_gradients():
                self._graph_rows = [self._rows_of(n, tokens) for n, tokens in inputs if tokens is not None]
                for rows in self._graph_rows:
                    rows.routing()
            return forward(*args, **kwargs)
        finally:
            self._inputs, self._rows, self._graph_rows = [], None, []
            self._record()

    def generation(self, generate: Callable[..., Any], main_input: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run `generate`, which repeats each prompt in place for its beams or its returned sequences."""
        prompts = inputs_of(main_input, args or (kwargs.get("inputs"),), kwargs)
        choice, exact, thread = self._choice, self._exact, self._generating_thread
        if prompts and exact not in (0, prompts[0].sequences):
            raise ValueError(
                f"pool.use got {int(exact)} names, but generate got a batch of {prompts[0].sequences}. "
                "Give one entry for each prompt"
            )
        self._exact, self._generating_thread = DynamicInt(0) if prompts else exact, threading.get_ident()
        try:
            return generate(*args, **kwargs)
        finally:
            self._generating_thread, self._is_interrupted = thread, False
            if self._choice is choice:
                self._exact = exact

    def restore_for_recomputation(self) -> None:
        """If backward is recomputing a forward pass, go back to that pass's state until backward ends."""
        if torch.compiler.is_compiling() or not recomputation.is_in_backward():
            return
        moment = recomputation.moment()
        if self._is_restored_for(moment):
            return
        choice, inputs = self._history.at(moment.node, self._memory.revision)
        if self._restored is None:
            recomputation.after_backward(
                functools.partial(self._go_to, self._choice, self._inputs, self._rows)
            )
        if self._restored is None or choice is not self._choice or inputs != self._inputs:
            self._go_to(choice, list(inputs), [])
        self._restored = moment

    def _is_restored_for(self, moment: recomputation.Moment) -> bool:
        """A backward pass within another runs on nodes that the outer one's recomputation has made."""
        return self._restored is not None and (moment == self._restored or moment.task != self._restored.task)

    def _go_to(self, choice: Choice, inputs: list[Input], rows: list[Rows] | None) -> None:
        if choice is not self._choice:
            self._apply(choice)
        self._inputs, self._rows, self._restored = inputs, rows, None

    def _record(self) -> None:
        if not torch.compiler.is_compiling() and self._restored is None:
            self._history.enter((self._choice, self._inputs), self._memory.revision)

    def _check_recomputed_graph(self) -> None:
        """It has taken its inputs by now, so it is too late to change them."""
        moment = recomputation.moment()
        if self._is_restored_for(moment):
            return
        if self._history.at(moment.node, self._memory.revision)[0] is not self._choice:
            raise RuntimeError(
                "backward is recomputing compiled code with other adapters than its forward pass had. Call "
                "backward inside that pass's pool.use, or put the checkpoint inside the compiled code"
            )

    def sequences_with(self, tokens: int) -> int:
        """The batch size, for ids of shape [1, tokens] that all sequences share; 1 if it is not known."""
        for known in self._inputs:
            if known.tokens is not None and known.tokens == tokens:
                return known.sequences
        return 1

    def rows(self, shape: Sequence[int]) -> Rows | None:
        """For an input with these dimensions before its features. None if its rows cannot be told apart."""
        count, exact, split = self._count, self._exact, self._split(shape)
        if not torch.compiler.is_compiling():
            count, exact = int(count), int(exact)  # a DynamicInt's arithmetic is slow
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
        advice = "Give one entry for each sequence"
        if self._inputs and self._inputs[0].sequences == self._count:
            advice = "Its input is not split by sequence: use one name, or adapters that leave it alone"
        return ValueError(
            f"pool.use got {int(self._count)} names, but {path} got a batch of {int(split[0])}. {advice}"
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
        is_trained_graph = _is_compiling_gradients()
        # A list, since hashing a symbolic size would pin it.
        for known in self._graph_rows if is_trained_graph else self._rows or ():
            if known.sequences == sequences and known.length == length:
                return known
        entries = recomputation.watched_copy(self._entries) if is_trained_graph else self._entries
        index = torch.arange(sequences, device=entries.device) * entries[0] // sequences
        rows = Rows(entries[index + 1], length, self._num_slots)
        if self._rows is not None and not is_trained_graph:
            self._rows.append(rows)
        return rows


def _is_compiling_gradients() -> bool:
    """A checkpointed part of such a graph may keep nothing, so the tokens' routing is built before any.

    Other routings are built for each layer, and the compiler merges those that are equal.
    """
    return torch.compiler.is_compiling() and torch.is_grad_enabled()
