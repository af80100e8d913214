"""Compiles the launches of real calls without a GPU, into Triton's cache.

The calls go through the launchers and Triton's own argument handling, so they are specialised
exactly as on that GPU. Pass meta tensors: nothing runs.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from lora_ops.kernels import device
from lora_ops.tuning.configs import Target


@contextmanager
def compiling(gpu: GPUTarget, target: Target) -> Iterator[list[CompiledKernel]]:
    """Yields the list that collects each launch's kernel. Meanwhile nothing in the process can launch."""
    compiled: list[CompiledKernel] = []
    caches: dict[JITFunction, Any] = {}
    run = JITFunction.run

    def compile_only(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        own = caches.setdefault(kernel, defaultdict(kernel.create_binder))
        with mock.patch.object(kernel, "device_caches", own):
            compiled.append(run(kernel, *args, grid=grid, warmup=True, **kwargs))

    driver = SimpleNamespace(
        get_current_target=lambda: gpu, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(device, "target_of", return_value=target),
        mock.patch.object(torch.version, "hip", (torch.version.hip or "0") if gpu.backend == "hip" else None),
    ):
        yield compiled
