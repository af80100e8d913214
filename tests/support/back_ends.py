"""The three ways in which the ops run under test."""

import importlib.util
from contextlib import contextmanager

import pytest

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
