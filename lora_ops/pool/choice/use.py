"""What `pool.use` returns: a context manager that also decorates functions of every kind."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lora_ops.pool.choice.blocks import Block, generator_of
from lora_ops.pool.choice.request import Names, Request
from lora_ops.pool.choice.selection import Selection, ThreadCall

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Exit:
    """`Use.__exit__`, which ends the block even if Ctrl-C comes just before it would have run.

    A `with` statement looks it up before it enters, and drops it however it leaves. So it gets an object of
    its own, whose end is the block's end at the latest. No traceback can keep that object alive.
    """

    def __get__(self, use: "Use | None", _: type) -> Callable[..., None]:
        if use is None:
            return Use._exit
        method = functools.partial(Use._exit, use)
        if use._open is None:
            use._watch = weakref.ref(method, use._close)
        return method


class Use:
    """One `pool.use`."""

    def __init__(self, selection: Callable[[], Selection], names: Names, index: Tensor | None) -> None:
        self._arguments = selection, names, index
        # With the call that it starts if it begins within another, from which it then takes over.
        self._open: tuple[Selection, Block, ThreadCall | None] | None = None
        self._watch: object = None

    def __enter__(self) -> None:
        if self._open is not None:
            raise RuntimeError("this pool.use is open already: call pool.use once for each block")
        attached, names, index = self._arguments
        selection = attached()
        block = Block(
            Request.of(names, index), not torch.is_inference_mode_enabled(), *generator_of(sys._getframe(1))
        )
        call = ThreadCall(selection.local.state) if selection.local.state.choice else None
        try:
            self._open = selection, block, call
            selection.open(block)
            if call is not None:
                selection.begin(call, block=block)
        except BaseException:
            self._close()
            raise

    def _exit(self, *_: object) -> None:
        if not self._close():
            raise RuntimeError("a pool.use ended before one that was entered inside it")

    __exit__ = _Exit()

    def _close(self, _: object = None) -> bool:
        """Returns whether the block ended in order. It is safe to repeat."""
        is_in_order = True
        if self._open is not None:
            selection, block, call = self._open
            if call is not None:
                selection.end(call)
            is_in_order = selection.close(block)
        self._open = self._watch = None
        return is_in_order

    def __call__(self, function: _Function) -> _Function:
        """The block must span the function's body, which for some kinds runs after the call has returned."""
        use = functools.partial(Use, *self._arguments)

        def plain(*args: Any, **kwargs: Any) -> Any:
            with use():
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with use():
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            with use():
                return (yield from function(*args, **kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> Any:
            with use():
                async with aclosing(function(*args, **kwargs)) as items:
                    resume: Any = items.asend(None)
                    while True:
                        try:
                            item = await resume
                        except StopAsyncIteration:
                            return
                        try:
                            resume = items.asend((yield item))
                        except Exception as error:
                            resume = items.athrow(error)

        wrapper: Callable[..., Any] = plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.isasyncgenfunction(function):
            wrapper = async_generator
        return cast(_Function, functools.wraps(function)(wrapper))
