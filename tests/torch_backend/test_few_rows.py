"""The PyTorch back end takes few rows one by one, and more in tiles. Both ways keep the guarantees."""

import pytest
import torch

from lora_ops.core.operands import batch_of
from lora_ops.core.steps import Steps
from lora_ops.torch_backend.routing import few_rows
from tests.support.layers import CALLS, cycle, make_layer
from tests.support.oracle import assert_right, assert_same_bits

RANK = 64


@pytest.mark.parametrize(
    ("rows", "size", "is_few"), [(32, 24, True), (33, 24, False), (32, 512, True), (32, 513, False)]
)
def test_each_side_of_the_limits_on_rows_and_on_size(rows, size, is_few):
    slots = cycle(rows, 1, 0, -1, 2, 7, 1)
    layer = make_layer("cpu", slots, size, [size], RANK, ranks=[RANK + 1, 5, -3], dtype=torch.float32)
    (a,), (b,), scaling, ranks = layer.adapters
    assert bool(few_rows(batch_of(Steps(), layer.routing, rows, [a], scaling, ranks), RANK, size)) == is_few
    clean = {call: layer.run(call) for call in CALLS}
    for call, result in clean.items():
        assert_right(layer, call, result)

    kept, bare = layer.slots == 1, ~layer.has_adapter()
    a[0] = b[0] = a[2] = b[2] = a[1, 5:] = b[1, :, 5:] = scaling[::2] = torch.nan
    layer.x[~kept] = layer.hidden[:, ~kept] = layer.hidden[..., 5:] = torch.nan
    layer.y[bare] = -0.0
    for call, result in clean.items():
        assert_same_bits(layer.run(call)[kept], result[kept])
    assert_same_bits(layer.run("add_lora")[bare], layer.y[bare])


@pytest.mark.parametrize("rows", [7, 40])
def test_bits_depend_on_neither_the_number_of_slots_nor_the_address_of_x(rows):
    many = make_layer("cpu", cycle(rows, 0, 1), 64, [37], num_slots=50, dtype=torch.float32)
    (a,), (b,), scaling, _ = many.adapters
    few = many.replace(
        x=torch.empty(many.x.numel() + 1)[1:].view_as(many.x).copy_(many.x),
        adapters=many.adapters._replace(a=[a[:2]], b=[b[:2]], scaling=scaling[:2]),
    )
    assert_same_bits(few.run("add_lora"), many.run("add_lora"))
