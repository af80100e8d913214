import re

import pytest
import torch

from lora_ops import cli
from lora_ops.bench.workload import Layer, checked_error
from tests.support.layers import make_layer


def test_the_demo_checks_and_times(capsys):
    cli.main(["demo"])
    printed = capsys.readouterr().out
    assert printed.count("of float64") == 2
    assert re.search(r"base layer +[\d.]+ us\nwith adapters +[\d.]+ us", printed)


def test_the_check_before_timing_sees_one_dropped_adapter():
    layer = make_layer("cpu")
    y = layer.run("linear")
    assert checked_error(y, layer.x, Layer(layer.weight, layer.adapters), layer.slots) < 0.01
    y[0] = torch.nn.functional.linear(layer.x[0], layer.weight)
    with pytest.raises(ArithmeticError, match="worst row"):
        checked_error(y, layer.x, Layer(layer.weight, layer.adapters), layer.slots)


def test_no_command_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([])
    assert "usage: lora-ops" in capsys.readouterr().err
