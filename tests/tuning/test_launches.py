"""Tables behind the real ops: what is launched, what `explain` says, and tiles that do not fit."""

import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import lora_ops
from lora_ops.core.shapes import Shape
from tests.support.back_ends import patched, running_on, settings_of
from tests.support.layers import make_layer
from tests.support.oracle import assert_right, assert_same_bits
from tests.tuning.tables import H200, layer_of, nested, put, put_vllm

triton = pytest.importorskip("triton")

SHAPE = Shape(16, 48, (32, 16), 16, 2)
SHRINK = {"block_size_m": 32, "block_size_n": 16, "block_size_k": 16, "group_size_m": 3, "num_stages": 5}
EXPAND = {"block_size_m": 64, "block_size_n": 16, "block_size_k": 32, "group_size_m": 2, "num_warps": 2}
# The stand-in GPU has no room for this many stages.
TOO_BIG = {"num_stages": 8}


@pytest.fixture
def launches(folder):
    """Interprets as an H200, and lists each kernel's name and keyword arguments."""
    from lora_ops.kernels import device

    seen, target = [], H200._replace(has_dependent_launch=False)
    with running_on("interpreter"):
        run = triton.JITFunction.run

        def record(kernel, *args, **kwargs):
            if not kwargs["warmup"] and "num_stages" in kwargs and "rout" not in kernel.__name__:
                seen.append((kernel.__name__, settings_of(args, kwargs)))
            if kwargs.get("num_stages") == TOO_BIG["num_stages"]:
                raise triton.OutOfResources(300000, 232448, "shared memory")
            return run(kernel, *args, **kwargs)

        with (
            mock.patch.object(triton.JITFunction, "run", record),
            patched(device, "target_of", return_value=target),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("error", "tuned tiles")
            yield seen


def explained(layer, call, **scalars):
    return lora_ops.explain(layer.run, call, **scalars)


@pytest.mark.parametrize("call", ["linear", "add_lora", "shrink", "expand", "expand_add"])
def test_tables_reach_the_launches_as_explained(folder, launches, call):
    path = put(folder, layer_of(SHAPE, shrink={**SHRINK, "split": 3}, expand=EXPAND, linear={}))
    layer = make_layer("cpu")
    steps = [step for step in explained(layer, call) if step["kernel"] != "pytorch"]
    assert not launches
    assert_right(layer, call, layer.run(call))
    assert steps
    for step, (name, arguments) in zip(steps, launches, strict=True):
        kernel = step["kernel"]
        tiles = {"shrink": {**SHRINK, "split": 3}, "expand": EXPAND}[kernel]
        assert name == f"{kernel}_kernel"
        assert {field: arguments[field] for field in tiles} == tiles
        assert tiles.items() <= step["tiles"].items()
        assert (step["source"], step["file"]) == ("folder", str(path))
        assert step["key"] == f"layers[0].rows.16.{kernel}"


@pytest.mark.parametrize(
    ("entry", "kernels", "launched"),
    [
        ({"base": {"split": 2}}, ["base", "shrink", "expand"], ["splitk_linear_kernel", "expand_kernel"]),
        ({"chain": {"split": 2}}, ["pytorch", "chain"], ["fused_shrink_expand_kernel"]),
        ({}, ["pytorch", "shrink", "expand"], ["shrink_kernel", "expand_kernel"]),
    ],
)
def test_a_table_chooses_the_launches_of_linear(folder, launches, entry, kernels, launched):
    put(folder, layer_of(SHAPE, linear=entry))
    layer = make_layer("cpu")
    steps = lora_ops.explain(lora_ops.linear, layer.x, layer.weight, layer.adapters, layer.routing)
    assert [step["kernel"] for step in steps] == kernels
    assert_right(layer, "linear", layer.run("linear"))
    assert [name for name, _ in launches] == launched


def test_an_ordinary_vllm_table_works(folder, launches):
    leaf = {"block_m": 256, "block_n": 8, "block_k": 16, "split_k": 64, "num_ctas": 1, "max_nreg": None}
    for kind in ("SHRINK", "EXPAND_TRUE"):
        put_vllm(folder, kind, nested([1, 2, 1, 1, 1], leaf))
    layer = make_layer("cpu")
    assert_right(layer, "add_lora", layer.run("add_lora"))
    assert [arguments["block_size_m"] for _, arguments in launches] == [128, 128]


def test_explain_with_experts_writes_nothing(folder, launches):
    path = put(folder, layer_of(Shape(4, 8, (8,), 4, 2, 2, 3), w13_shrink=SHRINK, w2_chain={}))
    adapters = lora_ops.Adapters([torch.ones(1, 3, 4, 8).half()], [torch.ones(1, 3, 8, 4).half()])
    routing = lora_ops.route_moe(torch.zeros(3).long(), torch.zeros(3, 2).long(), 1, 3)
    y = torch.ones(3, 2, 8).half()

    def explain(x):
        return lora_ops.explain(lora_ops.add_moe_lora_, y, x, adapters, routing, add_inputs=False)

    w13, w2, in_place = explain(y[:, 0].clone()), explain(y.clone()), explain(y)
    assert [(step["file"], step["key"]) for step in w13] == [
        (str(path), "layers[0].rows.4.w13_shrink"),
        (None, None),
    ]
    assert [step["key"] for step in w2] == ["layers[0].rows.4.w2_chain"]
    assert [step["kernel"] for step in in_place] == ["shrink", "expand"]
    assert (y == 1).all()
    assert not launches


def test_explain_scalars_and_an_empty_batch(launches):
    steps = explained(make_layer("cpu"), "add_lora", expand_num_warps=8)
    assert [(step["source"], step["file"]) for step in steps] == [("rules", None), ("scalars", None)]
    assert steps[1]["tiles"]["num_warps"] == 8
    assert explained(make_layer("cpu", slots=[]), "add_lora") == []


def test_explain_on_the_cpu_and_with_bad_arguments():
    layer = make_layer("cpu")
    assert explained(layer, "linear") == [
        {"kernel": "pytorch", "tiles": {}, "source": None, "file": None, "key": None}
    ]
    with pytest.raises(ValueError, match="shrink_num_warps"):
        explained(layer, "linear", shrink_num_warps=3)
    with pytest.raises(ValueError, match="has a config"):
        lora_ops.explain(lora_ops.route, layer.slots, 3)
    with pytest.raises(TypeError, match="call must be a function"):
        lora_ops.explain("linear")


@pytest.mark.parametrize(
    ("call", "entries"),
    [
        ("shrink", {"shrink": TOO_BIG}),
        ("expand_add", {"expand": TOO_BIG}),
        ("add_lora", {"shrink": SHRINK, "expand": TOO_BIG}),
        ("add_lora", {"chain": TOO_BIG}),
        ("linear", {"linear": {"base": TOO_BIG}}),
        ("linear", {"linear": {"base": {"split": 1}, "expand": TOO_BIG}}),
        ("linear", {"linear": {"expand": TOO_BIG}}),
    ],
)
def test_tiles_that_do_not_fit_fall_back_with_one_warning(folder, launches, call, entries):
    put(folder, layer_of(SHAPE, **entries), layer_of(SHAPE._replace(rows=32), **entries))
    layer = make_layer("cpu")
    with pytest.warns(RuntimeWarning, match=r"mine\.json: layers\[0\].*300000 of shared memory") as caught:
        first = layer.run(call)
    assert sum("tuned tiles" in str(warning.message) for warning in caught) == 1
    assert_right(layer, call, first)
    assert {step["source"] for step in explained(layer, call)} <= {"rules", None}

    launches.clear()
    assert_same_bits(layer.run(call), first)
    assert all(arguments["num_stages"] != TOO_BIG["num_stages"] for _, arguments in launches)
    assert_right(make_layer("cpu", slots=[0] * 20), call)


def test_scalars_outlast_a_table_that_does_not_fit(folder, launches):
    put(folder, layer_of(SHAPE, expand=TOO_BIG))
    layer = make_layer("cpu")
    with pytest.warns(RuntimeWarning, match="with expand_num_warps=2"):
        assert_right(layer, "add_lora", layer.run("add_lora", expand_num_warps=2))
    assert launches[-1][1]["num_warps"] == 2


@pytest.mark.parametrize("entries", [{}, {"expand": EXPAND}])
def test_scalars_that_do_not_fit_are_refused(folder, launches, entries):
    put(folder, layer_of(SHAPE, **entries))
    layer = make_layer("cpu")
    (a, b, *_), y = layer.adapters, layer.y.clone()
    with pytest.raises(ValueError, match="expand_num_stages=8 do not fit"):
        torch.ops.lora.add_lora(y, layer.x, a, b, layer.routing, expand_num_stages=8)
    assert_same_bits(y, layer.y)


@pytest.mark.parametrize(("hip", "architecture"), [(None, "sm90"), ("7.0", "gfx942")])
def test_a_target_knows_its_names(hip, architecture):
    from lora_ops.kernels import device

    properties = SimpleNamespace(
        name="Some GPU", major=9, minor=0, multi_processor_count=1, gcnArchName="gfx942:sramecc+:xnack-"
    )
    with (
        mock.patch.object(torch.cuda, "get_device_properties", return_value=properties),
        mock.patch.object(torch.version, "hip", hip),
        mock.patch.object(triton.runtime.driver, "_active", mock.MagicMock()),
    ):
        target = device.target_of.__wrapped__(torch.device("cuda", 0))
    assert (target.name, target.architecture) == ("Some GPU", architecture)
