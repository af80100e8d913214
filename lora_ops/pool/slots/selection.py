"""The choice of adapters that each thread's model calls run with."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lora_ops import _compat
from lora_ops.pool.slots import adapter
from lora_ops.pool.slots.blocks import Block
from lora_ops.pool.slots.choice import Choice, Request
from lora_ops.pool.slots.inputs import Batch
from lora_ops.pool.slots.paging import Pager
from lora_ops.pool.slots.rows import RowMap
from lora_ops.pool.slots.scheduler import Call, Scheduler, finish
from lora_ops.pool.slots.table import SlotTable
from lora_ops.pool.training import recomputation

_ONE_THREAD = "with gradient checkpointing, run all passes that have gradients in one thread"


class ThreadState:
    def __init__(self, shared: SlotTable) -> None:
        # Outside a call, only traced code reads a table, and it takes the shared one.
        self.table = shared
        self.own_table: SlotTable | None = None
        self.choice: Choice | None = None  # of the running call
        self.batch = Batch()
        self.row_map: RowMap | None = None  # of the running forward pass
        self.restored: recomputation.Moment | None = None
        self.called: set[object] = set()  # among the layers whose parents may only read them
        self.has_skipped_gradients = False  # a layer ran without them, as in a reentrant checkpoint


class _Local(threading.local):
    def __init__(self, shared: SlotTable) -> None:
        self.state = ThreadState(shared)


class Entered(NamedTuple):
    """A call, and the thread's state before it."""

    call: Call
    state: ThreadState
    choice: Choice | None
    table: SlotTable
    batch: Batch
    row_map: RowMap | None


class Selection:
    def __init__(self, pager: Pager) -> None:
        self.pager, self.memory, self.scheduler = pager, pager.memory, Scheduler(pager)
        self.local = _Local(self.scheduler.shared)
        # For changes to the set of adapters, which take too long to hold up the calls.
        self.loading = threading.RLock()
        # Each is given a choice before a block or a call runs with it, and may refuse it.
        self.checks: list[Callable[[Choice], None]] = []
        self.batched_adapter: object = None  # whose results the cache of continuous batching holds
        self.is_detached = False
        self._history: recomputation.History[tuple[Choice, Batch]] = recomputation.History()
        recomputation.watch(self.scheduler.shared.tensor, self._check_graph)
        adapter.call_after_steps(self.refresh)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is outside any `use`."""
        return Selection, (self.pager,), {"checks": self.checks}

    # Blocks

    def open(self, block: Block) -> Entered | None:
        """A block that begins within a running call takes over from it."""
        _refuse_recomputation("pool.use cannot be entered")
        self._history.enter(None)
        try:
            self.scheduler.open(block)
            self._check(block.choice)
            return self.begin(block=block) if self.local.state.choice else None
        except BaseException:
            self.scheduler.close(block)
            raise
        finally:
            self.record()

    def close(self, block: Block, entered: Entered | None) -> None:
        if entered:
            self.end(entered)
        is_in_order = self.scheduler.close(block)
        self.record()
        if not is_in_order:
            raise RuntimeError("a pool.use ended before one that was entered inside it")

    def refresh(self) -> None:
        self.scheduler.refresh()
        self.record()

    # Calls

    @_compat.never_traced
    def enter(self, adapter_names: Any = None) -> Entered | None:
        """Begin a call, unless one is running already and there are no names to override it."""
        self.restore_for_recomputation()
        if adapter_names is None:
            return None if self.local.state.choice else self.begin()
        _refuse_recomputation("adapter_names cannot be passed")
        return self.begin(Request.of_adapter_names(adapter_names))

    @_compat.never_traced
    def begin(
        self, request: Request | None = None, block: Block | None = None, held: Choice | None = None
    ) -> Entered:
        """With the request's adapters, a choice that an enclosing call holds, or else those of the block."""
        state, scheduler = self.local.state, self.scheduler
        entered = Entered(
            Call(held or state.table.choice), state, state.choice, state.table, state.batch, state.row_map
        )
        try:
            if state.choice is None:
                self._catch_up()
            self._history.enter(None)
            if held is None:
                scheduler.begin(entered.call, request, block)
                self._check(entered.call.choice)
            self.switch(entered.call.choice)
        except BaseException:
            self.end(entered)
            raise
        return entered

    @_compat.never_traced
    def end(self, entered: Entered | None) -> None:
        if entered is not None:
            finish(functools.partial(self._end, entered))

    def _end(self, entered: Entered) -> None:
        state = entered.state
        state.choice, state.table, state.batch, state.row_map = entered[2:]
        self.scheduler.end(entered.call)
        if state.choice and not state.table.is_shared:
            state.table.set(state.choice)
        self.record()

    def switch(self, choice: Choice) -> None:
        """Go on with other entries, for pages that the running call holds."""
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
            if state.own_table is None:
                state.own_table = SlotTable(self.memory, is_shared=False)
                recomputation.watch(state.own_table.tensor, self._check_graph)
            table = state.own_table
            table.set(choice)
        state.choice, state.table = choice, table
        if state.row_map is not None:
            state.row_map = RowMap(table, state.batch, self.memory.num_slots)
        self.record()

    def repeat(self, repeats: int, entries: torch.Tensor | None = None) -> None:
        """For `generate`, which repeats each prompt in place for its beams or its returned sequences."""
        choice = self.local.state.choice
        assert choice is not None
        entries = choice.entries if entries is None else entries
        self.switch(
            dataclasses.replace(choice, entries=entries, repeats=repeats, is_single=choice.is_uniform)
        )

    def row_map(self) -> RowMap:
        """That of the running pass. A layer that is called alone gets one of its own."""
        state = self.local.state
        if state.row_map is not None:
            return state.row_map
        if state.table.refusal is not None:
            raise RuntimeError(state.table.refusal)
        return RowMap(state.table, state.batch, self.memory.num_slots)

    def _check(self, choice: Choice) -> None:
        for check in self.checks:
            check(choice)

    # Gradient checkpointing

    @_compat.never_traced
    def record(self) -> None:
        """Note the state that the autograd nodes from now on are made in."""
        state = self.local.state
        if state.restored is None:
            choice = state.choice or self._idle_choice()
            self._history.enter((choice, state.batch) if choice else None)

    def _catch_up(self) -> None:
        """Since this thread's last call, another may have closed or opened the block that it follows."""
        recorded, idle = self._history.present(), self._idle_choice()
        if recorded is None or idle is None or _differ(recorded[0], idle):
            # A reentrant checkpoint makes its node just before it calls its function.
            is_in_checkpoint = _compat.is_in_function_forward()
            self._history.correct((idle, self.local.state.batch) if idle and is_in_checkpoint else None)

    def note_pass(self) -> None:
        """Of the model or a layer. A thread that only serves then never passes for the one that trains."""
        if not _compat.is_tracing() and (torch.is_grad_enabled() or _compat.is_in_function_forward()):
            self._history.note_training()

    def _idle_choice(self) -> Choice | None:
        """None if tasks take turns in this thread, since we do not see them do so."""
        blocks, thread = self.scheduler.blocks.open, threading.current_thread()
        own = [block for block in blocks if block.thread is thread] or blocks
        if any(block.owner is not own[0].owner for block in own):
            return None
        return own[-1].choice if own else self.scheduler.choice_of(None)

    def restore_for_recomputation(self) -> None:
        """If backward is recomputing a forward pass, go back to that pass's state until backward ends."""
        if _compat.is_tracing() or not recomputation.is_in_backward():
            return
        state, moment = self.local.state, recomputation.moment()
        if self._is_restored_for(state, moment):
            return
        with self.scheduler.lock:
            choice, batch = self._state_at(moment)
            if state.restored is not None and choice is state.choice and batch is state.batch:
                state.restored = moment
                return
            # As a call, so that its slots stay.
            entered = Entered(Call(choice), state, state.choice, state.table, state.batch, state.row_map)
            self.scheduler.hold(entered.call)
        if state.restored is None:
            recomputation.after_backward(functools.partial(self._end_recomputation, entered))
        else:
            recomputation.after_backward(functools.partial(self.scheduler.end, entered.call))
        state.restored, state.batch = moment, batch
        state.row_map = RowMap(state.table, batch, self.memory.num_slots)
        self.switch(choice)

    def _is_restored_for(self, state: ThreadState, moment: recomputation.Moment) -> bool:
        """A backward pass within another runs on nodes that the outer one's recomputation has made."""
        if state.restored is None or moment.task == state.restored.task:
            return moment == state.restored
        if self._history.runs_for_several():
            raise RuntimeError(f"another thread's backward pass may be running on this device: {_ONE_THREAD}")
        return True

    def _end_recomputation(self, entered: Entered) -> None:
        entered.state.restored = None
        self._end(entered)

    def _state_at(self, moment: recomputation.Moment) -> tuple[Choice, Batch]:
        own, others = self._history.at(moment.node)
        found = [state for state in others if state is not None and state[0].is_intact]
        if own is None:
            found = found if len(found) == len(others) else []  # any of them may be the one
        else:
            # Each thread has its own numbers. One that is inside the block has made the pass itself.
            idle = self._idle_choice()
            is_certain = bool(own[0].pages) and idle is not None and idle.entries is own[0].entries
            found = [own] if is_certain else [own, *found]
        if not found or any(_differ(state[0], found[0][0]) for state in found) or not found[0][0].is_intact:
            raise RuntimeError(
                "the adapters were loaded, unloaded, paged or updated between this forward pass and its "
                f"backward pass, or another thread or task used them: call backward first, and {_ONE_THREAD}"
            )
        return found[0]

    def _check_graph(self) -> None:
        """Compiled code with gradients is running. It has taken its inputs: it is too late to change them."""
        self.memory.is_differentiated_in_graphs = True
        self._history.note_training()
        state, moment = self.local.state, recomputation.moment()
        if not recomputation.is_in_backward() or self._is_restored_for(state, moment):
            return
        if _differ(self._state_at(moment)[0], state.table.choice):
            raise RuntimeError(
                "backward is recomputing compiled code with other adapters than its forward pass had. Call "
                "backward inside that pass's pool.use, or put the checkpoint inside the compiled code"
            )


def _differ(one: Choice, other: Choice) -> bool:
    return one.entries is not other.entries and bool(one.pages or other.pages)


def _refuse_recomputation(what: str) -> None:
    if recomputation.is_in_backward():
        raise RuntimeError(f"{what} in a checkpointed function: enter pool.use outside")
