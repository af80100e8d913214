from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import lora_ops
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


@pytest.mark.parametrize("call", [lora_ops.linear, lora_ops.shrink])
def test_slices_in_tuples_get_their_gradients(device, call):
    """Nothing else needs a gradient, so only a look into the tuples shows that this call is trained."""
    layer = make_layer(device)
    a = tuple(matrix.requires_grad_() for matrix in layer.adapters.a)
    weight = [layer.weight] if call is lora_ops.linear else []
    call(layer.x, *weight, layer.adapters._replace(a=a), layer.routing).sum().backward()
    assert all(matrix.grad.any() for matrix in a)
