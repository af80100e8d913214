"""`opcheck` misses swapped scalars, wrong defaults and extra parameters, so they are compared here."""

import importlib
import inspect

import pytest
import torch

import fake_impls
import lora_ops
from compile_tests.ops import CASES, INTERNAL_CASES, OPS, mutates, op_of, overload, sample
from lora_ops.core.back_end import BackEnd
from lora_ops.ops.dispatch import implementation_of
from tests.support.back_ends import DEVICES, needs_triton

SCALARS = ["block_size_m", "block_size_n", "block_size_k", "group_size_m", "num_warps", "num_stages"]
SHRINK, EXPAND = ([f"{stage}_{scalar}" for scalar in SCALARS] for stage in ("shrink", "expand"))

# What programs are written against: an entry may gain optional arguments, and never change otherwise.
PUBLIC = {
    "route": ("slots num_slots weights=None", []),
    "route_moe": ("slots topk_ids num_slots num_experts expert_map=None weights=None", []),
    "shrink": ("x a routing scaling=None ranks=None dropout=None seed=None", SHRINK),
    "shrink_embedding": ("token_ids a routing scaling=None ranks=None", []),
    "expand": ("y hidden b routing ranks=None offset=0 add_inputs=True", EXPAND),
    "add_lora": ("y x a b routing scaling=None ranks=None offset=0", SHRINK + EXPAND),
    "fused_moe_lora": (
        "y x a b routing topk_weights=None scaling=None ranks=None offset=0 add_inputs=True",
        SHRINK + EXPAND,
    ),
    "linear": (
        "x weight a b routing bias=None scaling=None ranks=None weight_scale=None dropout=None seed=None "
        "weight_format=",
        SHRINK + EXPAND,
    ),
    "moe": (
        "x w13 w2 a13 b13 a2 b2 slots topk_ids topk_weights activation=silu bias13=None bias2=None "
        "w13_scale=None w2_scale=None expert_map=None scaling13=None ranks13=None scaling2=None ranks2=None "
        "slot_weights=None w13_format= w2_format=",
        SHRINK + EXPAND,
    ),
}


def test_the_namespace_holds_the_fakes_and_nothing_else():
    assert OPS == sorted(fake_impls.__all__) == sorted({op_of(case) for case in CASES + INTERNAL_CASES})
    assert [name for name in OPS if not name.startswith("_")] == sorted(PUBLIC)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("route", "slots num_slots weights=None"),
        ("route_moe", "slots topk_ids num_slots num_experts expert_map=None weights=None"),
        ("linear", "x weight adapters routing bias=None weight_scale=None dropout=None"),
        ("with_lora", "base x adapters routing dropout=None"),
        ("add_lora_", "y x adapters routing offset=0"),
        ("add_moe_lora_", "y x adapters routing topk_weights=None offset=0 add_inputs=True"),
        ("shrink", "x adapters routing dropout=None"),
        ("shrink_embedding", "token_ids adapters routing"),
        ("expand_", "y hidden adapters routing offset=0 add_inputs=True"),
        ("expand", "hidden adapters routing"),
        ("explain", "call *args **kwargs"),
    ],
)
def test_the_wrapper_is_the_public_one(name, arguments):
    assert name in lora_ops.__all__
    parameters = inspect.signature(getattr(lora_ops, name)).parameters.values()
    assert [
        str(parameter.replace(annotation=parameter.empty)) for parameter in parameters
    ] == arguments.split()


@pytest.mark.parametrize("name", PUBLIC)
def test_the_schema_is_the_public_one(name):
    arguments = overload(name)._schema.arguments
    spelled = [f"{a.name}={a.default_value}" if a.has_default_value() else a.name for a in arguments]
    plain, scalars = PUBLIC[name]
    assert spelled == plain.split() + [f"{scalar}=0" for scalar in scalars]
    assert [a.name for a in arguments if a.kwarg_only] == scalars
    assert [a.name for a in arguments if a.alias_info and a.alias_info.is_write] == ["y"] * mutates(name)


@pytest.mark.parametrize("name", OPS)
def test_the_fake_matches_the_schema(name):
    Parameter = inspect.Parameter
    from_schema = [
        (
            argument.name,
            Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            argument.default_value if argument.has_default_value() else Parameter.empty,
        )
        for argument in overload(name)._schema.arguments
    ]
    parameters = inspect.signature(getattr(fake_impls, name)).parameters.values()
    assert [(parameter.name, parameter.kind, parameter.default) for parameter in parameters] == from_schema


@pytest.mark.parametrize("name", OPS)
def test_the_implementation_matches_the_fake(name):
    """It takes the back end first, and the tuning scalars by their names."""
    _, *own = inspect.signature(implementation_of(name)).parameters.values()
    fake = inspect.signature(getattr(fake_impls, name)).parameters.values()
    plain = [parameter for parameter in fake if parameter.kind is not parameter.KEYWORD_ONLY]
    assert own[: len(plain)] == plain
    assert [parameter.kind for parameter in own[len(plain) :]] == [inspect.Parameter.VAR_KEYWORD] * (
        len(plain) < len(fake)
    )


@pytest.mark.parametrize(
    "path",
    ["torch_backend.TorchBackEnd", pytest.param("ops.triton_back_end.TritonBackEnd", marks=needs_triton)],
)
def test_each_back_end_has_the_whole_interface(path):
    module, _, name = path.rpartition(".")
    back_end = object.__new__(getattr(importlib.import_module(f"lora_ops.{module}"), name))
    for method in BackEnd.__abstractmethods__:
        wanted = list(inspect.signature(getattr(BackEnd, method)).parameters)[1:]
        assert list(inspect.signature(getattr(back_end, method)).parameters) == wanted


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(device, case):
    scalars = {scalar: 4 for scalar in PUBLIC[op_of(case)][1] if scalar.endswith("num_warps")}
    for rows, chosen in ((20, {}), (1, scalars)):
        results = torch.library.opcheck(overload(case), tuple(sample(case, device, rows).values()), chosen)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", [*INTERNAL_CASES, "linear"])
@pytest.mark.parametrize("device", DEVICES)
def test_opcheck_of_training(device, case):
    arguments = sample(case, device)
    if case in ("linear", "_delta", "_expanded"):
        arguments["b"][0].requires_grad_()
    results = torch.library.opcheck(overload(case), tuple(arguments.values()))
    assert set(results.values()) == {"SUCCESS"}
