"""The open `use` blocks, and which of them the running code belongs to."""

import asyncio
import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType

from lora_ops.pool.slots.choice import Choice, Request

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

SEVERAL_OWNERS = (
    "several threads, tasks or generators have a pool.use open, and this code is in none of them, so its "
    "adapters are unknown. Enter pool.use around it, with None for the base, or pass adapter_names"
)
_OUTLIVED = (
    "this task was started in a pool.use that has ended, and another is open: enter pool.use in the task"
)


@dataclass(eq=False)
class Block:
    request: Request
    has_gradients: bool
    # The thread or task that entered it, or the frame of a generator, which others may resume.
    owner: object = None
    thread: threading.Thread = field(default_factory=threading.current_thread)
    parent: "Block | None" = None
    blocks: "Blocks | None" = None
    choice: Choice = field(default_factory=Choice)
    is_in_generator: bool = False

    def is_within(self, other: "Block") -> bool:
        return self.parent is other or (self.parent is not None and self.parent.is_within(other))


# The blocks of all pools that this thread or task has entered, or was started in.
_ENTERED: ContextVar[tuple[Block, ...]] = ContextVar("lora_ops_blocks", default=())


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_contextlib(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals is vars(contextlib)


def owner_of(caller: FrameType) -> object:
    """For a block that this frame enters. One entered for a `contextmanager` is its user's."""
    user = next(own for own in _stack(caller) if not (_is_contextlib(own) or _is_contextlib(own.f_back)))
    for frame in _stack(caller):
        # A function that contextlib merely calls, as its decorators do, ends the block before it returns.
        if not (_is_contextlib(frame) or frame.f_code.co_flags & _GENERATOR):
            break
        if frame is user:
            return frame
    with contextlib.suppress(RuntimeError):
        if task := asyncio.current_task():
            return task
    return threading.current_thread()


class Blocks:
    """Not locked: the scheduler does that."""

    def __init__(self) -> None:
        self.open: tuple[Block, ...] = ()

    def add(self, block: Block) -> None:
        block.blocks, block.parent = self, self._own()
        block.is_in_generator = isinstance(block.owner, FrameType)
        # A generator may have ended its block in another context.
        kept = (own for own in _ENTERED.get() if not own.is_in_generator or own.owner is not None)
        _ENTERED.set((*kept, block))
        self.open += (block,)

    def remove(self, block: Block) -> bool:
        """Returns whether it was the last that its owner had entered."""
        last = next((own for own in reversed(self.open) if own.owner is block.owner), block)
        self.open = tuple(own for own in self.open if own is not block)
        _ENTERED.set(tuple(own for own in _ENTERED.get() if own is not block))
        block.owner = None
        return last is block

    def have_one_owner(self) -> bool:
        return all(block.owner is self.open[0].owner for block in self.open)

    def current(self) -> Block | None:
        """The running code's own block, or else the only owner's."""
        if not self.open:
            return None
        own = self._own()
        if own is not None and own.owner is None:
            raise RuntimeError(_OUTLIVED)
        if own is None and not self.have_one_owner():
            raise RuntimeError(SEVERAL_OWNERS)
        return own or self.open[-1]

    def _own(self) -> Block | None:
        entered = None
        for block in _ENTERED.get():
            if block.blocks is self and not (block.is_in_generator and block.owner is None):
                entered = block
        # A suspended generator's block stays in the context of whoever resumed it last.
        if entered is not None and entered.is_in_generator:
            entered = None
        if by_frame := {block.owner: block for block in self.open if block.is_in_generator}:
            running = next((by_frame[own] for own in _stack(sys._getframe()) if own in by_frame), None)
            if running is not None and not (entered and entered.is_within(running)):
                return running
        return entered
