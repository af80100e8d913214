"""The three ways in which the ops run under test."""

import importlib.util
import inspect
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import fake_impls
import lora_ops
from lora_ops.ops import back_ends, launchers
from lora_ops.ops.dispatch import implementation_of

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
TRITON_BACK_ENDS = [pytest.param("interpreter", marks=needs_triton), GPU]
BACK_ENDS = ["pytorch", *TRITON_BACK_ENDS]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@contextmanager
def running_on(back_end):
    """Yields the device on which the ops take that back end."""
    if back_end == "interpreter":
        from tests.support.interpreter import interpreting

        with interpreting():
            yield "cpu"
    else:
        yield "cuda" if back_end == "gpu" else "cpu"


@contextmanager
def batch_invariance():
    lora_ops.set_batch_invariant(True)
    try:
        yield
    finally:
        lora_ops.set_batch_invariant(False)


@contextmanager
def fresh_launchers():
    """Calls inside are prepared anew, and later ones do not reuse their launchers."""
    launchers.forget()
    try:
        yield
    finally:
        launchers.forget()


@contextmanager
def patched(owner, name, *args, **kwargs):
    """`mock.patch.object`, for what a launcher would have read when it was prepared."""
    with fresh_launchers(), mock.patch.object(owner, name, *args, **kwargs) as replacement:
        yield replacement


def call_on_pytorch(name, *args, **kwargs):
    """An op's implementation on the PyTorch back end, past the dispatcher. It takes meta tensors too."""
    return implementation_of(name)(back_ends.PYTORCH, *args, **kwargs)


def prepare_on_triton(name, *args, **kwargs):
    """Prepares an op for the Triton back end, and launches nothing. It takes meta tensors too."""
    from lora_ops.ops.triton_back_end import prepare

    bound = inspect.signature(getattr(fake_impls, name)).bind(*args, **kwargs)
    bound.apply_defaults()
    prepare(implementation_of(name), bound.args, bound.kwargs, False)


def settings_of(args, options):
    """A launch's config and Triton's options, by field."""
    configs = [argument._asdict() for argument in args if type(argument).__name__ == "KernelConfig"]
    return {name: field.value for config in configs for name, field in config.items()} | options


def without_streams():
    """For code that forks a CUDA stream, where there is no GPU."""
    return mock.patch.multiple(
        torch.cuda, **dict.fromkeys(["Stream", "current_stream", "stream"], mock.MagicMock())
    )
