"""Launches a kernel without binding its arguments anew, which would take a third of an eager call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops import _compat
from lora_ops.tuning.configs import Config

_MOST_KNOWN = 1 << 14

# The compiled kernels, by all that Triton specialises on, and never by address.
known: dict[tuple[Any, ...], Any] = {}
_listed: ContextVar[list[Any] | None] = ContextVar("launches", default=None)
_only_compiles = ContextVar("only_compiles", default=False)


@contextmanager
def listed() -> Iterator[list[tuple[Any, tuple[Any, ...]]]]:
    """Collects each launch, as a function that repeats it or None, and its arguments."""
    launches: list[Any] = []
    token = _listed.set(launches)
    try:
        yield launches
    finally:
        _listed.reset(token)


@contextmanager
def only_compiling() -> Iterator[None]:
    token = _only_compiles.set(True)
    try:
        yield
    finally:
        _only_compiles.reset(token)


def leaves_of(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for value in arguments:
        yield from leaves_of(value) if isinstance(value, tuple) else [value]


def _traits(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        [
            value.value if (kind := type(value)) is tl.constexpr
            else value if value is None or kind is int or kind is bool
            else _traits(value) if isinstance(value, tuple)
            else (value.dtype, value.data_ptr() % 16) if isinstance(value, Tensor)
            else (value.base.dtype, *value.block_shape)
            for value in arguments
        ]
    )  # fmt: skip


def options_of(config: Config, starts_early: bool = False) -> dict[str, Any]:
    """Triton's options. Other vendors refuse the last two, even when they are off.

    An op's first launch never starts early: behind a BLAS kernel, its programs would crowd onto the few
    multiprocessors that are free, and take up to twice as long.
    """
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    if config.registers and torch.version.hip is None:
        options["maxnreg"] = config.registers
    if starts_early:
        options["launch_pdl"] = True
    return options


def launch(kernel: triton.JITFunction, programs: int, *arguments: Any, **options: Any) -> None:
    """`kernel[(programs,)](*arguments, **options)`, on the current device.

    The arguments are tensors, descriptors, ints, bools, constants, None and tuples of those. The first is a
    tensor on that device, or a tuple that starts with one.
    """
    if _only_compiles.get():
        kernel[(0,)](*arguments, **options)
        return
    output = arguments[0][0] if isinstance(arguments[0], tuple) else arguments[0]
    key = (kernel.fn, output.get_device(), _traits(arguments), *options.items())
    if compiled := known.get(key):
        compiled[programs, 1, 1](*arguments)
    else:
        compiled = kernel[(programs,)](*arguments, **options)
        # The interpreter compiles nothing. For AMD, Triton also specialises on the size of each storage.
        if compiled is None or not output.is_cuda or torch.version.hip is not None:
            compiled = None
        else:
            if len(known) >= _MOST_KNOWN:
                known.clear()
            known[key] = compiled
    if (launches := _listed.get()) is not None:
        launches.append((compiled and _compat.runner_of(compiled, programs, output.get_device()), arguments))
