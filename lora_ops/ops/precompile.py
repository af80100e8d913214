"""Compiles the kernels of many calls side by side, before the calls are made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lora_ops.ops import launchers


@contextmanager
def precompiling(on_new_kernel: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Inside, an op only notes its new kernels. It runs none, and returns zeros.

    So make the calls on scratch tensors with the real ones' shapes, strides and dtypes, backward passes
    included, and drop their results. Leaving compiles them. It needs Triton.

    Args:
        on_new_kernel: Called once for each kernel that this process has yet to compile or load.
    """
    from lora_ops.kernels import compiler

    token = launchers.only_compiles.set(True)
    try:
        # Autograd's own thread would be outside this context.
        with (
            compiler.ahead_of_use(on_new_kernel, may_fork=True),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        launchers.only_compiles.reset(token)
