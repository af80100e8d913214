"""Gradient checkpointing runs layers again during backward, when another `use` may be open, or none.

Autograd numbers its nodes as it makes them. So the number of the node that asks for a recomputation tells
when the forward pass was, and a history tells which adapters were in use then.

Each thread has its own numbers, and a node does not say whose it has. A CPU's nodes run in the thread that
called backward, which has most likely made them. A GPU's run in a thread of autograd's, which has not.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from lora_ops.pool import torch_internals

_State = TypeVar("_State")

_MOST_SPANS = 1024


class Moment(NamedTuple):
    """A place in a backward pass."""

    task: int
    node: int


def is_in_backward() -> bool:
    return torch_internals.backward_task() != -1


def moment() -> Moment:
    return Moment(torch_internals.backward_task(), torch_internals.running_node())


@dataclass(eq=False)
class _Thread(Generic[_State]):
    start: int = 0  # of its present state
    state: _State | None = None
    forgotten: int = 0  # its states before this number have left the history
    is_training: bool = False  # it has run a forward pass that backward may come to


@dataclass(eq=False)
class _Span(Generic[_State]):
    """The numbers of the nodes that one thread made in one state."""

    thread: _Thread[_State]
    nodes: range
    state: _State | None


class History(Generic[_State]):
    """The latest states of each thread, by the numbers of the nodes that it made in them."""

    def __init__(self) -> None:
        self._spans: deque[_Span[_State]] = deque()
        self._threads: WeakKeyDictionary[threading.Thread, _Thread[_State]] = WeakKeyDictionary()
        self._lock = threading.RLock()

    def _this_thread(self) -> _Thread[_State]:
        thread = threading.current_thread()
        if (record := self._threads.get(thread)) is None:
            with self._lock:
                record = self._threads[thread] = _Thread()
        return record

    def present(self) -> _State | None:
        return self._this_thread().state

    def correct(self, of_last_node: _State | None) -> None:
        """The present state has been out of date since some node that cannot be told."""
        record = self._this_thread()
        record.state = None
        self.enter(of_last_node, max(record.start, torch_internals.next_node() - 1))

    def enter(self, state: _State | None, start: int | None = None) -> None:
        """None for one that cannot be gone back to."""
        now, record = torch_internals.next_node() if start is None else start, self._this_thread()
        with self._lock:
            if now > record.start:
                self._spans.append(_Span(record, range(record.start, now), record.state))
            record.start, record.state = now, state
            if len(self._spans) > _MOST_SPANS:
                oldest = self._spans.popleft()
                oldest.thread.forgotten = oldest.nodes.stop

    def replace(self, is_lost: Callable[[_State], bool], stand_in: _State) -> None:
        """Lets go of the past states that cannot be gone back to any more."""
        with self._lock:
            for span in self._spans:
                if span.state is not None and span.state is not stand_in and is_lost(span.state):
                    span.state = stand_in

    def note_training(self) -> bool:
        """Marks this thread as one that trains, unless it only recomputes. Returns whether it did."""
        if is_in_backward():
            return False
        self._this_thread().is_training = True
        return True

    def _candidates(self) -> set[_Thread[_State]]:
        """The threads that can have made a node which asks for a recomputation."""
        threads = {*self._threads.values(), *(span.thread for span in self._spans)}
        training = {thread for thread in threads if thread.is_training}
        # The forward pass of a reentrant checkpoint around compiled code runs none of our Python.
        return training or {thread for thread in threads if thread.start or thread.state is not None}

    def runs_for_several(self) -> bool:
        """Whether this thread may be taking turns between the backward passes of others."""
        with self._lock:
            return (
                not self._this_thread().is_training
                and sum(thread.is_training for thread in self._candidates()) > 1
            )

    def at(self, node: int) -> tuple[_State | None, list[_State | None]]:
        """This thread's state when it made a node of that number, and those of the other candidates.

        Among the others, None is a state that is unknown.
        """
        with self._lock:
            caller, threads = self._this_thread(), self._candidates()
            ended = {
                span.thread: span.state
                for span in self._spans
                if node in span.nodes and span.thread in threads
            }
            found = {owner: owner.state for owner in threads if node >= owner.start} | ended
            if (state := found.get(caller)) is not None:
                # Another thread may never have got as far as this number.
                return state, [ended[owner] for owner in ended if owner is not caller]
            return None, [*found.values(), *(None for owner in threads if node < owner.forgotten)]


class _Once:
    """Autograd drops its callbacks without a call when backward raises."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._actions = [action]

    def __call__(self) -> None:
        while self._actions:
            self._actions.pop()()

    __del__ = __call__


def after_backward(action: Callable[[], None]) -> None:
    """Run it when the current backward pass has ended, in success or not."""
    torch_internals.queue_after_backward(_Once(action))
