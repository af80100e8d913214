"""Runs the real Triton kernels on CPU tensors, behind the real ops, with every access checked.

TRITON_INTERPRET=1 would decide for the whole process. This switches for the length of a `with`, so
that one run of the tests can interpret, compile and use a GPU.
"""

import dataclasses
import functools
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from lora_ops.core.target import Target
from lora_ops.kernels import device
from lora_ops.ops import back_ends
from tests.support.back_ends import fresh_launchers
from tests.support.ptx import inline_asm

# Dependent launch cannot be interpreted. Few multiprocessors make small shapes fill the "GPU".
TARGET = Target(
    multiprocessors=16, shared_memory=227 * 1024, has_tma=True, has_fp8_mma=True, has_async_copy=True
)

Builder = interpreter.InterpreterBuilder
_interpreted = functools.cache(interpreter.InterpretedFunction)
_interpret = interpreter.InterpretedFunction.run


def _spans(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _spans(argument)
        elif isinstance(argument, TensorDescriptor):
            yield from _spans([argument.base])
        elif isinstance(argument, torch.Tensor) and argument.numel():
            last = sum(
                (size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True)
            )
            yield argument.data_ptr(), argument.data_ptr() + last * argument.itemsize


def _bounds_checked(access, mask_index, spans):
    def checked(builder, *args, **kwargs):
        # The interpreter hands over masks as handles or arrays, and of booleans or integers.
        args, mask = list(args), np.asarray(args[mask_index].data, bool)
        args[mask_index] = interpreter.TensorHandle(mask, tl.int1)
        addresses = args[0].data[mask]
        inside = np.zeros(addresses.shape, bool)
        for first, last in spans:
            inside |= (addresses >= first) & (addresses <= last)
        assert inside.all(), f"{access.__name__}: {(~inside).sum()} addresses lie in no argument"
        return access(builder, *args, **kwargs)

    return checked


def _widened(handle):
    """The interpreter holds bfloat16 and FP8 as their bits, and would multiply those."""
    if handle.dtype.scalar == tl.float8e4nv:
        values = torch.tensor(handle.data).view(torch.float8_e4m3fn).float()
        return interpreter.TensorHandle(values.numpy(), tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _dot(builder, a, b, total, *_):
    """Sixteen products at a time, as in an MMA. NumPy's matmul makes a row's bits depend on its place."""
    a, b = (_widened(operand).data.astype(np.float32) for operand in (a, b))
    with np.errstate(all="ignore"):
        products = np.ascontiguousarray(a.T[:, :, None] * b[:, None]).reshape(-1, 16, *total.data.shape)
        return interpreter.TensorHandle(sum(products.sum(1), total.data), tl.float32)


def _cast(builder, source, target, original=Builder.cast_impl):
    """The interpreter does not round to bfloat16 as a GPU does."""
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
        bits = torch.tensor(source.data).bfloat16().view(torch.int16).numpy().view(np.uint16)
        return interpreter.TensorHandle(bits, tl.bfloat16)
    if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
        return _widened(source)
    return original(builder, source, target)


def _to_float(builder, source, target, rounding, original=Builder.create_fp_to_fp):
    """Nor to FP8."""
    if target.scalar != tl.float8e4nv:
        return original(builder, source, target, rounding)
    codes = torch.tensor(source.data).clamp(-448, 448).to(torch.float8_e4m3fn)
    return interpreter.TensorHandle(codes.view(torch.uint8).numpy(), tl.float8e4nv)


def gpu_arithmetic():
    return mock.patch.multiple(
        Builder, create_dot=_dot, cast_impl=_cast, create_fp_to_fp=_to_float, create_inline_asm=inline_asm
    )


@contextmanager
def _language_restored():
    """Calls between interpreted functions patch Triton's language, and leave it patched."""
    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base]
    saved = [dict(vars(owner)) for owner in owners]
    try:
        yield
    finally:
        for owner, before in zip(owners, saved, strict=True):
            for name, value in list(vars(owner).items()):
                if name not in before:
                    delattr(owner, name)
                elif value is not before[name]:
                    setattr(owner, name, before[name])


@contextmanager
def interpreting():
    spans, patched, builder = [], set(), interpreter.interpreter_builder
    patch_language, patch_tensor = interpreter._patch_lang, interpreter._patch_lang_tensor

    def launch(kernel, *args, **kwargs):
        if kwargs["warmup"]:
            return
        spans[:] = _spans([*args, *kwargs.values()])
        patched.clear()
        with _language_restored(), np.errstate(all="ignore"):
            _interpret(_interpreted(kernel.fn), *args, **kwargs)

    def call(function, *args, **kwargs):
        # Triton patches the language anew for every call, which takes most of the time.
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            patch_language(function.fn)
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    def patch_index(tensor, scope):
        # Triton 3.6 converts a one-element array with int(), which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    patches = [
        (JITFunction, "run", launch),
        (interpreter.InterpretedFunction, "run", launch),  # what a kernel is under TRITON_INTERPRET=1
        (JITFunction, "__call__", call),
        (interpreter, "_patch_lang_tensor", patch_index),
        (Builder, "create_masked_load", _bounds_checked(Builder.create_masked_load, 1, spans)),
        (Builder, "create_masked_store", _bounds_checked(Builder.create_masked_store, 2, spans)),
        # These checks never fire outside Triton's debug mode, and triple the work of every integer sum.
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        (device, "target_of", lambda _: TARGET),
        (back_ends, "uses_kernels", lambda tensor: True),
    ]
    with gpu_arithmetic(), fresh_launchers(), ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield
