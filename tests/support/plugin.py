"""Settings and fixtures for both test folders, loaded by pyproject.toml."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, settings

from lora_ops.ops import launchers

# Seeded and quick. LORA_OPS_TEST_EXAMPLES=500 searches further, from a fresh seed.
_examples = os.environ.get("LORA_OPS_TEST_EXAMPLES")
settings.register_profile(
    "lora-ops",
    max_examples=max(int(_examples or 8), 4),  # slow tests take as little as a quarter of it
    derandomize=not _examples,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("lora-ops")


def pytest_configure():
    # Importing bitsandbytes would otherwise ask the hub for kernels.
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_collection_finish():
    # PyTorch and transformers leave millions of objects, which the collector would otherwise keep visiting.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Dynamo keeps its graphs for the whole process, and so do the ops their launchers."""
    torch.compiler.reset()
    launchers.forget()


@pytest.fixture(params=["caller's thread", "autograd's thread"])
def backward_thread(request, monkeypatch):
    """Autograd runs a CPU's backward passes in the caller's thread, and a GPU's in one of its own."""
    with ThreadPoolExecutor(1) as executor:
        own = executor.submit(threading.current_thread).result()

        def in_own_thread(call, *args, **kwargs):
            if threading.current_thread() is own or not torch.autograd.is_multithreading_enabled():
                return call(*args, **kwargs)
            return executor.submit(call, *args, **kwargs).result()

        for name in ("backward", "grad") if request.param == "autograd's thread" else ():
            monkeypatch.setattr(torch.autograd, name, partial(in_own_thread, getattr(torch.autograd, name)))
        yield request.param
