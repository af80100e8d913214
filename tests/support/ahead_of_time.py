"""Compile the launches of real calls for a GPU that is not there.

The calls go through the launchers and Triton's own argument handling, so they are specialised
exactly as on that GPU. Pass meta tensors: nothing runs.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from lora_ops.kernels import device
from lora_ops.tuning.tiles import Target

# Shared memory is the most that one program may have.
GPUS = {
    "sm80": (GPUTarget("cuda", 80, 32), Target(108, 163 * 1024, False, False)),
    "sm89": (GPUTarget("cuda", 89, 32), Target(128, 99 * 1024, False, False)),
    "sm90": (GPUTarget("cuda", 90, 32), Target(132, 227 * 1024, True, True)),
    "sm100": (GPUTarget("cuda", 100, 32), Target(148, 227 * 1024, False, False)),
    "sm120": (GPUTarget("cuda", 120, 32), Target(170, 99 * 1024, False, False)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Target(304, 64 * 1024, False, False)),
}


@contextmanager
def compiling_for(name, **features):
    """Yields the list that collects each launch's compiled kernel."""
    gpu, target = GPUS[name]
    compiled, run, caches = [], JITFunction.run, {}

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        own = caches.setdefault(kernel, defaultdict(kernel.create_binder))
        with mock.patch.object(kernel, "device_caches", own):
            compiled.append(run(kernel, *args, grid=grid, warmup=True, **kwargs))

    driver = SimpleNamespace(
        get_current_target=lambda: gpu, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(JITFunction, "run", compile_only))
        stack.enter_context(mock.patch.object(device, "target_of", lambda _: target._replace(**features)))
        yield compiled
