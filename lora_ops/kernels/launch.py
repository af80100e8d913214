"""Launches a kernel without binding its arguments anew, which would take a third of an eager call."""

from typing import Any

import torch
from torch import Tensor
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

_MOST_KNOWN = 1 << 14

# By all that Triton specialises on, and never by address: the compiled kernel and its constants in order.
known: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}


def _traits(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        [
            value if value is None or type(value) is int
            else _traits(value) if type(value) is tuple
            else (value.base.dtype, *value.block_shape) if type(value) is TensorDescriptor
            else (value.dtype, value.data_ptr() % 16)
            for value in arguments
        ]
    )  # fmt: skip


def launch(kernel: JITFunction, programs: int, output: Tensor, *arguments: Any, **settings: Any) -> None:
    """`kernel[(programs,)](output, *arguments, **settings)`, on the current device, which is `output`'s.

    The arguments are tensors, descriptors, ints, None and tuples of those. The settings are the kernel's
    constants and Triton's options.
    """
    arguments = (output, *arguments)
    key = (kernel.fn, output.get_device(), _traits(arguments), *settings.items())
    if found := known.get(key):
        found[0][programs, 1, 1](*arguments, *found[1])
        return
    compiled = kernel[(programs,)](*arguments, **settings)
    # The interpreter compiles nothing. For AMD, Triton also specialises on the size of each storage.
    if compiled is not None and output.is_cuda and torch.version.hip is None:
        if len(known) >= _MOST_KNOWN:
            known.clear()
        known[key] = compiled, [settings[name] for name in kernel.arg_names[len(arguments) :]]
