"""Shares the slots among the open blocks and the running calls of all threads.

A block holds names. A call holds pages, so that what it computes cannot change while it runs.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from fake_impls.checks import MAX_BLEND
from lora_ops.pool.choice import blends
from lora_ops.pool.choice.blocks import Block, Blocks
from lora_ops.pool.choice.choice import Choice, Links
from lora_ops.pool.choice.request import Request
from lora_ops.pool.choice.table import SlotTable
from lora_ops.pool.store.adapter import PackedAdapter, Page
from lora_ops.pool.store.paging import NoSlotError, Pager

_SEVERAL_OWNERS = (
    "several threads, tasks or generators have a pool.use open, and a compiled function around the model "
    "cannot tell which one it runs in. Let them take turns, or compile the model itself"
)
_CAPTURED = "a CUDA graph was captured from this model, and its replays "
# Its page is not current, so a call in its block looks for slots again.
_WITHOUT_SLOTS = Choice(pages=(Page(-1, None, None, 0, is_trained=False),))


@dataclass(eq=False)
class Call:
    """A running forward pass or `generate`."""

    choice: Choice


def finish(action: Callable[[], None]) -> None:
    """Run an action that is safe to repeat, and see it through if Ctrl-C stops it halfway."""
    try:
        action()
    except KeyboardInterrupt:
        action()
        raise


class Scheduler:
    def __init__(self, pager: Pager) -> None:
        self.pager, self.blocks, self.lock = pager, Blocks(), threading.RLock()
        self.shared = SlotTable(pager.memory, is_shared=True)
        # A graph that the user has captured reads the shared table, and no Python runs when it is replayed.
        self.is_captured = self.is_captured_by_sequence = False
        self._captured_width, self._captured_allocations = MAX_BLEND, 0
        self._calls: tuple[Call, ...] = ()
        self._base = Choice()
        # Training sets it, once an adapter has parameters.
        self.make_links: Callable[[Sequence[Page]], Links] | None = None
        self.links: set[Links] = set()  # those that may hold tensors
        # The running servers whose requests wait for slots. A block may only be naming such a request's.
        self.queues: set[object] = set()

    def open(self, block: Block) -> None:
        with self.lock:
            self.blocks.find_owner(block)
            if self.is_captured and any(other.owner is not block.owner for other in self.blocks.open):
                raise RuntimeError(
                    _CAPTURED + "cannot tell apart the pool.use of two threads or tasks: let them take turns"
                )
            if self.is_captured_by_sequence and block.request.index is not None:
                raise RuntimeError(_CAPTURED + "cannot follow an index: capture inside a pool.use with one")
            if block.request.width > self._captured_width:
                raise RuntimeError(
                    _CAPTURED + f"cannot follow a dict of {block.request.width} strengths: enter a pool.use "
                    "with the widest one before the first capture"
                )
            for name in block.request.distinct_names() if self.is_captured else ():
                self._check_captured(name, self.pager.packed(name))
            try:
                block.choice = self._choose(block.request, block.has_gradients)
            except NoSlotError:
                if not self.queues or self.is_captured:
                    raise
                block.choice = _WITHOUT_SLOTS
            self.blocks.add(block)
            self._settle()

    def close(self, block: Block) -> bool:
        """Returns whether the block ended in order."""
        with self.lock:
            is_in_order = self.blocks.remove(block)
            self._settle()
            self._release_links()
            return is_in_order

    def note_capture(self) -> None:
        self.is_captured, self._captured_width = True, min(self._captured_width, self.shared.width())
        self._captured_allocations = self.pager.memory.allocations

    def _check_captured(self, name: str, packed: PackedAdapter) -> None:
        """A graph has no work for the buffers that were made after its capture."""
        for buffer in packed.buffers:
            if buffer.allocation > self._captured_allocations and buffer is not self.pager.memory.dropout:
                raise RuntimeError(
                    _CAPTURED + f"would leave out the DoRA, bias or replaced module of {name!r} at "
                    f"{buffer.path}. Load it outside any pool.use, and then capture every graph again"
                )

    def hold(self, call: Call) -> None:
        with self.lock:
            self._calls += (call,)
            if call.choice.links is not None:
                self.links.add(call.choice.links)

    def begin(
        self, call: Call, request: Request | None, block: Block | None = None, is_whole: bool = True
    ) -> None:
        """Gives a call the request's adapters, or those of its block, until it ends.

        `is_whole` is false for a layer that is called alone, which cannot afford to copy the parameters.
        """
        with self.lock:
            if request is not None:
                call.choice = self._choose(request, not torch.is_inference_mode_enabled())
                self.hold(call)
                self._settle()
            else:
                block = block or self.blocks.current()
                if block is not None and any(page.is_trained for page in block.choice.pages):
                    self._take_parameters(block, is_whole)
                call.choice = self.choice_of(block)
                self.hold(call)
            self.pager.memory.join_stream()

    def _take_parameters(self, block: Block, is_whole: bool) -> None:
        """The parameters may have been written since the block began."""
        packed_adapters = [page.packed for page in block.choice.pages if page.packed is not None]
        running, links = self._running(), block.choice.links
        if any(packed.has_changed() for packed in packed_adapters):
            self.pager.refresh(packed_adapters, running)
            self._settle()
        elif is_whole and not self.pager.memory.is_capturing() and running.isdisjoint(block.choice.pages):
            for packed in packed_adapters:
                self.pager.rewrite(packed)
            if links is not None and links.nbytes:  # It has copies of the slots.
                links.release()

    def pin(self, request: Request, packed_adapters: Sequence[PackedAdapter]) -> Call:
        """Starts a call of no thread, with what `adapters_of` gave, though the names may have others now."""
        with self.lock:
            choice = self._choose(request, False, packed_adapters)
            buffers = {buffer for packed in packed_adapters for buffer in packed.buffers}
            call = Call(choice if buffers <= choice.used else replace(choice, used=choice.used | buffers))
            self.hold(call)
            self._settle()
            return call

    def adapters_of(self, request: Request) -> list[PackedAdapter]:
        """The adapters that a request's distinct names have now."""
        with self.lock:
            for name in request.blended_names():
                check_blended(name, self.pager.packed(name), "name it without a dict")
            return [self.pager.packed(name) for name in request.distinct_names()]

    def end(self, call: Call) -> None:
        with self.lock:
            self._calls = tuple(running for running in self._calls if running is not call)
            if not all(page.is_current for page in call.choice.pages):
                self._settle()
            self._release_links()

    def choice_of(self, block: Block | None) -> Choice:
        if block is None:
            if self._base.used is not self.pager.used:
                self._base = Choice(used=self.pager.used)
            return self._base
        if not all(page.is_current for page in block.choice.pages):
            block.choice = self._choose(block.request, block.has_gradients)
            self._publish()
        return block.choice

    def put(self, name: str, packed: PackedAdapter) -> None:
        with self.lock:
            if any(name in block.request.blended_names() for block in self.blocks.open):
                check_blended(name, packed, "an open pool.use has it in a dict of strengths")
            if self.is_captured and name in self._names():
                self._check_captured(name, packed)
            try:
                self.pager.put(name, packed, self._held(), self._running())
            finally:
                finish(self._settle)

    def refresh(self) -> None:
        """After parameters have changed: the open blocks go on with their new values."""
        with self.lock:
            if self.blocks.open:
                named = [self.pager.packed(name) for name in self._names()]
                self.pager.refresh(named, self._running())
                self._settle()

    def is_in_use(self, name: str | None = None) -> bool:
        """Whether a block or a call has this adapter, or for None whether there is any block or call."""
        if name is None:
            return bool(self.blocks.open or self._calls)
        packed = self.pager.packed_adapters.get(name)
        return name in self._names() or (packed is not None and packed.page in self._running())

    def _names(self) -> set[str]:
        return {name for block in self.blocks.open for name in block.request.distinct_names()}

    def _running(self) -> set[Page]:
        return {page for call in self._calls for page in call.choice.pages}

    def _held(self) -> set[Page]:
        in_blocks = {page for block in self.blocks.open for page in block.choice.pages if page.is_current}
        return in_blocks | self._running()

    def _choose(
        self, request: Request, has_gradients: bool, packed_adapters: Sequence[PackedAdapter] = ()
    ) -> Choice:
        pager, names = self.pager, request.distinct_names()
        packed_adapters = packed_adapters or self.adapters_of(request)
        pages = pager.page_in(packed_adapters, self._held(), self._running())
        slots = {name: page.slot for name, page in zip(names, pages, strict=True)}
        entries, width = request.entries(slots), request.width
        if width > len(pager.memory.blend_columns):
            pager.memory.blend_columns = tuple(range(width))
        paths: dict[str, None] = {}
        for packed in packed_adapters:
            paths |= packed.paths
        with_dropout = (
            name for name, packed in zip(names, packed_adapters, strict=True) if packed.has_dropout
        )
        links = None
        if self.make_links is not None and has_gradients:
            self.links.add(links := self.make_links(pages))
        return Choice(
            entries,
            is_single=request.is_single,
            is_uniform=request.is_single or bool((entries == entries[0, 0]).all()),
            has_index=request.index is not None,
            pages=tuple(pages),
            used=pager.used,
            paths=paths,
            links=links,
            request=request,
            blends=blends.table_of(request.blends, slots) if width else None,
            width=width,
            name_with_dropout=next(with_dropout, None),
        )

    def _settle(self) -> None:
        """Blocks take the new values of their adapters. One that finds no slot waits for its next call."""
        for block in self.blocks.open:
            with contextlib.suppress(NoSlotError):
                self.choice_of(block)
        self._publish()

    def _release_links(self) -> None:
        """A finished choice may be remembered for long, and must not keep its adapters alive."""
        if self.links:
            held = [block.choice for block in self.blocks.open] + [call.choice for call in self._calls]
            for links in self.links - {choice.links for choice in held}:
                links.release()
                self.links.discard(links)

    def _publish(self) -> None:
        choice = self.blocks.open[-1].choice if self.blocks.open else self.choice_of(None)
        # The table is left as it is for a graph that may be reading it.
        if not self.blocks.have_one_owner():
            self.shared.refusal = _SEVERAL_OWNERS
        elif not all(page.is_current for page in choice.pages):
            self.shared.refusal = "this pool.use needs a slot, and running calls hold them all"
        else:
            self.shared.set(choice)
            self.shared.refusal = None
        if self.shared.refusal is not None:
            self.shared.unset()


def check_blended(name: str, packed: PackedAdapter, consequence: str) -> None:
    if (path := packed.path_beyond_lora) is not None:
        kind = (
            "DoRA" if packed.fields.get("use_dora") else f"a bias, token rows or a replaced module at {path}"
        )
        raise ValueError(f"{name!r} has {kind}, which no strength can scale: {consequence}")
