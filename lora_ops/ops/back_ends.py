"""Chooses the back end that serves a call, and runs the call there."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor

from lora_ops.core.back_end import BackEnd
from lora_ops.ops import launchers
from lora_ops.torch_backend import TorchBackEnd

NO_SCALARS: Mapping[str, int] = MappingProxyType({})
PYTORCH = TorchBackEnd()

# Triton is imported at the first call on a GPU.
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def uses_kernels(tensor: Tensor) -> bool:
    """Tells whether the Triton kernels serve this tensor. PyTorch serves all others."""
    return tensor.is_cuda and _HAS_TRITON


def run(
    implementation: Callable[..., Any],
    check: Callable[..., Any],
    arguments: Sequence[Any],
    scalars: Mapping[str, int] = NO_SCALARS,
    writes_first: bool = False,
) -> Any:
    """Calls `check(*arguments, **scalars)`, and then `implementation` with a back end before those.

    The first argument is a tensor, whose device decides. On a GPU both functions run only for the first call
    of its kind: see launchers.py. So neither may depend on a tensor's values, or on whether it requires grad.
    """
    if uses_kernels(arguments[0]):
        flat = launchers.flatten(arguments)
        return launchers.run(implementation, check, arguments, scalars, flat, writes_first)
    check(*arguments, **scalars)
    return implementation(PYTORCH, *arguments, **scalars)


def to_explain(tensor: Tensor) -> BackEnd:
    """Returns the back end that would serve a tensor, to be asked for its choice of kernels and no more."""
    if uses_kernels(tensor):
        return importlib.import_module("lora_ops.ops.triton_back_end").TritonBackEnd(tensor.device)
    return PYTORCH
