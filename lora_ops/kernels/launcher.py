"""Builds a launcher: a function that makes one call's allocations and launches, on any tensors of one kind.

Checking a call, choosing its configs and binding the kernels' arguments take far longer than launching, and
depend on no tensor's values or address. So an op is prepared once, on placeholders. They are meta tensors
with the arguments' shapes, strides, dtypes and alignments, and each has a storage of its own. Any view of one
therefore says which buffer it is in, and where.

A tensor that came from anywhere else is an error, so a launcher holds every step of its call or does not
exist.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import triton
from torch import Tensor

from lora_ops import _compat
from lora_ops.core.configs import Config
from lora_ops.core.steps import Steps
from lora_ops.kernels import compiler, device
from lora_ops.kernels.compiler import Launch
from lora_ops.kernels.launcher_source import Buffer, Launcher, PyTorchCall, write_launcher

# Triton specialises a pointer on whether it is a multiple of so many bytes.
ALIGNMENT = 16


class LauncherBuilder(Steps):
    """Collects the steps of one call, in order."""

    def __init__(self, where: torch.device) -> None:
        self.device, self.target = where, device.target_of(where)
        self._buffers: dict[torch.UntypedStorage, Buffer] = {}
        self._arguments = 0
        self._steps: list[Launch | PyTorchCall] = []

    def placeholder(self, tensor: Tensor) -> Tensor:
        """Declares the launcher's next tensor argument, which will be like this one."""
        offset = tensor.data_ptr() % ALIGNMENT // tensor.itemsize
        self._arguments += 1
        return self._new_buffer(tensor.shape, tensor.stride(), offset, tensor.dtype, self._arguments - 1)

    def empty(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        strides, stride = [], 1
        for size in reversed(shape):
            strides.append(stride)
            stride *= max(size, 1)
        return self._new_buffer(shape, strides[::-1], 0, dtype or like.dtype, None)

    def _new_buffer(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int,
        dtype: torch.dtype,
        argument: int | None,
    ) -> Tensor:
        span = (
            0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        )
        # The other ways to make a meta tensor import PyTorch's compiler, which takes seconds.
        memory = torch.empty_strided((offset + span,), (1,), dtype=dtype, device="meta")
        tensor = memory.as_strided(shape, strides, offset)
        self._buffers[tensor.untyped_storage()] = Buffer(tensor, span * dtype.itemsize, argument)
        return tensor

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        self._steps.append(PyTorchCall(function, arguments))

    def launch(
        self,
        kernel: triton.JITFunction,
        programs: int,
        *arguments: Any,
        config: Config,
        starts_early: bool = False,
    ) -> None:
        """Adds `kernel[(programs,)](*arguments)`, with the warps, stages and registers of `config`.

        The arguments are tensors, tensor descriptors, ints, bools, constants, None and tuples of those.

        `starts_early` lets the kernel start before the one ahead of it has ended. An op's first launch never
        does: behind a BLAS kernel, its programs would crowd onto the few multiprocessors that are free, and
        take up to twice as long.
        """
        # Triton 3.10 would otherwise stop fusing, and change the last bits.
        options: dict[str, Any] = {"num_warps": config.num_warps, "enable_fp_fusion": True}
        if config.num_stages:
            options["num_stages"] = config.num_stages
        # Other vendors refuse these two options, even when they are off.
        if config.registers and torch.version.hip is None:
            options["maxnreg"] = config.registers
        if starts_early:
            options["launch_pdl"] = True
        self._steps.append(Launch(kernel, programs, arguments, options))

    @contextmanager
    def attempt(self, keep: bool = True) -> Iterator[None]:
        """Compiles the launches that are added inside. If they do not fit the GPU, raises and drops them.

        Without `keep` they are dropped in any case, and only Triton's cache gains them.
        """
        first = len(self._steps)
        try:
            yield
            self.compile(first)
        except BaseException:
            keep = False
            raise
        finally:
            if not keep:
                del self._steps[first:]

    def compile(self, first: int = 0) -> None:
        """Compiles the launches from that step on, side by side."""
        launches = [step for step in self._steps[first:] if isinstance(step, Launch)]
        compiler.compile_launches(launches, self.device)

    def finish(self, result: Any = None) -> Launcher:
        """Returns the launcher.

        `result` is what it will return: a tensor, a list or tuple of them, or None.
        """
        self.compile()
        return write_launcher(self._steps, self._buffers, result, self.device)


def launch_once(prepare: Callable[..., Any], *arguments: Any) -> Any:
    """Runs `prepare(builder, *arguments)` on real tensors, and keeps no launcher.

    Tools use it, and no op does.

    The tensors may be anywhere in the arguments' lists and tuples.
    """
    tensors = _compat.tensors_in(arguments)
    builder = LauncherBuilder(tensors[0].device)
    launcher = builder.finish(prepare(builder, *_compat.map_tensors(builder.placeholder, arguments)))
    return launcher(tensors, [tensor.data_ptr() for tensor in tensors])
