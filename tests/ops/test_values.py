"""Every call against the float64 oracle, over shapes, slices, ranks, strides, dtypes and assignments."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lora_ops
from tests.support.layers import (
    CALLS,
    CALLS_OF,
    CASES,
    DTYPES,
    EXPERT_KINDS,
    JOINT_CALLS,
    KINDS,
    LAYOUTS,
    cycle,
    expert_options,
    layer_options,
    make_layer,
    relaid,
    with_layouts,
)
from tests.support.oracle import assert_right, assert_same_bits


@pytest.mark.parametrize("call", CALLS)
@settings(max_examples=settings().max_examples // 2)
@given(options=layer_options())
def test_any_layer(device, call, options):
    assert_right(make_layer(device, **options), call)


@pytest.mark.parametrize("call", CALLS)
@given(options=layer_options(), data=st.data())
def test_any_strides(device, call, options, data):
    layer = with_layouts(make_layer(device, **options), lambda: data.draw(st.sampled_from(LAYOUTS)))
    assert_right(layer, call)


@pytest.mark.parametrize("kind", EXPERT_KINDS)
@given(data=st.data())
def test_any_layer_with_experts_in_any_strides(device, kind, data):
    layer = make_layer(device, **data.draw(expert_options(kind)))
    layer = with_layouts(layer, lambda: data.draw(st.sampled_from(LAYOUTS)))
    assert_right(layer, data.draw(st.sampled_from(CALLS_OF[kind])))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_every_argument_in_each_layout(device, kind, layout):
    layer = make_layer(device, ranks=[16, 3, 9], biased=True, expert_map=[3, 0, -1, 2, 1], **KINDS[kind])
    for call in CALLS if kind == "dense" else ["add_lora"]:
        assert_right(with_layouts(layer, lambda: layout), call)


@pytest.mark.parametrize("kind", EXPERT_KINDS)
@pytest.mark.parametrize("shared", ["a", "b", "ab"])
def test_factors_shared_by_all_experts(device, kind, shared):
    """An id out of range still means no adapter, although no factor is indexed by it."""
    topk_ids = [[3, 0], [1, 2], [4, 2], [3, -1], [2, 1]]
    layer = make_layer(device, topk_ids=topk_ids, shared=shared, **KINDS[kind])
    for call in CALLS_OF[kind] if shared == "ab" else ["add_lora"]:
        assert_right(layer, call)


@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_slices_that_differ_in_what_they_share(device, kind):
    layer = make_layer(device, **KINDS[kind])
    a, b, scaling, _ = layer.adapters
    layer.adapters = lora_ops.Adapters([a[0][:, :1], a[1]], [b[0], b[1][:, :1]], scaling)
    assert_right(layer, "add_lora")


@pytest.mark.parametrize("kind", EXPERT_KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_routers_weights_scale_the_delta_alone(device, kind, dtype):
    """Those of pairs with no adapter are never used."""
    layer = make_layer(device, ranks=[16, 0, 9], **KINDS[kind] | {"weighted": dtype})
    layer.topk_weights[0, 0], layer.topk_weights[~layer.has_adapter()] = 0, torch.nan
    layer.topk_weights = relaid(layer.topk_weights, "stepped")
    for call in JOINT_CALLS:
        assert_right(layer, call)


@pytest.mark.parametrize("projection", ["w13", "w2"])
def test_the_wrapper_for_experts_passes_every_argument(device, projection):
    layer = make_layer(device, ranks=[16, 3, 9], projection=projection, weighted=torch.float32)
    for call in JOINT_CALLS:
        y = torch.nn.functional.pad(layer.y, (16, 0))
        lora_ops.add_moe_lora_(
            y, layer.x, layer.adapters, layer.routing, layer.topk_weights, 16, call == "add_lora"
        )
        assert_right(layer, call, y[..., 16:])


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


@pytest.mark.parametrize("kind", EXPERT_KINDS)
@pytest.mark.parametrize("rank", [1, 50])
def test_odd_ranks_with_experts(device, kind, rank):
    assert_right(make_layer(device, rank=rank, ranks=[rank, (rank + 1) // 2, 1], **KINDS[kind]), "add_lora")


def test_the_highest_rank_with_experts(device):
    assert_right(make_layer(device, [2, -1], rank=512, ranks=[1, 1, 511], projection="w13"), "add_lora")


@pytest.mark.parametrize("kind", EXPERT_KINDS)
@pytest.mark.parametrize("beyond", [0, 1])
def test_around_the_size_where_experts_are_routed_differently(device, kind, beyond):
    tokens = pytest.importorskip("lora_ops.kernels.routing.experts").MOST_SORTED // 2 + beyond
    layer = make_layer(device, cycle(tokens, 0, 1, 1, -1), inputs=16, widths=[16], top_k=2, **KINDS[kind])
    assert_right(layer, "write" if beyond else "add_lora")


@pytest.mark.parametrize("edge", [16, 32, 64, 128, 256, 512, 1024, 2048])
def test_around_each_size_where_tiles_change(device, edge):
    for rows in (edge - 1, edge, edge + 1):
        layer = make_layer(device, cycle(rows, 0, 1, 1, -1), inputs=16, widths=[16], num_slots=2, biased=True)
        assert_right(layer, "add_lora" if rows < edge else "linear")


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


@pytest.mark.parametrize("kind", EXPERT_KINDS)
@pytest.mark.parametrize("call", JOINT_CALLS)
@pytest.mark.parametrize(
    ("slots", "num_slots"), [([-1, 0], 1), ([0, -1, 1], 8), ([*range(6), -1], 6)], ids=str
)
def test_pairs_without_an_adapter_never_displace_one(device, kind, call, slots, num_slots):
    """Every pair is a tile of its own."""
    assert_right(
        make_layer(device, slots, num_slots=num_slots, topk_ids=[[3, 0]] * len(slots), **KINDS[kind]), call
    )


@pytest.mark.parametrize("kind", EXPERT_KINDS)
@given(
    tokens=st.lists(
        st.tuples(st.integers(-1, 2), st.integers(-1, 4), st.integers(-1, 4)), min_size=1, max_size=9
    ),
    call=st.sampled_from(JOINT_CALLS),
)
def test_any_mix_of_pairs_with_and_without_adapters(device, kind, tokens, call):
    slots, topk_ids = [slot for slot, *_ in tokens], [ids for _, *ids in tokens]
    assert_right(make_layer(device, slots, ranks=[16, 0, 9], topk_ids=topk_ids, **KINDS[kind]), call)


@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_an_expert_id_of_minus_one_or_e_adds_nothing(device, kind):
    layer = make_layer(device, [0, 1], num_experts=2, topk_ids=[[-1, 0], [1, 2]], **KINDS[kind])
    result = layer.run("add_lora")
    assert_right(layer, "add_lora", result)
    assert (result != layer.y).any(-1).tolist() == [[False, True], [True, False]]


@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_most_slots_and_experts(device, kind):
    layer = make_layer(
        device, [1023, 0, -1, 1024, 512], inputs=2, widths=[2], rank=1, num_slots=1024,
        num_experts=1024, topk_ids=[[1023, 0], [1024, 1023], [0, 1], [1, 0], [512, 511]], **KINDS[kind],
    )  # fmt: skip
    assert_right(layer, "write")


def test_most_slices_in_a_chain(device):
    assert_right(make_layer(device, [2, -1], widths=[8, 3] * 4, rank=4, **KINDS["fused"]), "add_lora")


def test_most_slots_and_slices(device):
    layer = make_layer(device, [1023, 0, -1, 1024, 512], widths=[8, 3] * 4, rank=4, num_slots=1024)
    assert_right(layer, "linear")


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "empty", [{"slots": []}, {"inputs": 0}, {"widths": [0, 8]}, {"widths": [8, 0]}, {"widths": [0]}], ids=str
)
def test_sizes_of_zero(device, call, empty):
    assert_right(make_layer(device, biased=True, **empty), call)


@pytest.mark.parametrize("kind", EXPERT_KINDS)
@pytest.mark.parametrize(
    "empty", [{"slots": []}, {"inputs": 0}, {"widths": [0, 8]}, {"widths": [0]}], ids=str
)
def test_sizes_of_zero_with_experts(device, kind, empty):
    layer = make_layer(device, **KINDS[kind], **empty)
    for call in ["write"] if "widths" in empty else CALLS_OF[kind]:
        assert_right(layer, call)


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


@pytest.mark.parametrize("offset", [5, 16])
@pytest.mark.parametrize(("kind", "call"), [case for case in CASES if case[1] not in ("linear", "shrink")])
def test_offset_leaves_all_around_it_untouched(device, kind, call, offset):
    layer = make_layer(device, num_slots=4, **KINDS[kind])
    rows, *top_k, width = layer.y.shape
    buffer = torch.randn(rows + 2, *top_k, width + 32, device=device).bfloat16()
    buffer[1:-1, ..., offset : offset + width] = layer.y
    before, y = buffer.clone(), buffer[1:-1]
    layer.run_onto(y, call, layer.routing, offset)
    assert_right(layer, call, y[..., offset : offset + width])
    y[..., offset : offset + width] = layer.y
    assert_same_bits(buffer, before)


def test_the_dense_wrappers_pass_the_offset(device):
    layer = make_layer(device)
    for call in ("add_lora", "expand", "expand_add"):
        y = torch.nn.functional.pad(layer.y, (16, 0))
        if call == "add_lora":
            lora_ops.add_lora_(y, layer.x, layer.adapters, layer.routing, 16)
        else:
            lora_ops.expand_(y, layer.hidden, layer.adapters, layer.routing, 16, call == "expand_add")
        assert_right(layer, call, y[:, 16:])


@pytest.mark.parametrize("kind", ["dense", "fused"])
def test_adding_onto_x_itself(device, kind):
    layer = make_layer(device, inputs=48, widths=[32, 16], **KINDS[kind])
    y = layer.x.clone()
    layer.replace(x=y).run_onto(y, "add_lora", layer.routing)
    assert_right(layer.replace(y=layer.x), "add_lora", y)


@pytest.mark.parametrize(
    ("projection", "dtype"),
    [*((None, dtype) for dtype in DTYPES), ("w13", torch.bfloat16), ("w2", torch.bfloat16)],
    ids=str,
)
def test_shrink_then_expand(device, projection, dtype):
    layer = make_layer(device, ranks=[16, 5, 0], dtype=dtype, projection=projection)
    routing = layer.routing
    hidden = lora_ops.shrink(layer.x, layer.adapters, routing)
    assert hidden.shape == layer.hidden.shape
    assert_right(layer, "write", lora_ops.expand(hidden, layer.adapters, routing))


@pytest.mark.parametrize("kind", ["dense", "plain"])
def test_autocast_changes_nothing_in_the_ops(device, kind):
    layer = make_layer(device, dtype=torch.float32, biased=True, **KINDS[kind])
    with torch.autocast(device, torch.bfloat16):
        results = {call: layer.run(call) for call in CALLS_OF[kind]}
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


@pytest.mark.gpu
@pytest.mark.parametrize("kind", EXPERT_KINDS)
def test_offsets_past_two_to_the_31_with_experts(kind):
    """y, A and B are spread over one allocation, of which little is touched."""
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GB of GPU memory")
    layer = make_layer("cuda", topk_ids=[[3, 0]] * 5, **KINDS[kind])
    memory, (a, b, scaling, _) = layer.y.new_empty(2_400_000_000), layer.adapters
    y = memory.as_strided(layer.y.shape, (520_000_000, 260_000_000, 1)).copy_(layer.y)
    far_a = memory.as_strided(a[0].shape, (1024, 750_000_000, 48, 1), 1 << 20).copy_(a[0])
    far_b = memory.as_strided(b[0].shape, (1024, 750_000_000, 16, 1), 1 << 22).copy_(b[0])
    far = layer.replace(adapters=lora_ops.Adapters([far_a, a[1]], [far_b, b[1]], scaling))
    far.run_onto(y, "add_lora", layer.routing)
    assert_right(layer, "add_lora", y)
