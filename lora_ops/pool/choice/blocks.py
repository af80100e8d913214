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

from lora_ops.pool.choice.choice import Choice
from lora_ops.pool.choice.request import Request

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

_NO_BLOCK = (
    "another thread, task or generator has a pool.use open, and this code is in none, so its adapters are "
    "unknown. Enter pool.use around it, with None for the base, or pass adapter_names. A streamer's thread "
    "takes pool.use(name)(model.generate) as its target"
)
_OUTLIVED = (
    "this task was started in a pool.use that has ended, so its adapters are unknown. Await it inside the "
    "block, enter pool.use in the task, or pass adapter_names"
)


def _runner() -> object:
    with contextlib.suppress(RuntimeError):
        if task := asyncio.current_task():
            return task
    return threading.current_thread()


@dataclass(eq=False)
class Block:
    request: Request
    has_gradients: bool
    # The frame of the generator that was running when it was entered. Any thread or task may resume that.
    generator: FrameType | None = None
    is_held_by_generator: bool = False  # itself, and not by a function that it has called
    runner: object = field(default_factory=_runner)  # the task or thread that entered it
    thread: threading.Thread = field(default_factory=threading.current_thread)
    owner: object = None  # the same for open blocks that one runner or generator has nested
    parent: "Block | None" = None
    blocks: "Blocks | None" = None  # None once it counts in no context
    choice: Choice = field(default_factory=Choice)

    def is_within(self, other: "Block") -> bool:
        return self.parent is other or (self.parent is not None and self.parent.is_within(other))

    def holder(self) -> object:
        return self.generator if self.is_held_by_generator else self.runner


# The blocks of all pools that this thread or task has entered, or was started in.
_ENTERED: ContextVar[tuple[Block, ...]] = ContextVar("lora_ops_blocks", default=())


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_contextlib(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals is vars(contextlib)


def generator_of(caller: FrameType) -> tuple[FrameType | None, bool]:
    """`generator` and `is_held_by_generator`, for a block that this frame enters."""
    is_held, is_in_coroutine = True, False
    for frame in _stack(caller):
        flags = frame.f_code.co_flags
        if flags & _GENERATOR:
            # A `contextmanager` enters it for its user.
            if not _is_contextlib(frame.f_back):
                return frame, is_held
        elif is_in_coroutine and not flags & inspect.CO_COROUTINE:
            break  # the event loop, which all tasks have below them
        else:
            is_held &= _is_contextlib(frame)
            is_in_coroutine = bool(flags & inspect.CO_COROUTINE)
    return None, False


class Blocks:
    """Not locked: the scheduler does that."""

    def __init__(self) -> None:
        self.open: tuple[Block, ...] = ()

    def find_owner(self, block: Block) -> None:
        """One thread can enter blocks for several requests, each in a context or a generator of its own."""
        parent = block.parent = self._innermost()
        if parent is not None and parent.owner is None:
            parent = block.parent = None
        if parent is not None and parent is self._last_of(parent.owner) and parent.holder() is block.holder():
            block.owner = parent.owner
        else:
            block.owner = object()

    def add(self, block: Block) -> None:
        block.blocks = self
        # Of the blocks that have ended, one is enough to tell that this task has outlived it.
        entered = [other for other in _ENTERED.get() if other.blocks is not None]
        ended = [other for other in entered if other.blocks is self and other.owner is None]
        _ENTERED.set((*(other for other in entered if other not in ended[:-1]), block))
        self.open += (block,)

    def remove(self, block: Block) -> bool:
        """Returns whether it was the last that its owner had entered. It is safe to repeat."""
        is_last = block not in self.open or self._last_of(block.owner) is block
        self.open = tuple(other for other in self.open if other is not block)
        _ENTERED.set(tuple(other for other in _ENTERED.get() if other is not block))
        # Otherwise the only contexts that still have it are those of tasks that were started in it.
        if block.is_held_by_generator or block.runner not in (None, _runner()):
            block.blocks = None
        for other in self.open:
            if other.parent is block:
                other.parent = block.parent
        block.owner = block.generator = block.runner = block.parent = None
        return is_last

    def have_one_owner(self) -> bool:
        return all(block.owner is self.open[0].owner for block in self.open)

    def current(self) -> Block | None:
        """The running code's own block, or None for the base. It never follows another's."""
        if (block := self._innermost()) is not None:
            if block.owner is None:
                raise RuntimeError(_OUTLIVED)
            return block
        if self.open:
            raise RuntimeError(_NO_BLOCK)
        return None

    def _last_of(self, owner: object) -> Block | None:
        return next((block for block in reversed(self.open) if block.owner is owner), None)

    def _innermost(self) -> Block | None:
        entered = self._in_context()
        if by_frame := {block.generator: block for block in self.open if block.generator is not None}:
            running = next((by_frame[frame] for frame in _stack(sys._getframe()) if frame in by_frame), None)
            if running is not None and not (entered and entered.is_within(running)):
                return running
        return entered

    def _in_context(self) -> Block | None:
        """A suspended generator's block stays in the context of whoever resumed it, and must not count."""
        entered = [block for block in _ENTERED.get() if block.blocks is self]
        if not entered:
            return None
        *earlier, last = entered
        if last.generator is None:
            return last
        is_inherited = not last.is_held_by_generator and last.runner is not _runner()
        return last if is_inherited and all(last.is_within(block) for block in earlier) else None
