"""Gives gradient checkpointing's recomputations the adapters that their forward passes had."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lora_ops.pool import torch_internals
from lora_ops.pool.choice.blocks import Block
from lora_ops.pool.choice.choice import Choice
from lora_ops.pool.choice.inputs import PassInputs
from lora_ops.pool.choice.request import Request
from lora_ops.pool.choice.rows import RowMap
from lora_ops.pool.choice.selection import Selection, ThreadCall
from lora_ops.pool.choice.table import SlotTable, watch
from lora_ops.pool.store import adapter
from lora_ops.pool.store.adapter import Page
from lora_ops.pool.store.paging import Pager
from lora_ops.pool.training import history

_ONE_THREAD = "with gradient checkpointing, run all passes that have gradients in one thread"

# Stands in the history for every state whose slots have been written since.
_LOST = Choice(torch.zeros(1, 1), pages=(Page(0, None, None, 0, False, is_intact=False),)), PassInputs()


@dataclass
class _Progress:
    """Where one thread is in its forward and backward passes."""

    restored: history.Moment | None = None  # for which the thread has gone back to an earlier state
    is_training: bool = False  # the history knows that, and is slower to ask
    has_skipped_gradients: bool = False  # a layer ran without them, as in a reentrant checkpoint


class _ThreadProgress(threading.local):
    def __init__(self) -> None:
        self.progress = _Progress()


class RecordingSelection(Selection):
    """Records each thread's choices, and goes back to one when backward runs its layers again."""

    def __init__(self, pager: Pager) -> None:
        super().__init__(pager)
        self._history: history.History[tuple[Choice, PassInputs]] = history.History()
        self._thread = _ThreadProgress()
        self._writes = 0  # of the slots, when the history last let go of what they had held
        watch(self.scheduler.shared.tensor, self._check_graph)
        adapter.call_after_steps(self.refresh)

    def new_table(self) -> SlotTable:
        table = super().new_table()
        watch(table.tensor, self._check_graph)
        return table

    def open(self, block: Block) -> None:
        _refuse_recomputation("pool.use cannot be entered")
        self._history.enter(None)
        super().open(block)
        self.record()

    def close(self, block: Block) -> bool:
        is_in_order = super().close(block)
        self.record()
        return is_in_order

    def before_call(self, request: Request | None) -> None:
        if request is not None:
            _refuse_recomputation("adapter_names cannot be passed")
        if self.local.state.choice is None:
            self._thread.progress.has_skipped_gradients = False
            self._catch_up()
        self._history.enter(None)

    def note_adapters(self, choice: Choice) -> None:
        if torch.is_grad_enabled():
            self.memory.differentiated.update([page.slot for page in choice.pages])
        else:
            self._thread.progress.has_skipped_gradients = True

    def check_detach(self, choice: Choice, result: object) -> None:
        """After `detach`, a reentrant checkpoint would recompute the base alone, and nothing would notice."""
        if self._thread.progress.has_skipped_gradients and choice.pages:
            before_backward(result, self._check_attached)

    def _check_attached(self) -> None:
        if self.is_detached:
            raise RuntimeError("the pool was detached before this checkpointed backward pass: call it first")

    @torch_internals.never_traced
    def record(self) -> None:
        """Note the state that the autograd nodes from now on are made in."""
        state = self.local.state
        if self._writes != self.memory.writes:
            self._writes = self.memory.writes
            self._history.replace(lambda state: bool(state[0].pages) and not state[0].is_intact, _LOST)
        if self._thread.progress.restored is None:
            choice = state.choice or self._idle_choice()
            self._history.enter((choice, _needed(choice, state.batch)) if choice else None)

    def _catch_up(self) -> None:
        """Since this thread's last call, another may have closed or opened the block that it follows."""
        recorded, idle = self._history.present(), self._idle_choice()
        if recorded is None or idle is None or _differ(recorded[0], idle):
            # A reentrant checkpoint makes its node just before it calls its function.
            is_in_checkpoint = torch_internals.is_in_function_forward()
            self._history.correct((idle, self.local.state.batch) if idle and is_in_checkpoint else None)

    def note_pass(self) -> None:
        """Of the model or a layer. A thread that only serves then never passes for the one that trains."""
        if torch_internals.is_tracing() or self._thread.progress.is_training:
            return
        if torch.is_grad_enabled() or torch_internals.is_in_function_forward():
            self._thread.progress.is_training = self._history.note_training()

    def _idle_choice(self) -> Choice | None:
        """None if tasks take turns in this thread, since we do not see them do so."""
        blocks, thread = self.scheduler.blocks.open, threading.current_thread()
        followed = [block for block in blocks if block.thread is thread] or blocks
        if any(block.owner is not followed[0].owner for block in followed):
            return None
        return followed[-1].choice if followed else self.scheduler.choice_of(None)

    def restore(self) -> None:
        """If backward is recomputing a forward pass, go back to that pass's state until backward ends."""
        if torch_internals.is_tracing() or not history.is_in_backward():
            return
        state, progress, moment = self.local.state, self._thread.progress, history.moment()
        if self._is_restored_for(moment):
            return
        with self.scheduler.lock:
            choice, batch = self._state_at(moment)
            if progress.restored is not None and choice is state.choice and batch is state.batch:
                progress.restored = moment
                return
            # As a call, so that its slots stay.
            call = ThreadCall(state)
            call.choice = choice
            self.scheduler.hold(call)
        if progress.restored is None:
            history.after_backward(functools.partial(self._end_recomputation, progress, call))
        else:
            history.after_backward(functools.partial(self.scheduler.end, call))
        progress.restored, state.batch = moment, batch
        state.row_map = RowMap(state.table, batch, self.memory.num_slots)
        self.switch(choice)

    def _is_restored_for(self, moment: history.Moment) -> bool:
        """A backward pass within another runs on nodes that the outer one's recomputation has made."""
        progress = self._thread.progress
        if progress.restored is None or moment.task == progress.restored.task:
            return moment == progress.restored
        if self._history.runs_for_several():
            raise RuntimeError(f"another thread's backward pass may be running on this device: {_ONE_THREAD}")
        return True

    def _end_recomputation(self, progress: _Progress, call: ThreadCall) -> None:
        progress.restored = None
        self.end(call)

    def _state_at(self, moment: history.Moment) -> tuple[Choice, PassInputs]:
        recorded, others = self._history.at(moment.node)
        found = [state for state in others if state is not None and state[0].is_intact]
        if recorded is None:
            found = found if len(found) == len(others) else []  # any of them may be the one
        else:
            # Each thread has its own numbers. One that is inside the block has made the pass itself.
            idle = self._idle_choice()
            is_certain = bool(recorded[0].pages) and idle is not None and idle.entries is recorded[0].entries
            found = [recorded] if is_certain else [recorded, *found]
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
        state, moment = self.local.state, history.moment()
        if not history.is_in_backward() or self._is_restored_for(moment):
            return
        if _differ(self._state_at(moment)[0], state.table.choice):
            raise RuntimeError(
                "backward is recomputing compiled code with other adapters than its forward pass had. Call "
                "backward inside that pass's pool.use, or put the checkpoint inside the compiled code"
            )


def _needed(choice: Choice, batch: PassInputs) -> PassInputs:
    """Without the tensors that no recomputation reads, since the history would keep them for long."""
    prompts = batch.prompts
    if prompts is None or batch.media is not None:
        return batch
    is_packed = len(choice.entries) > prompts.sequences
    prompts = prompts._replace(ids=None, positions=prompts.positions if is_packed else None)
    return batch._replace(prompts=prompts)


def _differ(one: Choice, other: Choice) -> bool:
    return one.entries is not other.entries and bool(one.pages or other.pages)


def _refuse_recomputation(what: str) -> None:
    if history.is_in_backward():
        raise RuntimeError(f"{what} in a checkpointed function: enter pool.use outside")


def before_backward(result: object, check: Callable[[], None]) -> None:
    """Runs `check` when a backward pass reaches any tensor of a call's result."""
    for tensor in torch_internals.tensors_in(result):
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda _: check())
