"""The three ways in which the ops run under test."""

import importlib.util
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import lora_ops
from lora_ops.ops.registration import implementation_of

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


def call_on(back_end, name, *args, **kwargs):
    """An op's implementation on "pytorch" or "triton", past the dispatcher: it takes meta tensors too."""
    module = {"pytorch": "lora_ops.torch_backend", "triton": "lora_ops.kernels.back_end"}[back_end]
    return implementation_of(name)(importlib.import_module(module), *args, **kwargs)


def settings_of(args, options):
    """A launch's config and Triton's options, by field."""
    configs = [argument._asdict() for argument in args if type(argument).__name__ == "KernelConfig"]
    return {name: field.value for config in configs for name, field in config.items()} | options


def without_streams():
    """For code that forks a CUDA stream, where there is no GPU."""
    return mock.patch.multiple(
        torch.cuda, **dict.fromkeys(["Stream", "current_stream", "stream"], mock.MagicMock())
    )
