"""A choice as graphs read it: kept so that changing it never changes a compiled graph."""

import math
import threading
import weakref
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

from lora_ops.pool import torch_internals
from lora_ops.pool.choice import blends
from lora_ops.pool.choice.choice import Choice
from lora_ops.pool.choice.request import MAX_TOKENS
from lora_ops.pool.store.memory import SlotBuffer, SlotMemory, static

_HEADER = 2
_BLENDS = _HEADER + MAX_TOKENS
_LEAST_SYMBOLIC_WIDTH = 2  # The compiler gives a size of 0 or 1 a graph of its own.
_UNWRITTEN = Choice()
_CHECK = "_lora_ops_check"

_TABLES: "weakref.WeakSet[SlotTable]" = weakref.WeakSet()
_LINKING = threading.RLock()
_are_links_traced = False


@torch_internals.run_when_traced
def link_for_graphs() -> bool:
    """A graph cannot make a choice's links, so once one has read any, each table makes them beforehand.

    That holds for all pools, since models of one class share their graphs.
    """
    global _are_links_traced
    with _LINKING:
        _are_links_traced = True
        for table in _TABLES:
            if table.is_set and (table.is_shared or table.thread is threading.current_thread()):
                table.link()
    return True


class SlotTable:
    """Each thread has one. Another is shared, for graphs that run with none of our Python around them."""

    @torch.inference_mode(False)
    def __init__(self, memory: SlotMemory, is_shared: bool) -> None:
        # The two sizes of the choice's entries, the entries, and at a fixed place the blends.
        size, self._memory = _BLENDS + math.prod(blends.SHAPE), memory
        self.tensor = static(torch.empty(size, dtype=torch.int32, device=memory.device))
        self.is_shared, self.thread = is_shared, threading.current_thread()
        self.refusal: str | None = None  # why no call may use it now
        self.choice = Choice()
        self.is_set = False  # a block or a call still has its choice
        self._write(self.choice)
        self._linked: Mapping[SlotBuffer, Tensor] = {}
        with _LINKING:
            _TABLES.add(self)

    def set(self, choice: Choice) -> None:
        """Does not wait for the device."""
        if choice is not self.choice:
            self._write(choice)
        self.is_set = True
        if _are_links_traced:
            self.link()

    def unset(self) -> None:
        """Lets go of the choice's links."""
        self.is_set = False
        if self._linked:
            self.link()

    @torch_internals.never_traced
    def link(self) -> None:
        """Put the choice's links where graphs read them."""
        with _LINKING:
            links = self.choice.links if self.is_set else None
            aliases = {} if links is None else links.aliases()
            if aliases is not self._linked:
                for buffer in self._linked:
                    buffer.link(None, self.is_shared)
                self._linked = dict(aliases)  # if this is interrupted, the next call starts again
                for buffer, linked in aliases.items():
                    buffer.link(linked, self.is_shared)
                self._linked = aliases

    def _write(self, choice: Choice) -> None:
        self.choice = _UNWRITTEN  # if this is interrupted, the next call writes again
        entries = choice.entries
        self._copy(0, torch.cat([entries.new_tensor(entries.shape), entries.flatten()]))
        if choice.blends is not None:
            self._copy(_BLENDS, choice.blends.flatten())
        # A graph would be specialised to the value of a plain int.
        self._count: int = DynamicInt(len(entries))
        self._repeated: int = DynamicInt(len(entries) * choice.repeats)
        self._is_single: int = DynamicInt(choice.is_single)
        width = len(self._memory.blend_columns) if self.is_shared else choice.width
        self._width: int = DynamicInt(max(width, _LEAST_SYMBOLIC_WIDTH))
        self.choice = choice

    def _copy(self, start: int, words: Tensor) -> None:
        place, is_cuda = self.tensor[start : start + words.shape[0]], self.tensor.is_cuda
        place.copy_(words.pin_memory() if is_cuda else words, non_blocking=is_cuda)

    def width(self) -> int:
        """Returns the places that each row has for a blend, or 0 for plain slots.

        A graph has as many as the pool's widest blend so far, unless it takes their number as a symbol.
        """
        is_traced = torch_internals.is_tracing()
        if not (is_traced or self.is_shared):
            return self.choice.width
        if self._memory.has_symbolic_width:
            return self._width if is_traced else int(self._width)
        return len(self._memory.blend_columns)

    def sizes(self, is_traced: bool) -> tuple[int, int, int]:
        """The number of sequences, that number after `generate` has repeated them, and 1 if any will do."""
        if is_traced:
            return self._count, self._repeated, self._is_single
        count = self.choice.entries.shape[0]
        return count, count * self.choice.repeats, self.choice.is_single


def blends_in(table: Tensor) -> Tensor:
    return table[_BLENDS:].view(blends.SHAPE)


def sequence_slots(table: Tensor, sequences: int) -> Tensor:
    """Each entry serves an equal run of the sequences."""
    return table[_HEADER:][torch.arange(sequences, device=table.device) * table[0] // sequences]


def token_slots(table: Tensor, sequences: int, tokens: int, packed: Tensor | None = None) -> Tensor:
    """[sequences, tokens]. `packed` numbers each token's packed sequence, and counts if rows are too few."""
    count, width = table[0], table[1]
    starts = torch.arange(sequences, device=table.device) * count // sequences * width
    index = starts[:, None] + torch.arange(tokens, device=table.device) % width
    if packed is not None:
        index = torch.where(count > sequences, packed.to(table.device).minimum(count - 1), index)
    return table[_HEADER:][index]


def watch(tensor: Tensor, check: Callable[[], None]) -> None:
    """Have `watched_copy` call `check` when it reads this tensor."""
    setattr(tensor, _CHECK, check)


@torch.library.custom_op("lora_ops_internal::watched_copy", mutates_args=())
def watched_copy(tensor: Tensor) -> Tensor:
    """An op, since no other Python of ours runs when a compiled graph runs or is recomputed."""
    if hasattr(tensor, _CHECK):
        getattr(tensor, _CHECK)()
    return tensor.clone()


@watched_copy.register_fake
def _(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor)
