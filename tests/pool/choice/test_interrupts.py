"""Ctrl-C at every moment of a load, a block and a call."""

import contextlib
import itertools
import os
import sys

import pytest
import torch

import lora_ops.pool
from tests.pool.choice.test_concurrency import serving

# Python drops an exception in a generator that is being closed.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

POOL = os.path.dirname(lora_ops.pool.__file__)
# While this code runs, nothing has changed yet.
READING = (os.path.join(POOL, "peft"), os.path.join(POOL, "files"))
# As a notebook does, this keeps the latest traceback, and so its frames.
LATEST = []


def is_interrupted(action, moment):
    """Python acts on a signal as a function starts, and after a built-in one."""
    steps = itertools.count()

    def profile(frame, event, _):
        files = [at.f_code.co_filename for at in ((frame, frame.f_back) if event == "call" else (frame,))]
        is_ours = any(file.startswith(POOL) and not file.startswith(READING) for file in files)
        if event in ("call", "c_return") and is_ours and next(steps) == moment:
            raise KeyboardInterrupt

    # An interrupted `no_grad` may not get to restore the mode.
    with torch.enable_grad(), torch.inference_mode(False):
        sys.setprofile(profile)
        try:
            action()
        except KeyboardInterrupt as error:
            LATEST[:] = [error]
        finally:
            sys.setprofile(None)
    return next(steps) > moment


@pytest.mark.parametrize("case", ["own slot", "free slot", "in a block", "trained"])
def test_a_load_over_a_known_name_leaves_the_old_adapter_or_the_new(case):
    served, outcomes = serving("ab", 3 if case == "free slot" else 2), set()
    if case == "trained":
        served.pool.parameters("a")
    for moment in itertools.count():
        old = served.numbers["a"]
        # A trained adapter keeps its rank and its layers.
        new = old + (4 if case == "trained" else 1)
        with served.pool.use("a") if case == "in a block" else contextlib.nullcontext():
            has_stopped = is_interrupted(lambda new=new: served.load("a", new), moment)
            came = served.call() if case == "in a block" else served.call(adapter_names=["a"])
        served.numbers["a"] = int(came[0, 0, 0])
        assert served.numbers["a"] in (old, new)
        assert torch.equal(came, served.expected(["a"]))
        served.serve(["b", "a"])
        if not has_stopped:
            break
        outcomes.add(served.numbers["a"] == new)
    assert outcomes == {False, True}


@pytest.mark.parametrize("case", ["block", "adapter_names", "layer"])
def test_no_interrupt_leaves_an_adapter_on(case):
    served = serving("ab", 2)

    def request():
        if case == "adapter_names":
            return served.call(adapter_names=["a"])
        with served.pool.use("a"):
            return served.call() if case == "block" else served.layers[0](torch.ones(1, 1, 8))

    request()
    for moment in itertools.count():
        has_stopped = is_interrupted(request, moment)
        assert torch.equal(served.call(), served.expected([None])), moment
        assert not served.pool._adapted.selection.scheduler.is_in_use(), moment
        if not has_stopped:
            break
    assert moment > 100
