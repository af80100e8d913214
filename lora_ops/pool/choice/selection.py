"""The choice of adapters that each thread's model calls run with."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from lora_ops.pool import torch_internals
from lora_ops.pool.choice import blends
from lora_ops.pool.choice.blocks import Block
from lora_ops.pool.choice.choice import Choice
from lora_ops.pool.choice.inputs import PassInputs
from lora_ops.pool.choice.request import Request
from lora_ops.pool.choice.rows import RowMap
from lora_ops.pool.choice.scheduler import Call, Scheduler, check_blended
from lora_ops.pool.choice.table import SlotTable
from lora_ops.pool.store.adapter import Digests, PackedAdapter
from lora_ops.pool.store.paging import Pager

_Result = TypeVar("_Result")


class ThreadState:
    """What one thread is running."""

    def __init__(self, shared: SlotTable) -> None:
        # Outside a call, only traced code reads a table, and it takes the shared one.
        self.table = shared
        self.private_table: SlotTable | None = None
        self.choice: Choice | None = None  # of the running call
        self.batch = PassInputs()
        self.row_map: RowMap | None = None  # of the running forward pass
        self.called: set[object] = set()  # among the layers whose parents may only read them


class _Local(threading.local):
    def __init__(self, shared: SlotTable) -> None:
        self.state = ThreadState(shared)


class ThreadCall(Call):
    """A call in one thread, with the state that the thread goes back to when it ends."""

    def __init__(self, state: ThreadState) -> None:
        super().__init__(state.table.choice)
        self.state, self.before = state, (state.choice, state.table, state.batch, state.row_map)


class Selection:
    """Gives each call of the model its adapters. Integrations use `request`, `run` and `repeat`."""

    def __init__(self, pager: Pager) -> None:
        self.pager, self.memory, self.scheduler = pager, pager.memory, Scheduler(pager)
        self.local = _Local(self.scheduler.shared)
        # For changes to the set of adapters, which take too long to hold up the calls.
        self.loading = threading.RLock()
        # Each is given a choice before a block or a call runs with it, and may refuse it.
        self.checks: list[Callable[[Choice], None]] = []
        # Each is given the choice and the result of a call of the model that has gradients.
        self.result_checks: list[Callable[[Choice, object], None]] = []
        # Each is given this selection and the batch, before the outermost model of a pass runs.
        self.before_pass: list[Callable[[Selection, PassInputs], None]] = []
        self.is_detached = False
        self._tables = weakref.WeakSet([self.scheduler.shared])

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy is outside any `use`."""
        return self.pager, self.checks, self.result_checks, self.before_pass, self.scheduler.make_links

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        type(self).__init__(self, state[0])
        self.checks, self.result_checks, self.before_pass, self.scheduler.make_links = state[1:]

    # Blocks

    def open(self, block: Block) -> None:
        """Starts a block, which `close` must end even if this raises."""
        self.scheduler.open(block)
        self._check(block.choice)

    def close(self, block: Block) -> bool:
        """Ends a block, if it is open. Returns False if one that was entered inside it still is."""
        return self.scheduler.close(block)

    def refresh(self) -> None:
        """Gives the open blocks the present values of their adapters' parameters."""
        self.scheduler.refresh()
        self.record()

    # Calls

    def request(self) -> Request:
        """What the running code has asked for: by its call's `adapter_names`, or else by its block."""
        return self.explicit_request() or Request.of(None)

    def explicit_request(self) -> Request | None:
        """As `request`, but None where neither a block nor `adapter_names` has chosen, not even the base."""
        if (choice := self.local.state.choice) is not None:
            return choice.request
        with self.scheduler.lock:
            block = self.scheduler.blocks.current()
        return None if block is None else block.request

    def run(
        self, function: Callable[[], _Result], request: Request | None = None, is_whole: bool = True
    ) -> _Result:
        """Runs a function as one call, whose adapters keep their slots and their values until it returns.

        They are the request's, or else those of the running call, or else those of the block. `is_whole` is
        false for a part of the model that is called alone.
        """
        call = self.prepare()
        try:
            try:
                self.begin(call, request, is_whole=is_whole)
                return function()
            finally:
                self.end(call)
        except KeyboardInterrupt:
            self.end(call)  # It may have come as `end` began.
            raise

    def pin(self, request: Request, packed_adapters: Sequence[PackedAdapter]) -> Call:
        """Keeps a request's adapters in their slots, as they are, until `scheduler.end` of the result."""
        call = self.scheduler.pin(request, packed_adapters)
        try:
            self._check(call.choice)
        except BaseException:
            self.scheduler.end(call)
            raise
        return call

    def run_with(self, table: SlotTable, choice: Choice, function: Callable[[], _Result]) -> _Result:
        """Runs a function with slots that the caller has pinned, in a table that its CUDA graphs read."""
        call = self.prepare()
        try:
            with self.scheduler.lock:
                self.memory.join_stream()
            table.set(choice)
            call.state.choice, call.state.table = choice, table
            self.record()
            return function()
        finally:
            self.end(call)

    @torch_internals.never_traced
    def prepare(self) -> ThreadCall:
        """A call that has not begun, and so needs no `end` yet."""
        self.restore()
        return ThreadCall(self.local.state)

    @torch_internals.never_traced
    def begin(
        self,
        call: ThreadCall,
        request: Request | None = None,
        block: Block | None = None,
        is_whole: bool = True,
    ) -> None:
        """Starts a call, which `end` must end even if this raises."""
        self.before_call(request)
        if request is not None or block is not None or call.state.choice is None:
            self.scheduler.begin(call, request, block, is_whole)
            self._check(call.choice, is_whole)
        self.switch(call.choice)

    @torch_internals.never_traced
    def end(self, call: ThreadCall) -> None:
        """Ends a call. It is safe to repeat."""
        state = call.state
        state.choice, state.table, state.batch, state.row_map = call.before
        self.scheduler.end(call)
        if state.choice and not state.table.is_shared:
            state.table.set(state.choice)
        elif state.private_table is not None:
            state.private_table.unset()
        self.record()

    def switch(self, choice: Choice) -> None:
        """Goes on with other entries, for pages that the running call holds."""
        state, shared = self.local.state, self.scheduler.shared
        if self.memory.is_capturing():
            if shared.refusal or not choice.has_the_table_of(shared.choice):
                raise RuntimeError(
                    "a CUDA graph follows the only open pool.use: capture it without adapter_names, and "
                    "while no other thread or task has a block open"
                )
            self.scheduler.note_capture()
            table = shared
        else:
            if state.private_table is None:
                state.private_table = self.new_table()
            table = state.private_table
            table.set(choice)
        state.choice, state.table = choice, table
        if state.row_map is not None:
            state.row_map = RowMap(table, state.batch, self.memory.num_slots)
        self.record()

    def repeat(self, repeats: int, entries: torch.Tensor | None = None) -> None:
        """For the rest of the running call, each entry stands for `repeats` adjacent sequences.

        `entries` takes the place of the call's own: some of its rows, in any order.
        """
        choice = self.local.state.choice
        assert choice is not None
        entries = choice.entries if entries is None else entries
        self.switch(
            dataclasses.replace(choice, entries=entries, repeats=repeats, is_single=choice.is_uniform)
        )

    def follow(self, request: Request) -> None:
        """Goes on with another request, which names only adapters that the running call holds."""
        choice = self.local.state.choice
        assert choice is not None
        pages = dict(zip(self.request().distinct_names(), choice.pages, strict=True))
        slots = {name: page.slot for name, page in pages.items()}
        for name in request.blended_names():
            if (packed := pages[name].packed) is not None:
                check_blended(name, packed, "leave its strength at 1")
        self.switch(
            dataclasses.replace(
                choice,
                entries=request.entries(slots),
                is_single=request.is_single,
                is_uniform=request.simplified().is_single,
                blends=blends.table_of(request.blends, slots) if request.blends else None,
                width=request.width,
            )
        )

    def row_map(self) -> RowMap:
        """That of the running pass. A layer that is called alone gets one of its own."""
        state = self.local.state
        if state.row_map is not None:
            return state.row_map
        if state.table.refusal is not None:
            raise RuntimeError(state.table.refusal)
        return RowMap(state.table, state.batch, self.memory.num_slots)

    def new_table(self) -> SlotTable:
        table = SlotTable(self.memory, is_shared=False)
        with self.scheduler.lock:
            self._tables.add(table)
        return table

    @property
    def nbytes(self) -> int:
        """Of the threads' tables, and of the copies of slots that open blocks and running calls train on."""
        with self.scheduler.lock:
            tables, links = list(self._tables), list(self.scheduler.links)
        return sum(table.tensor.nbytes for table in tables) + sum(link.nbytes for link in links)

    @torch_internals.never_traced
    def check_result(self, result: object) -> None:
        for check in self.result_checks:
            check(self.local.state.table.choice, result)

    def _check(self, choice: Choice, is_whole: bool = True) -> None:
        for check in self.checks:
            check(choice)
        # A layer that is called alone cannot afford to read the weights of all the others.
        digests: Digests | None = {} if is_whole else None
        for page in choice.pages:
            if (packed := page.packed) is not None and packed.check_base is not None:
                packed.check_base(digests)

    # Serving needs none of these. Gradient checkpointing overrides them.

    def restore(self) -> None:
        """Called before a model or a layer reads the thread's state."""

    def before_call(self, request: Request | None) -> None:
        """Called before a call takes its adapters."""

    def record(self) -> None:
        """Called when the thread's state has changed."""

    def note_pass(self) -> None:
        """Called as a model or a layer starts to run."""

    def note_adapters(self, choice: Choice) -> None:
        """Called as a layer applies the adapters."""
