"""Gradient checkpointing runs layers again during backward, when another `use` may be open, or none.

Autograd numbers its nodes as it makes them. So the number of the node that asks for a recomputation tells
when the forward pass was, and a history tells which adapters were in use then. Each thread has its own
numbers, and a GPU's nodes run in a thread of autograd's, which cannot tell whose numbers they have.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lora_ops import _compat

_State = TypeVar("_State")

_MOST_SPANS = 1024
_CHECK = "_lora_ops_check"


class Moment(NamedTuple):
    """A place in a backward pass."""

    task: int
    node: int


def is_in_backward() -> bool:
    return _compat.backward_task() != -1


def moment() -> Moment:
    return Moment(_compat.backward_task(), _compat.running_node())


class History(Generic[_State]):
    """The latest states of each thread, by the numbers of the nodes that it made in them."""

    def __init__(self) -> None:
        self._spans: deque[tuple[weakref.ref[threading.Thread], range, _State]] = deque(maxlen=_MOST_SPANS)
        self._current: WeakKeyDictionary[threading.Thread, tuple[int, _State | None]] = WeakKeyDictionary()
        self._lock = threading.RLock()

    def enter(self, state: _State | None) -> None:
        """None for one that cannot be gone back to."""
        if is_in_backward():  # autograd's thread would seem to have made the nodes that it runs later
            return
        now, thread = _compat.next_node(), threading.current_thread()
        with self._lock:
            start, earlier = self._current.get(thread, (now, None))
            if now > start and earlier is not None:
                self._spans.append((weakref.ref(thread), range(start, now), earlier))
            self._current[thread] = now, state

    def at(self, node: int) -> tuple[_State | None, list[_State]]:
        """This thread's state when it made a node of that number, and those of other threads."""
        thread = threading.current_thread()
        with self._lock:
            ended = [(owner(), state) for owner, span, state in self._spans if node in span]
            current = [(owner, state) for owner, (start, state) in self._current.items() if node >= start]
            makers = {owner() for owner, _, _ in self._spans}
        own = next((state for owner, state in ended + current if owner is thread), None)
        # Another thread may never have got as far as this number, least of all one that only serves.
        unended = [(owner, state) for owner, state in current if own is None and owner in makers]
        found = ended + unended if ended or unended or own is not None else current
        return own, [state for owner, state in found if owner is not thread and state is not None]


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
    _compat.queue_after_backward(_Once(action))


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
