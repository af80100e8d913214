"""What `pool.use` returns: a context manager that also decorates functions of every kind."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lora_ops.pool.slots.blocks import Block, generator_of
from lora_ops.pool.slots.choice import Names, Request
from lora_ops.pool.slots.selection import Entered, Selection

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Use:
    def __init__(self, selection: Callable[[], Selection], names: Names, index: Tensor | None) -> None:
        self._arguments = selection, names, index
        self._open: tuple[Selection, Block, Entered | None] | None = None

    def __enter__(self) -> None:
        if self._open is not None:
            raise RuntimeError("this pool.use is open already: call pool.use once for each block")
        attached, names, index = self._arguments
        selection = attached()
        block = Block(
            Request.of(names, index), not torch.is_inference_mode_enabled(), *generator_of(sys._getframe(1))
        )
        self._open = selection, block, selection.open(block)

    def __exit__(self, *_: object) -> None:
        assert self._open is not None
        (selection, block, entered), self._open = self._open, None
        selection.close(block, entered)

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
