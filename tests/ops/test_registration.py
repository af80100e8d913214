from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.layers import make_layer
from tests.support.oracle import assert_right


@pytest.fixture
def general_calls():
    """The calls that reach `linear`'s general autograd kernel, which always enters the dispatcher again."""
    with mock.patch.object(
        torch._C, "_AutoDispatchBelowAutograd", wraps=torch._C._AutoDispatchBelowAutograd
    ) as below:
        yield below


def test_only_ordinary_calls_skip_autograd(general_calls):
    layer = make_layer("cpu")
    assert_right(layer, "linear")
    trained = layer.replace(weight=torch.nn.Parameter(layer.weight))
    with torch.no_grad():
        assert_right(trained, "linear")
    assert not general_calls.called

    trained.run("linear").sum().backward()
    assert trained.weight.grad.any()
    with FlopCounterMode(display=False):
        result = layer.run("linear")
    assert_right(layer, "linear", result)
    assert general_calls.called
