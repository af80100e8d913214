"""Writes a call's steps as the source of one Python function, with no loops and no lookups.

For `linear` on a few rows, that is about:

    def launch(tensors, addresses):
        result0 = allocate((7, 4096), (4096, 1), bfloat16)
        scratch = allocate((459264,), (1,), uint8)
        ...
        splitk_linear_kernel(264, 1, 1, stream, ..., (scratch_address + 512, addresses[5], ...), ...)
        expand_kernel(256, 1, 1, stream, ..., (result0_address, 4096, 1, None), ...)
        return result0

A compiled kernel is given addresses alone, and the scratch that only such kernels use is one allocation.
"""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lora_ops import _compat
from lora_ops.core.arithmetic import cdiv
from lora_ops.kernels.compiler import Launch

# It takes the call's tensors and their addresses, in the order of their placeholders.
Launcher = Callable[[Sequence[Tensor], Sequence[int]], Any]

_SCRATCH_ALIGNMENT = 512  # as in PyTorch's allocator


class Buffer(NamedTuple):
    """The memory behind a placeholder and all its views."""

    placeholder: Tensor
    size: int  # in bytes
    argument: int | None  # its place among the call's tensors, or None if the launcher allocates it


class PyTorchCall(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]


class _Thread(threading.local):
    device = -1  # whose CUDA context this thread is known to have


_thread = _Thread()

# Newer Tritons unload a kernel that nothing refers to, and their cache drops one of two that threads compile
# at once. A launcher or a CUDA graph has only the kernel's handle, so each kernel is kept here, by its id.
_launched_kernels: dict[int, Any] = {}


def write_launcher(
    steps: Sequence[Launch | PyTorchCall],
    buffers: Mapping[torch.UntypedStorage, Buffer],
    result: Any,
    device: torch.device,
) -> Launcher:
    writer = _Writer(buffers, device)
    returned = writer.results(result)
    is_direct = _compat.can_launch_by_address(device)
    if device.type == "meta":  # the steps were only to be compiled
        steps = []
    # The steps that need tensors are written first, so that their buffers stay out of the shared scratch.
    lines = {
        index: writer.call(step)
        for index, step in enumerate(steps)
        if not (is_direct and type(step) is Launch)
    }
    lines |= {
        index: writer.launch(step) for index, step in enumerate(steps) if is_direct and type(step) is Launch
    }
    body = [*writer.prologue(), *(lines[index] for index in range(len(steps))), f"return {returned}"]
    source = "def launch(tensors, addresses):\n" + "".join(f"    {line}\n" for line in body)
    exec(compile(source, "<lora-ops launcher>", "exec"), writer.names)
    return writer.names["launch"]


class _Writer:
    """Turns arguments into expressions, and notes which allocations and objects those need."""

    def __init__(self, buffers: Mapping[torch.UntypedStorage, Buffer], device: torch.device) -> None:
        self._buffers, self._device = buffers, device
        self.names: dict[str, Any] = {"stream": None}  # the function's globals
        self._tensors: dict[torch.UntypedStorage, tuple[str, Tensor]] = {}  # allocated one by one
        self._addressed: dict[str, None] = {}  # those of them whose address is used
        self._offsets: dict[torch.UntypedStorage, int] = {}  # in the shared scratch
        self._scratch_size = 0

    def prologue(self) -> list[str]:
        """Writes what comes before the steps. Call it after they have been written."""
        allocate, lines = self._name(_compat.allocator_for(self._device), "allocate"), []
        if self._device.type == "cuda":
            index, current = self._device.index, self._name(_compat.current_cuda_device, "current_device")
            lines += [
                f"if not {self._name(_thread, 'thread')}.device == {current}() == {index}:",
                f"    return {self._name(_on_device, 'on_device')}({index}, launch, tensors, addresses)",
                f"stream = {self._name(_compat.current_stream_of, 'current_stream')}({index})",
            ]
        for name, like in self._tensors.values():
            lines.append(
                f"{name} = {allocate}({tuple(like.shape)}, {like.stride()}, {self._name(like.dtype)})"
            )
        lines += [f"{name}_address = {name}.data_ptr()" for name in self._addressed]
        if self._offsets:
            lines.append(f"scratch = {allocate}(({self._scratch_size},), (1,), {self._name(torch.uint8)})")
            lines.append("scratch_address = scratch.data_ptr()")
        return lines

    def results(self, result: Any) -> str:
        """Writes the value that the launcher returns. It has no views, which autograd guards from writes."""
        for tensor in _compat.tensors_in(result):
            buffer = self._buffer_of(tensor)
            if buffer.argument is not None or tensor.storage_offset() or tensor.nbytes != buffer.size:
                raise RuntimeError("a launcher's result must be the whole of a tensor that it allocates")
            self._tensors[tensor.untyped_storage()] = f"result{len(self._tensors)}", tensor
        return self._with_tensors(result)

    def call(self, step: Launch | PyTorchCall) -> str:
        """Writes a step that is given real tensors: PyTorch's, or a launch that Triton binds itself."""
        if isinstance(step, Launch):
            step = PyTorchCall(
                functools.partial(step.kernel[(step.programs,)], **step.options), step.arguments
            )
        return f"{self._name(step.function, 'call')}({', '.join(map(self._with_tensors, step.arguments))})"

    def launch(self, step: Launch) -> str:
        _launched_kernels[id(step.compiled)] = step.compiled
        run, fixed, encoders = _compat.runner_of(step.compiled, list(filter(_is_descriptor, step.arguments)))
        arguments = list(map(self._constant, fixed))
        for value in step.arguments:
            if _is_descriptor(value):
                arguments.append(f"*{self._name(encoders.pop(0), 'descriptor')}({self._address(value.base)})")
            else:
                arguments.append(self._with_addresses(value))
        return f"{self._name(run, step.compiled.name)}({step.programs}, 1, 1, stream, {', '.join(arguments)})"

    def _with_tensors(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if _is_descriptor(value):
            on_base = functools.partial(_compat.descriptor_on, value)
            return f"{self._name(on_base, 'descriptor')}({self._tensor(value.base)})"
        if isinstance(value, (list, tuple)):
            members = "".join(f"{self._with_tensors(member)}, " for member in value)
            return f"{self._name(getattr(value, '_make', type(value)))}(({members}))"
        return self._constant(value)

    def _with_addresses(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self._address(value)
        if isinstance(value, tuple):
            return f"({''.join(f'{self._with_addresses(member)}, ' for member in value)})"
        # A compiled kernel ignores its constants.
        return "None" if isinstance(value, tl.constexpr) else self._constant(value)

    def _tensor(self, view: Tensor) -> str:
        buffer = self._buffer_of(view)
        if buffer.argument is None:
            default = f"buffer{len(self._tensors)}", buffer.placeholder
            name, whole = self._tensors.setdefault(view.untyped_storage(), default)
        else:
            name, whole = f"tensors[{buffer.argument}]", buffer.placeholder
        offset = _start_of(view) - _start_of(whole)
        if offset or view.dtype != whole.dtype:
            layout = f"{offset}, {self._name(view.dtype)}, {tuple(view.shape)}, {view.stride()}"
            return f"{self._name(_view_at, 'view_at')}({name}, {layout})"
        if (view.shape, view.stride()) != (whole.shape, whole.stride()):
            return f"{name}.as_strided({tuple(view.shape)}, {view.stride()})"
        return name

    def _address(self, view: Tensor) -> str:
        buffer, storage = self._buffer_of(view), view.untyped_storage()
        offset = _start_of(view) - _start_of(buffer.placeholder)
        if buffer.argument is not None:
            start = f"addresses[{buffer.argument}]"
        elif storage in self._tensors:
            self._addressed[name := self._tensors[storage][0]] = None
            start = f"{name}_address"
        else:
            if storage not in self._offsets:
                self._offsets[storage] = self._scratch_size
                self._scratch_size += cdiv(buffer.size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
            start, offset = "scratch_address", offset + self._offsets[storage]
        return f"{start} + {offset}" if offset else start

    def _buffer_of(self, view: Tensor) -> Buffer:
        if (buffer := self._buffers.get(view.untyped_storage())) is None:
            raise RuntimeError(
                f"a tensor of shape {list(view.shape)} is no view of a placeholder: make it through `Steps`"
            )
        return buffer

    def _constant(self, value: Any) -> str:
        return repr(value) if value is None or type(value) in (int, bool) else self._name(value)

    def _name(self, value: Any, hint: str = "constant") -> str:
        self.names[name := f"{hint}_{len(self.names)}"] = value
        return name


def _start_of(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _view_at(
    tensor: Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    """Views the memory that starts `offset` bytes past a tensor's first element."""
    start = (_start_of(tensor) + offset) // dtype.itemsize
    return (tensor if tensor.dtype == dtype else tensor.view(dtype)).as_strided(shape, strides, start)


def _is_descriptor(value: Any) -> bool:
    """Tells whether a value is a tensor descriptor. Triton's and Gluon's share no class."""
    return hasattr(value, "block_shape")


def _on_device(index: int, launcher: Launcher, tensors: Sequence[Tensor], addresses: Sequence[int]) -> Any:
    """Runs a launcher whose GPU is not the current one, or in a thread that may have no CUDA context yet.

    Encoding a tensor descriptor needs a context, and neither PyTorch's allocator nor Triton makes one first.
    """
    was_current = _compat.current_cuda_device() == index
    with torch.cuda.device(index):
        torch.cuda.set_device(index)
        _thread.device = index
        try:
            return launcher(tensors, addresses)
        finally:
            _thread.device = index if was_current else -1
