"""`torch.export`, with the number of rows left free."""

import io

import pytest
import torch
from torch.export import Dim, ShapesCollection

import lora_ops
from compile_tests.ops import CASES, NUM_SLOTS, Call, eager_result, row_dimensions, sample
from tests.support.back_ends import DEVICES
from tests.support.layers import cycle, make_layer
from tests.support.oracle import assert_right, assert_same_bits

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("case", CASES)
def test_each_op_exports_for_all_sizes(device, case):
    arguments, rows, shapes = sample(case, device), Dim("rows"), ShapesCollection()
    for tensor, dimension, size in row_dimensions(case, arguments, rows):
        shapes[tensor] = {dimension: size}
    program = torch.export.export(Call(case), (arguments,), dynamic_shapes=shapes)
    for exported in (program, program.run_decompositions()):
        for seed, count in enumerate([2, 17, 300]):
            arguments = sample(case, device, count, seed)
            expected = eager_result(case, arguments)
            assert_same_bits(exported.module()(arguments), expected)


class Adapted(torch.nn.Module):
    def forward(self, x, slots, weight, adapters):
        return lora_ops.linear(x, weight, adapters, lora_ops.route(slots, NUM_SLOTS))


def test_a_program_that_takes_adapters_is_saved_and_loaded(device):
    small, large = (make_layer(device, cycle(rows, 2, -1, 0), ranks=[16, 1, 7]) for rows in (5, 200))
    shapes, file = ShapesCollection(), io.BytesIO()
    shapes[small.x] = shapes[small.slots] = {0: Dim("rows")}
    inputs = small.x, small.slots, small.weight, small.adapters
    torch.export.save(torch.export.export(Adapted(), inputs, dynamic_shapes=shapes), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_right(large, "linear", loaded(large.x, large.slots, large.weight, large.adapters))
