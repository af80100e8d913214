"""Bad arguments raise, by name, before anything is written."""

import pytest
import torch

import lora_ops
from tests.support.back_ends import DEVICES
from tests.support.layers import CASES, KINDS, make_layer
from tests.support.oracle import assert_right, assert_same_bits


def each(change):
    return lambda factors: [change(factor) for factor in factors]


def last(change):
    return lambda factors: [*factors[:-1], change(factors[-1])]


def routed(rows, num_slots):
    return lambda routing: lora_ops.route(routing.new_zeros(rows), num_slots)


def routed_experts(tokens, top_k, num_slots):
    return lambda own: lora_ops.route_moe(own.new_zeros(tokens), own.new_zeros(tokens, top_k), num_slots, 4)


# The argument, how it is spoiled, the error, and its message. The layer has T=5, K=48, N=32+16, L=3, R=16.
SPOILED = [
    ("x", lambda x: x.double(), TypeError, r"x must be float16, bfloat16 or float32, got torch.float64"),
    ("x", lambda x: x.half(), TypeError, r"a\[0\] must be torch.float16, got torch.bfloat16"),
    ("x", lambda x: x[:, :40], ValueError, r"a\[0\] must be .*K of x.* \[3, 16, 40\], got \[3, 16, 48\]"),
    ("x", lambda x: x[:2], ValueError, r"for 2 rows and 3 slots, got one for 5 rows"),
    ("x", lambda x: x[0, 0], ValueError, r"x must have a dimension of features"),
    ("x", lambda x: x.tolist(), TypeError, r"x must be a tensor, got list"),
    ("a", lambda a: [], ValueError, r"a must have 1 to 8 slices, got 0"),
    ("a", lambda a: a * 5, ValueError, r"a must have 1 to 8 slices, got 10"),
    ("a", lambda a: a[0], TypeError, r"a must be a list or tuple .* got Tensor"),
    ("a", last(lambda a: None), TypeError, r"a must be made of tensors, got NoneType"),
    ("a", last(lambda a: a[0]), ValueError, r"a\[1\] must be \[L, R, K\], got \[16, 48\]"),
    ("a", last(lambda a: a[:, :8]), ValueError, r"a\[1\] must be .* \[3, 16, 48\], got \[3, 8, 48\]"),
    ("a", each(lambda a: a[:, :0]), ValueError, r"a must have a rank of 1 to 512, got 0"),
    ("a", each(lambda a: a.repeat(1, 33, 1)), ValueError, r"a must have a rank of 1 to 512, got 528"),
    ("a", each(lambda a: a.repeat(342, 1, 1)), ValueError, r"a must have 1 to 1024 slots, got 1026"),
    ("b", lambda b: b[:1], ValueError, r"b must have 2 slices like (a|hidden), got 1"),
    ("b", last(lambda b: b.float()), TypeError, r"b\[1\] must be torch.bfloat16, got torch.float32"),
    ("b", last(lambda b: b[:2]), ValueError, r"b\[1\] must be .* \[3, 16, 16\], got \[2, 16, 16\]"),
    ("b", each(lambda b: b[..., :8]), ValueError, r"b\[0\] must be .*rank.* \[3, 32, 16\], got \[3, 32, 8\]"),
    ("scaling", lambda s: s.half(), TypeError, r"scaling must be torch.float32, got torch.float16"),
    ("scaling", lambda s: s[:2], ValueError, r"scaling must be \[L\] = \[3\], got \[2\]"),
    ("scaling", lambda s: 2.0, TypeError, r"scaling must be a tensor or None, got float"),
    ("ranks", lambda r: r.long(), TypeError, r"ranks must be torch.int32, got torch.int64"),
    ("ranks", lambda r: r[None], ValueError, r"ranks must be \[L\] = \[3\], got \[1, 3\]"),
    ("routing", routed(830, 3), ValueError, r"for 5 rows and 3 slots, got one for 830 rows"),
    ("routing", routed(5, 8), ValueError, r"for 5 rows and 3 slots, got one for 5 rows and 8 slots"),
    ("routing", routed_experts(5, 2, 3), ValueError, r"must come from route\(\).* from route_moe\(\)"),
    ("routing", lambda r: r[:5], ValueError, r"routing must come from route.* a tensor of shape \[5\]"),
    ("routing", lambda r: r.long(), TypeError, r"routing must be torch.int32, got torch.int64"),
    ("weight", lambda w: w[:40], ValueError, r"weight must be .* \[48, 48\], got \[40, 48\]"),
    ("weight", lambda w: w.float(), TypeError, r"weight must be torch.bfloat16, got torch.float32"),
    ("bias", lambda b: b[:4], ValueError, r"bias must be \[N\] = \[48\], got \[4\]"),
    ("hidden", lambda h: h.bfloat16(), TypeError, r"hidden must be torch.float32, got torch.bfloat16"),
    ("hidden", lambda h: h[0], ValueError, r"hidden must be \[S, T, R\], got \[5, 16\]"),
    (
        "hidden",
        lambda h: h.repeat(1, 1, 2),
        ValueError,
        r"rank R of hidden\] = \[3, 32, 32\], got \[3, 32, 16\]",
    ),
    ("y", lambda y: y[:4], ValueError, r"y must have 5 rows, got 4"),
    ("y", lambda y: y[:, :47], ValueError, r"y must have at least offset \+ N = 0 \+ 48 columns, got 47"),
    ("y", lambda y: y.int(), TypeError, r"y must be float16, bfloat16 or float32, got torch.int32"),
    ("y", lambda y: y[:1].expand(5, 48), ValueError, r"y must not overlap itself.* strides \[0, 1\]"),
    ("y", lambda y: y.as_strided((5, 48), (47, 1)), ValueError, r"y must not overlap itself"),
    ("offset", lambda _: -1, ValueError, r"offset must be 0 or more, got -1"),
    ("offset", lambda _: 1, ValueError, r"offset \+ N = 1 \+ 48 columns, got 48"),
    ("offset", lambda _: 1.0, TypeError, r"offset must be an int, got float"),
]


# The same layer as a w2, with E=4 and top_k=2.
SPOILED_WITH_EXPERTS = [
    ("x", lambda x: x.double(), TypeError, r"x must be float16, bfloat16 or float32, got torch.float64"),
    ("x", lambda x: x[..., :40], ValueError, r"a\[0\] must be .* \[3, 4, 16, 40\], got \[3, 4, 16, 48\]"),
    ("x", lambda x: x[:2], ValueError, r"for 2 tokens and 3 slots, .* got one for 5 tokens"),
    ("x", lambda x: x[:, :1], ValueError, r"5 tokens .* with top_k = 1 .* got one for 5 .* top_k = 2"),
    ("x", lambda x: x.flatten(0, 1), ValueError, r"for 10 tokens and 3 slots, .* got one for 5 tokens"),
    ("x", lambda x: x[None], ValueError, r"x must be \[T, K\] or \[T, top_k, K\], got \[1, 5, 2, 48\]"),
    ("x", lambda x: x[0, 0], ValueError, r"x must be \[T, K\] or \[T, top_k, K\], got \[48\]"),
    ("a", lambda a: [], ValueError, r"a must have 1 to 8 slices, got 0"),
    ("a", last(lambda a: a[0]), ValueError, r"a\[1\] must be \[L, E, R, K\], got \[4, 16, 48\]"),
    ("a", last(lambda a: a[:, :3]), ValueError, r"a\[1\] must have 4 experts .* or 1 that all share, got 3"),
    ("a", each(lambda a: a[:, :0]), ValueError, r"a\[0\] must have 1 to 1024 experts, got 0"),
    ("a", each(lambda a: a[:, :1].expand(-1, 1025, -1, -1)), ValueError, r"1 to 1024 experts, got 1025"),
    ("b", lambda b: b[:1], ValueError, r"b must have 2 slices like (a|hidden), got 1"),
    ("b", last(lambda b: b[:, 0]), ValueError, r"b\[1\] must be \[L, E, N_s, R\], got \[3, 16, 16\]"),
    ("b", last(lambda b: b[:, :2]), ValueError, r"b\[1\] must have 4 experts .* got 2"),
    ("b", each(lambda b: b[..., :8]), ValueError, r"rank.* \[3, 4, 32, 16\], got \[3, 4, 32, 8\]"),
    ("scaling", lambda s: s[:2], ValueError, r"scaling must be \[L\] = \[3\], got \[2\]"),
    ("ranks", lambda r: r.long(), TypeError, r"ranks must be torch.int32, got torch.int64"),
    ("routing", routed_experts(830, 2, 3), ValueError, r"5 tokens and 3 slots, .* got one for 830 tokens"),
    ("routing", routed_experts(5, 2, 8), ValueError, r"and 3 slots, .* got one for 5 tokens and 8 slots"),
    ("routing", routed_experts(5, 3, 3), ValueError, r"with top_k = 2 .* got one .* with top_k = 3"),
    ("routing", routed(5, 3), ValueError, r"must come from route_moe\(\).* from route\(\)"),
    ("routing", lambda r: r.long(), TypeError, r"routing must be torch.int32, got torch.int64"),
    ("topk_weights", lambda w: w.double(), TypeError, r"topk_weights must be float16, .* got torch.float64"),
    ("topk_weights", lambda w: w.T, ValueError, r"topk_weights must be .* = \[5, 2\], got \[2, 5\]"),
    ("topk_weights", lambda w: 1.0, TypeError, r"topk_weights must be a tensor or None, got float"),
    ("hidden", lambda h: h.flatten(1, 2), ValueError, r"must be \[S, T, top_k, R\], got \[2, 10, 16\]"),
    ("y", lambda y: y.flatten(0, 1), ValueError, r"y must be .* = \[5, 2, ...\], got \[10, 48\]"),
    ("y", lambda y: y.transpose(0, 1), ValueError, r"y must be .* = \[5, 2, ...\], got \[2, 5, 48\]"),
    ("y", lambda y: y[:, :1].expand(5, 2, 48), ValueError, r"y must not overlap itself"),
    ("y", lambda y: y.int(), TypeError, r"y must be float16, bfloat16 or float32, got torch.int32"),
    ("offset", lambda _: -1, ValueError, r"offset must be 0 or more, got -1"),
    ("offset", lambda _: 1, ValueError, r"offset \+ N = 1 \+ 48 columns, got 48"),
    ("offset", lambda _: 1.0, TypeError, r"offset must be an int, got float"),
    ("add_inputs", lambda _: None, TypeError, r"add_inputs must be a bool, got NoneType"),
]

# Each wrapper's own arguments, and the fields of Adapters that it uses.
USES = {
    lora_ops.linear: ("x weight routing bias", "a b scaling ranks"),
    lora_ops.add_lora_: ("y x routing offset", "a b scaling ranks"),
    lora_ops.add_moe_lora_: ("y x routing topk_weights offset add_inputs", "a b scaling ranks"),
    lora_ops.shrink: ("x routing", "a scaling ranks"),
    lora_ops.expand_: ("y hidden routing offset add_inputs", "b ranks"),
    lora_ops.expand: ("hidden routing", "b ranks"),
}


def call_spoiled(function, layer, name, spoil):
    values = (
        vars(layer) | layer.adapters._asdict() | {"routing": layer.routing, "offset": 0, "add_inputs": True}
    )
    values[name] = spoil(values[name])
    adapters = lora_ops.Adapters(*(values[field] for field in lora_ops.Adapters._fields))
    return function(adapters=adapters, **{own: values[own] for own in USES[function][0].split()})


def users_of(name, projection):
    unfit = (lora_ops.linear, lora_ops.add_lora_) if projection else (lora_ops.add_moe_lora_,)
    return [own for own, names in USES.items() if name in " ".join(names).split() and own not in unfit]


def full_layer(where, projection):
    return make_layer(where, ranks=[16, 8, 1], biased=True, projection=projection, weighted=torch.float32)


def for_each_layer(dense, with_experts, both=""):
    """Pairs of a projection and an argument's name."""
    names = {None: f"{both} {dense}", "w2": f"{both} {with_experts}"}
    return [(projection, name) for projection, own in names.items() for name in own.split()]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    ("projection", "name", "spoil", "error", "message"),
    [
        pytest.param(projection, *row, id=f"{projection or 'dense'}-{row[0]}")
        for projection, rows in ((None, SPOILED), ("w2", SPOILED_WITH_EXPERTS))
        for row in rows
    ],
)
def test_a_spoiled_argument(where, projection, name, spoil, error, message):
    layer = full_layer(where, projection)
    before = layer.y.clone()
    assert users_of(name, projection)
    for function in users_of(name, projection):
        with pytest.raises(error, match=message):
            call_spoiled(function, layer, name, spoil)
    assert_same_bits(layer.y, before)


@pytest.mark.parametrize(
    ("function", "projection", "name", "spoil", "message"),
    [
        (lora_ops.add_lora_, "w13", "x", lambda x: x, r"a\[0\] must be \[L, R, K\], got \[3, 4, 16, 48\]"),
        (lora_ops.add_moe_lora_, None, "x", lambda x: x, r"a\[0\] must be \[L, E, R, K\], got \[3, 16, 48\]"),
        (lora_ops.add_moe_lora_, "w13", "b", each(lambda b: b[:, :2]), r"b\[0\] must have 4 experts"),
        (lora_ops.add_moe_lora_, "w13", "routing", routed(5, 3), r"must come from route_moe\(\) for 5"),
        (lora_ops.add_moe_lora_, "w13", "routing", routed_experts(5, 3, 3), r"\[5, 3\], got \[5, 2\]"),
        (lora_ops.shrink, "w13", "routing", lambda r: r[:0], r"routing must come from route_moe"),
    ],
    ids=range(6),
)
def test_arguments_from_different_layers(function, projection, name, spoil, message):
    with pytest.raises(ValueError, match=message):
        call_spoiled(function, full_layer("cpu", projection), name, spoil)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    ("projection", "name"), for_each_layer("weight bias", "topk_weights", both="routing scaling ranks")
)
def test_an_argument_on_another_device(where, projection, name):
    layer, other = full_layer(where, projection), "meta" if where == "cpu" else "cpu"
    for function in users_of(name, projection):
        with pytest.raises(ValueError, match=rf"{name} must be on {where}.*got {other}"):
            call_spoiled(function, layer, name, lambda tensor: tensor.to(other))


@pytest.mark.parametrize(
    ("slots", "num_slots", "error", "message"),
    [
        (torch.zeros(3), 2, TypeError, "slots must be int32 or int64, got torch.float32"),
        (torch.zeros(3, 2, 1).int(), 2, ValueError, r"slots must be \[T\].* got shape \[3, 2, 1\]"),
        ([0, 1], 2, TypeError, "slots must be a tensor, got list"),
        (torch.zeros(3).int(), 0, ValueError, "num_slots must be 1 to 1024, got 0"),
        (torch.zeros(3).int(), 1025, ValueError, "num_slots must be 1 to 1024, got 1025"),
        (torch.zeros(3).int(), 2.0, TypeError, "num_slots must be an int, got float"),
        (torch.zeros(1).int().expand(2**29 + 1), 2, ValueError, "slots must have at most 536870912 rows"),
    ],
    ids=range(7),
)
def test_route_refuses(slots, num_slots, error, message):
    with pytest.raises(error, match=message):
        lora_ops.route(slots, num_slots)


def ids(*shape, device="cpu"):
    return torch.zeros((), dtype=torch.int32, device=device).expand(shape)


@pytest.mark.parametrize(
    ("spoiled", "error", "message"),
    [
        ({"slots": torch.zeros(3)}, TypeError, "slots must be int32 or int64, got torch.float32"),
        ({"slots": ids(3, 1, 1)}, ValueError, r"slots must be \[T\].* got shape \[3, 1, 1\]"),
        ({"topk_ids": torch.zeros(3, 2)}, TypeError, "topk_ids must be int32 or int64, got torch.float32"),
        ({"topk_ids": [[0, 1]] * 3}, TypeError, "topk_ids must be a tensor, got list"),
        ({"topk_ids": ids(3)}, ValueError, r"topk_ids must be \[T, top_k\], got shape \[3\]"),
        ({"topk_ids": ids(4, 2)}, ValueError, r"topk_ids must be .* \[3, 1 or more\], got \[4, 2\]"),
        ({"topk_ids": ids(3, 0)}, ValueError, r"topk_ids must be .* \[3, 1 or more\], got \[3, 0\]"),
        ({"topk_ids": ids(3, 2**26)}, ValueError, "topk_ids must have at most 134217728 pairs"),
        ({"topk_ids": ids(3, 2, device="meta")}, ValueError, "topk_ids must be on cpu.* got meta"),
        ({"num_slots": 1025}, ValueError, "num_slots must be 1 to 1024, got 1025"),
        ({"num_experts": 0}, ValueError, "num_experts must be 1 to 1024, got 0"),
        ({"num_experts": 1025}, ValueError, "num_experts must be 1 to 1024, got 1025"),
        ({"num_experts": 4.0}, TypeError, "num_experts must be an int, got float"),
        ({"expert_map": torch.zeros(4)}, TypeError, "expert_map must be int32 or int64, got torch.float32"),
        ({"expert_map": [0, 1]}, TypeError, "expert_map must be a tensor or None, got list"),
        ({"expert_map": ids(2, 2)}, ValueError, r"expert_map must be .* got shape \[2, 2\]"),
        ({"expert_map": ids(4, device="meta")}, ValueError, "expert_map must be on cpu.* got meta"),
    ],
    ids=range(17),
)
def test_route_moe_refuses(spoiled, error, message):
    with pytest.raises(error, match=message):
        lora_ops.route_moe(
            **{"slots": ids(3), "topk_ids": ids(3, 2), "num_slots": 2, "num_experts": 4} | spoiled
        )


@pytest.mark.parametrize("stage", ["shrink", "expand"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("block_size_m", 8),
        ("block_size_n", 48),
        ("block_size_k", 4096),
        ("group_size_m", -1),
        ("num_warps", 3),
        ("num_stages", 9),
    ],
)
def test_a_tuning_scalar_out_of_range(stage, name, value):
    for projection, call in ((None, "linear"), (None, "add_lora"), ("w13", "add_lora"), (None, stage)):
        with pytest.raises(ValueError, match=rf"{stage}_{name} must be 0 \(tuned\) or .*, got {value}"):
            make_layer("cpu", projection=projection).run(call, **{f"{stage}_{name}": value})


@pytest.mark.parametrize(
    ("projection", "name"), for_each_layer("", "topk_weights", both="y x a b scaling hidden")
)
def test_in_place_calls_refuse_to_lose_a_gradient(projection, name):
    def spoil(value):
        return last(spoil)(value) if isinstance(value, list) else value.clone().requires_grad_()

    for function in {lora_ops.add_lora_, lora_ops.add_moe_lora_, lora_ops.expand_} & set(
        users_of(name, projection)
    ):
        with pytest.raises(ValueError, match=f"{name} requires grad"):
            call_spoiled(function, full_layer("cpu", projection), name, spoil)
        with torch.no_grad():
            call_spoiled(function, full_layer("cpu", projection), name, spoil)


@pytest.mark.parametrize(("kind", "call"), [case for case in CASES if "add" in case[1]])
def test_in_place_calls_bump_the_version(device, kind, call):
    layer = make_layer(device, **KINDS[kind])
    before = layer.y._version
    layer.run_onto(layer.y, call, layer.routing)
    assert layer.y._version > before


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("kind", "call"), CASES)
def test_inference_mode(where, kind, call):
    with torch.inference_mode():
        assert_right(make_layer(where, **KINDS[kind]), call)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_routing_whose_wrong_sizes_cancel_out_is_refused(device, weighted):
    """Both routings have one shape."""
    rows, slots = 36 if weighted else 70, torch.zeros(3, dtype=torch.int32)
    layer = make_layer(device, [0] * rows, 16, [16], num_slots=4, strengths=[1] * rows if weighted else None)
    routing = lora_ops.route(slots.to(device), 7, torch.ones(3, device=device) if weighted else None)
    assert routing.shape == layer.routing.shape
    lora_ops.linear(layer.x, layer.weight, layer.adapters, layer.routing)
    with pytest.raises(ValueError, match=f"for {rows} rows and 4 slots, got one for 3 rows and 7 slots"):
        lora_ops.linear(layer.x, layer.weight, layer.adapters, routing)


@pytest.mark.parametrize("num_experts", [1, 2, 8])
@pytest.mark.parametrize("call", ["add_lora", "expand"])
def test_a_routing_for_other_experts_is_refused_unless_all_share_the_adapters(device, num_experts, call):
    layer, shared = (
        make_layer(device, projection="w13", num_experts=4, shared=names) for names in ("", "ab")
    )
    routing = layer.replace(num_experts=num_experts).routing
    layer.run(call)
    with pytest.raises(ValueError, match="with top_k = 2 and 4 experts, got one for 5 tokens"):
        layer.run_onto(layer.y, call, routing)
    shared.run_onto(shared.y, call, routing)


def test_a_compiled_call_refuses_a_routing_for_other_experts():
    layer = make_layer("cpu", projection="w13", num_experts=4)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def shrink():
        return lora_ops.shrink(layer.x, layer.adapters, lora_ops.route_moe(layer.slots, layer.topk_ids, 3, 2))

    with pytest.raises(ValueError, match="4 experts, got one for"):
        shrink()


def test_a_count_beyond_64_bits_is_refused_by_name():
    with pytest.raises(ValueError, match="num_slots must fit in 64 bits"):
        lora_ops.route(torch.zeros(3, dtype=torch.int32), 2**70)
