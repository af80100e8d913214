"""Gradient checkpointing runs layers again during backward, when another `use` may be open, or none.

Autograd numbers its nodes as it makes them. So the number of the node that asks for a recomputation tells
when the forward pass was, and a history tells which adapters were in use then.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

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
    """The states since the slots were last written. No earlier one can be recomputed."""

    def __init__(self) -> None:
        self._spans: deque[tuple[range, _State]] = deque(maxlen=_MOST_SPANS)
        self._revision = self._thread = self._start = -1
        self._current: _State

    def enter(self, state: _State, revision: int) -> None:
        # Each thread has its own numbers.
        now, thread = _compat.next_node(), threading.get_ident()
        if revision != self._revision:
            self._spans.clear()
        elif thread == self._thread and now > self._start:
            self._spans.append((range(self._start, now), self._current))
        self._revision, self._thread, self._start, self._current = revision, thread, now, state

    def at(self, node: int, revision: int) -> _State:
        found = [state for span, state in self._spans if node in span]
        if not found and node >= self._start:
            found = [self._current]
        if revision != self._revision or len(found) != 1:
            raise RuntimeError(
                "the adapters were loaded, unloaded, paged or updated between this forward pass and its "
                "backward pass, or another thread used them: call backward first"
            )
        return found[0]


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
    torch.autograd.Variable._execution_engine.queue_callback(_Once(action))


def watch(tensor: Tensor, check: Callable[[], None]) -> None:
    """Have `watched_copy` call `check` when it reads this tensor during a backward pass."""
    setattr(tensor, _CHECK, check)


@torch.library.custom_op("lora_ops_internal::watched_copy", mutates_args=())
def watched_copy(tensor: Tensor) -> Tensor:
    """An op, since no other Python of ours runs when a compiled graph is recomputed."""
    if is_in_backward() and hasattr(tensor, _CHECK):
        getattr(tensor, _CHECK)()
    return tensor.clone()


@watched_copy.register_fake
def _(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor)
