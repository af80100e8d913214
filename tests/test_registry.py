import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lora_ops import portable, registry
from tests.support.layers import make_layer
from tests.support.oracle import assert_right


@pytest.fixture
def direct_calls():
    """Gives the CPU the shortcut that a GPU has."""
    calls, call = [], registry.implementation("linear", lambda: portable)
    with torch.library._scoped_library("lora", "IMPL") as library:
        registry.skip_autograd(library, "linear", "CPU", lambda *args: calls.append(args) or call(*args))
        yield calls


def test_only_ordinary_calls_skip_autograd(direct_calls):
    layer = make_layer("cpu")
    assert_right(layer, "linear")
    trained = layer.replace(weight=torch.nn.Parameter(layer.weight))
    with torch.no_grad():
        assert_right(trained, "linear")
    assert len(direct_calls) == 2

    trained.run("linear").sum().backward()
    assert trained.weight.grad.any()
    with FlopCounterMode(display=False):
        result = layer.run("linear")
    assert_right(layer, "linear", result)
    assert len(direct_calls) == 2
