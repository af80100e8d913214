"""Bad arguments raise, by name, before anything is written."""

import pytest
import torch

import lora_ops
from tests.support.back_ends import DEVICES
from tests.support.layers import CALLS, make_layer
from tests.support.oracle import assert_right, assert_same_bits


def each(change):
    return lambda factors: [change(factor) for factor in factors]


def last(change):
    return lambda factors: [*factors[:-1], change(factors[-1])]


def routed(rows, num_slots):
    return lambda routing: lora_ops.route(routing.new_zeros(rows), num_slots)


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

# Each wrapper's own arguments, and the fields of Adapters that it uses.
USES = {
    lora_ops.linear: ("x weight routing bias", "a b scaling ranks"),
    lora_ops.add_lora_: ("y x routing offset", "a b scaling ranks"),
    lora_ops.shrink: ("x routing", "a scaling ranks"),
    lora_ops.expand_: ("y hidden routing offset", "b ranks"),
    lora_ops.expand: ("hidden routing", "b ranks"),
}


def call_spoiled(function, layer, name, spoil):
    values = vars(layer) | layer.adapters._asdict() | {"routing": layer.routing, "offset": 0}
    values[name] = spoil(values[name])
    adapters = lora_ops.Adapters(*(values[field] for field in lora_ops.Adapters._fields))
    return function(adapters=adapters, **{own: values[own] for own in USES[function][0].split()})


def users_of(name):
    return [function for function, names in USES.items() if name in " ".join(names).split()]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("name", "spoil", "error", "message"), SPOILED, ids=[row[0] for row in SPOILED])
def test_a_spoiled_argument(where, name, spoil, error, message):
    layer = make_layer(where, ranks=[16, 8, 1], biased=True)
    before = layer.y.clone()
    assert users_of(name)
    for function in users_of(name):
        with pytest.raises(error, match=message):
            call_spoiled(function, layer, name, spoil)
    assert_same_bits(layer.y, before)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", ["routing", "scaling", "ranks", "weight", "bias"])
def test_an_argument_on_another_device(where, name):
    layer, other = make_layer(where, ranks=[16, 8, 1], biased=True), "meta" if where == "cpu" else "cpu"
    for function in users_of(name):
        with pytest.raises(ValueError, match=rf"{name} must be on {where}.*got {other}"):
            call_spoiled(function, layer, name, lambda tensor: tensor.to(other))


@pytest.mark.parametrize(
    ("slots", "num_slots", "error", "message"),
    [
        (torch.zeros(3), 2, TypeError, "slots must be int32 or int64, got torch.float32"),
        (torch.zeros(3, 2).int(), 2, ValueError, r"slots must be \[T\].* got shape \[3, 2\]"),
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
    for call in ("linear", "add_lora", stage):
        with pytest.raises(ValueError, match=rf"{stage}_{name} must be 0 \(tuned\) or .*, got {value}"):
            make_layer("cpu").run(call, **{f"{stage}_{name}": value})


@pytest.mark.parametrize("name", ["y", "x", "a", "b", "scaling", "hidden"])
def test_in_place_calls_refuse_to_lose_a_gradient(name):
    def spoil(value):
        return last(spoil)(value) if isinstance(value, list) else value.clone().requires_grad_()

    for function in {lora_ops.add_lora_, lora_ops.expand_} & set(users_of(name)):
        with pytest.raises(ValueError, match=f"{name} requires grad"):
            call_spoiled(function, make_layer("cpu"), name, spoil)
        with torch.no_grad():
            call_spoiled(function, make_layer("cpu"), name, spoil)


@pytest.mark.parametrize("call", ["linear", "shrink"])
def test_backward_raises_rather_than_leaving_gradients_out(call):
    layer = make_layer("cpu")
    layer.adapters.a[0].requires_grad_()
    with pytest.raises(NotImplementedError, match=f"lora.{call} has no gradient"):
        layer.run(call).sum().backward()


def test_in_place_calls_bump_the_version(device):
    layer = make_layer(device)
    for write, source in ((lora_ops.add_lora_, layer.x), (lora_ops.expand_, layer.hidden)):
        before = layer.y._version
        write(layer.y, source, layer.adapters, layer.routing)
        assert layer.y._version > before


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("call", CALLS)
def test_inference_mode(where, call):
    with torch.inference_mode():
        assert_right(make_layer(where), call)
