"""The GPUs that every kernel must compile for."""

from triton.backends.compiler import GPUTarget

from lora_ops.core.target import Target
from lora_ops.kernels.ahead_of_time import compiling

# Shared memory is the most that one program may have.
GPUS = {
    "sm80": (GPUTarget("cuda", 80, 32), Target(108, 163 * 1024, has_async_copy=True)),
    "sm89": (GPUTarget("cuda", 89, 32), Target(128, 99 * 1024, has_async_copy=True)),
    "sm90": (GPUTarget("cuda", 90, 32), Target(132, 227 * 1024, True, True, True, True, has_async_copy=True)),
    "sm100": (GPUTarget("cuda", 100, 32), Target(148, 227 * 1024, has_async_copy=True)),
    "sm120": (GPUTarget("cuda", 120, 32), Target(170, 99 * 1024, has_async_copy=True)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Target(304, 64 * 1024)),
}


def compiling_for(name, /, **features):
    gpu, target = GPUS[name]
    return compiling(gpu, target._replace(**features))
