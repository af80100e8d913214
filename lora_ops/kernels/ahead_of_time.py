"""Compiles the launches of real calls without a GPU, into Triton's cache.

The calls are prepared as usual, and go through Triton's own argument handling, so they are specialised
exactly as on that GPU. Pass meta tensors: nothing runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from lora_ops import _compat
from lora_ops.core.target import Target
from lora_ops.kernels import device


@contextmanager
def compiling(gpu: Any, target: Target) -> Iterator[list[Any]]:
    """Yields the list that collects each launch's kernel. Meanwhile nothing in the process can launch."""
    with _compat.compiling_only(gpu) as compiled, mock.patch.object(device, "target_of", return_value=target):
        yield compiled
