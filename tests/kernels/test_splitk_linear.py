"""Our own base GEMM, which reads x as two halves that overlap where the rows do not fill its tiles."""

from unittest import mock

import pytest
import torch

import lora_ops
from lora_ops.core.configs import Config
from lora_ops.kernels.gemm.splitk import SplitKLinear
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning import lookup
from lora_ops.tuning.table_file import VALUES
from tests.support.back_ends import patched, running_on
from tests.support.layers import cycle, make_layer, relaid
from tests.support.oracle import assert_right, assert_same_bits

interpreter = pytest.importorskip("triton.runtime.interpreter")


def splitting(height, split=1, columns=64, depth=32):
    small, base = Config(16, 16, 32, 1, 4, 1, 1, 8), Config(height, columns, depth, 1, 4, 2, split)
    plan = Plan(SplitKLinear, small, small._replace(block_size_n=128, block_size_k=16), base)
    return patched(lookup, "plan", return_value=plan)


@pytest.mark.parametrize(("width", "split"), [(136, 1), (67, 2)])
@pytest.mark.parametrize(
    ("height", "sizes"),
    [
        (16, [1, 7, 8, 9, 15, 16, 17, 33]),
        (64, [3, 32, 33, 63, 65, 96]),
        (256, [129, 255]),
        (80, [129, 160]),
        (160, [257, 320]),
        (192, [257, 383]),
    ],
)
def test_every_row_and_column_is_stored_in_its_place(device, height, sizes, width, split):
    for rows in sizes:
        layer = make_layer(device, cycle(rows, 0, -1, 2), 40, [width], biased=True)
        with splitting(height, split):
            assert_right(layer.replace(x=relaid(layer.x, "padded")), "linear")


@pytest.mark.parametrize(("height", "rows"), [(16, 11), (16, 27), (64, 33), (160, 150)])
def test_a_row_has_the_same_bits_in_either_half(device, height, rows):
    layer = make_layer(device, cycle(rows, 0, -1, 2), 40, [72])
    with splitting(height):
        backwards = layer.replace(x=layer.x.flip(0), slots=layer.slots.flip(0)).run("linear")
        assert_same_bits(backwards.flip(0), layer.run("linear"))


@pytest.mark.parametrize(
    ("height", "rows"),
    [(16, 9), (64, 33), (64, 65), (128, 96), (128, 160), (256, 192), (160, 130), (96, 170)],
)
def test_no_tile_reaches_beyond_the_last_row_of_x(height, rows):
    """That would be right, but slow."""
    load, beyond = interpreter.InterpreterBuilder.create_descriptor_load, []

    def record(builder, descriptor, starts, *args, **kwargs):
        end = starts[-2].data.item() + descriptor.block_shape[-2]
        beyond.append(end - descriptor.shape[-2].data.item())
        return load(builder, descriptor, starts, *args, **kwargs)

    recording = mock.patch.object(interpreter.InterpreterBuilder, "create_descriptor_load", record)
    with running_on("interpreter") as device, splitting(height), recording:
        make_layer(device, cycle(rows, -1), 32, [64]).run("linear")
    assert max(beyond) == 0


@pytest.mark.parametrize(("height", "rows"), [(16, 2), (16, 11), (32, 40), (80, 135)])
def test_a_row_that_both_halves_have_is_stored_once(height, rows):
    with running_on("interpreter") as device, splitting(height):
        layer = make_layer(device, cycle(rows, -1), 32, [72])
        routing, store, stored = layer.routing, interpreter.InterpreterBuilder.create_masked_store, []

        def record(builder, pointers, values, mask, *args, **kwargs):
            stored.extend(pointers.data[mask.data.astype(bool)].tolist())
            return store(builder, pointers, values, mask, *args, **kwargs)

        with mock.patch.object(interpreter.InterpreterBuilder, "create_masked_store", record):
            y = lora_ops.linear(layer.x, layer.weight, layer.adapters, routing)
    assert sorted(stored) == list(range(y.data_ptr(), y.data_ptr() + y.nbytes, y.itemsize))


@pytest.mark.gpu
@pytest.mark.parametrize("height", VALUES["base"]["block_size_m"])
@pytest.mark.parametrize(
    ("columns", "depth"), [(16, 16), (64, 16), (128, 32), (64, 64), (32, 128), (64, 256)]
)
def test_the_halves_join_in_every_layout_of_shared_memory(height, columns, depth):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    layer = make_layer("cuda", cycle(height * 3 // 4 + 1, 0, -1, 2), 520, [200])
    with splitting(height, 1, columns, min(depth, (1 << 15) // height)):
        assert_right(layer, "linear")
