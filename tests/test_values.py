"""Every call against the float64 oracle, over shapes, slices, ranks, strides, dtypes and assignments."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lora_ops
from tests.support.layers import (
    CALLS,
    DTYPES,
    LAYOUTS,
    cycle,
    layer_options,
    make_layer,
    relaid,
    with_layouts,
)
from tests.support.oracle import assert_right, assert_same_bits


@pytest.mark.parametrize("call", CALLS)
@given(options=layer_options())
def test_any_layer(device, call, options):
    assert_right(make_layer(device, **options), call)


@pytest.mark.parametrize("call", CALLS)
@given(options=layer_options(), data=st.data())
def test_any_strides(device, call, options, data):
    layer = with_layouts(make_layer(device, **options), lambda: data.draw(st.sampled_from(LAYOUTS)))
    assert_right(layer, call)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_every_argument_in_each_layout(device, layout):
    layer = with_layouts(make_layer(device, ranks=[16, 3, 9], biased=True), lambda: layout)
    for call in CALLS:
        assert_right(layer, call)


def test_weights_shared_between_slots_by_a_stride_of_zero(device):
    layer = make_layer(device)
    a, b, scaling, _ = layer.adapters
    shared = lora_ops.Adapters([part[:1].expand_as(part) for part in a], b, scaling[:1].expand(3))
    assert_right(layer.replace(adapters=shared, x=layer.x[:1].expand_as(layer.x)), "linear")


@pytest.mark.parametrize("rank", [1, 2, 7, 50, 96, 512])
def test_odd_and_extreme_ranks(device, rank):
    layer = make_layer(device, rank=rank, ranks=[rank, (rank + 1) // 2, 1])
    for call in ("linear", "shrink", "expand"):
        assert_right(layer, call)


@pytest.mark.parametrize("edge", [16, 32, 64, 128, 256, 512, 1024, 2048])
def test_around_each_size_where_tiles_change(device, edge):
    for rows in (edge - 1, edge, edge + 1):
        layer = make_layer(device, cycle(rows, 0, 1, 1, -1), inputs=16, widths=[16], num_slots=2, biased=True)
        assert_right(layer, "linear")
        assert_right(layer, "add_lora")


@pytest.mark.parametrize("rows", [127, 128, 129, 474])
def test_expand_from_float32_hidden_in_wide_tiles(device, rows):
    """The shape at which a pipelined matrix instruction has given other libraries NaN on Hopper."""
    layer = make_layer(device, cycle(rows, 0, 1), widths=[128], rank=64)
    tiles = {"expand_block_size_m": 64, "expand_block_size_n": 128, "expand_block_size_k": 16}
    for scalars in ({}, tiles | {"expand_num_stages": 3}):
        assert_right(layer, "expand_add", layer.run("expand_add", **scalars))


def test_every_slot_in_use_and_a_row_with_none(device):
    assert_right(make_layer(device, [-1, 0], num_slots=1), "linear")
    assert_right(make_layer(device, [*range(24), -1], num_slots=24, widths=[16]), "linear")


def test_most_slots_and_slices(device):
    layer = make_layer(device, [1023, 0, -1, 1024, 512], widths=[8, 3] * 4, rank=4, num_slots=1024)
    assert_right(layer, "linear")


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "empty", [{"slots": []}, {"inputs": 0}, {"widths": [0, 8]}, {"widths": [8, 0]}, {"widths": [0]}], ids=str
)
def test_sizes_of_zero(device, call, empty):
    assert_right(make_layer(device, biased=True, **empty), call)


@pytest.mark.parametrize("layout", ["packed", "transposed"])
def test_leading_dimensions(device, layout):
    """Transposed, the rows of x and y have no single stride."""
    layer = make_layer(device, cycle(6, 0, -1, 1, 2))
    x, y = (relaid(tensor.view(2, 3, -1).clone(), layout) for tensor in (layer.x, layer.y))
    lora_ops.add_lora_(y, x, layer.adapters, layer.routing)
    assert_right(layer, "add_lora", y.flatten(0, 1))
    result = lora_ops.linear(x, layer.weight, layer.adapters, layer.routing)
    assert result.shape == y.shape
    assert_right(layer, "linear", result.flatten(0, 1))


def test_a_single_row_as_a_vector(device):
    layer = make_layer(device, [1])
    assert_right(
        layer, "linear", lora_ops.linear(layer.x[0], layer.weight, layer.adapters, layer.routing)[None]
    )


@pytest.mark.parametrize("offset", [0, 5, 16])
@pytest.mark.parametrize("call", ["add_lora", "expand", "expand_add"])
def test_offset_leaves_all_around_it_untouched(device, call, offset):
    layer = make_layer(device)
    rows, width = layer.y.shape
    buffer = torch.randn(rows + 2, width + 32, device=device).bfloat16()
    buffer[1:-1, offset : offset + width] = layer.y
    before, y = buffer.clone(), buffer[1:-1]
    if call == "add_lora":
        lora_ops.add_lora_(y, layer.x, layer.adapters, layer.routing, offset)
    else:
        lora_ops.expand_(y, layer.hidden, layer.adapters, layer.routing, offset, call == "expand_add")
    assert_right(layer, call, y[:, offset : offset + width])
    y[:, offset : offset + width] = layer.y
    assert_same_bits(buffer, before)


def test_adding_onto_x_itself(device):
    layer = make_layer(device, inputs=48, widths=[32, 16])
    y = layer.x.clone()
    lora_ops.add_lora_(y, y, layer.adapters, layer.routing)
    assert_right(layer.replace(y=layer.x), "add_lora", y)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_shrink_then_expand(device, dtype):
    layer = make_layer(device, ranks=[16, 5, 0], dtype=dtype)
    hidden = lora_ops.shrink(layer.x, layer.adapters, layer.routing)
    delta = lora_ops.expand(hidden, layer.adapters, layer.routing)
    assert_right(layer.replace(y=torch.zeros_like(layer.y)), "add_lora", delta)


def test_autocast_changes_nothing(device):
    layer = make_layer(device, dtype=torch.float32, biased=True)
    with torch.autocast(device, torch.bfloat16):
        results = {call: layer.run(call) for call in CALLS}
    for call, result in results.items():
        assert_right(layer, call, result)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    rows, width = 90_000, 28_672
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB of GPU memory")
    small = make_layer("cuda", cycle(8, 0, 1, -1, 2), inputs=64, widths=[width // 2] * 2)
    x, routing = small.x.repeat(rows // 8, 1), lora_ops.route(small.slots.repeat(rows // 8), 3)
    y = lora_ops.linear(x, small.weight, small.adapters, routing)
    assert_right(small, "linear", y[-8:])
    y[-8:] = small.y
    lora_ops.add_lora_(y, x, small.adapters, routing)
    assert_right(small, "add_lora", y[-8:])

    # The same memory as the far ends of x, A and B.
    memory, (a, b, scaling, _) = y.view(-1), small.adapters
    far_x = memory.as_strided(small.x.shape, (320_000_000, 1)).copy_(small.x)
    far_a = memory.as_strided(a[0].shape, (1_100_000_000, 64, 1), 1 << 20).copy_(a[0])
    far_b = memory.as_strided(b[0].shape, (1_100_000_000, 16, 1), 1 << 22).copy_(b[0])
    far = small.replace(x=far_x, adapters=lora_ops.Adapters([far_a, a[1]], [far_b, b[1]], scaling))
    assert_right(small, "linear", far.run("linear"))
