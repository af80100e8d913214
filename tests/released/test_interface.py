"""Names, parameters, schemas and flags may be added to. Every released call must still bind as it did."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import lora_ops
from tests.released import FIXTURES, RELEASES, interface
from tests.released.interface import broken_calls, parameters_of, parse_schema

RELEASED = {
    release: json.loads((FIXTURES / release / "interface.json").read_text()) for release in RELEASES[1:]
}
ROOT = Path(__file__).parents[2]


def each(kind):
    return [(release, key) for release in RELEASED for key in RELEASED[release][kind]]


@pytest.fixture(scope="module")
def names():
    return interface.names()


@pytest.mark.parametrize(("release", "name"), each("names"))
def test_a_public_name_takes_the_released_calls(names, release, name):
    if library := interface.TRAINERS.get(name.rpartition(".")[0]):
        pytest.importorskip(library)
    assert name in names
    if (released := RELEASED[release]["names"][name]) is not None:
        assert broken_calls(released, names[name]) == []


@pytest.mark.parametrize(("release", "op"), each("schemas"))
def test_a_public_op_takes_the_released_calls(release, op):
    released, released_results = parse_schema(RELEASED[release]["schemas"][op])
    current, results = parse_schema(interface.schemas()[op])
    assert broken_calls(released, current) == []
    assert results == released_results


def test_adapters_keeps_the_path_and_the_fields_that_saved_files_name():
    assert (
        f"{lora_ops.Adapters.__module__}.{lora_ops.Adapters.__qualname__}" == "lora_ops.functional.Adapters"
    )
    assert lora_ops.functional.Adapters is lora_ops.Adapters
    assert lora_ops.Adapters._fields == ("a", "b", "scaling", "ranks")


@pytest.mark.parametrize(("release", "command"), each("commands"))
def test_a_command_takes_the_released_flags(release, command):
    released, current = RELEASED[release]["commands"][command], interface.commands()[command]
    for flag, old in released.items():
        new = current[flag]
        assert new["nargs"] == old["nargs"], flag
        assert old["default"] in (None, new["default"]), flag
        assert new["choices"] is None or set(old["choices"] or [None]) <= set(new["choices"]), flag
    required = {flag for flag, new in current.items() if new["required"]}
    assert required <= {flag for flag, old in released.items() if old["required"]}


@pytest.mark.parametrize(
    ("name", "module", "function"),
    [("lora-ops", "lora_ops.cli", "main"), ("lora_ops", "lora_ops.integrations.vllm.plugin", "register")],
)
def test_an_entry_point_keeps_its_path(name, module, function):
    assert f'{name} = "{module}:{function}"' in (ROOT / "pyproject.toml").read_text().splitlines()
    assert broken_calls([], parameters_of(getattr(importlib.import_module(module), function))) == []


@pytest.mark.parametrize(("module", "word"), [("lora_ops.cli", "demo"), ("lora_ops.bench.costs", "experts")])
def test_a_module_still_runs_as_a_program(module, word):
    assert word in subprocess.check_output([sys.executable, "-m", module, "--help"], cwd=ROOT, text=True)


def test_the_plugin_is_switched_by_its_variable(monkeypatch, caplog):
    from lora_ops.integrations.vllm.plugin import register

    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setenv("LORA_OPS_VLLM", "0")
    register()
    assert not caplog.text
    monkeypatch.setenv("LORA_OPS_VLLM", "1")
    register()
    assert "every layer is left to vLLM" in caplog.text


@pytest.mark.parametrize(
    ("schema", "is_compatible"),
    [
        ("f(Tensor x, Tensor? r=None, Tensor? new=None, *, int s=0) -> ()", True),
        ("f(Tensor x, Tensor? r=None, *, int new=1, int s=0) -> ()", True),
        ("f(Tensor x, Tensor? r=None, int s=0) -> ()", True),
        ("f(Tensor x, Tensor? new=None, Tensor? r=None, *, int s=0) -> ()", False),
        ("f(Tensor x, Tensor? r=None, *, int new, int s=0) -> ()", False),
        ("f(Tensor x, *, Tensor? r=None, int s=0) -> ()", False),
        ("f(Tensor y, Tensor? r=None, *, int s=0) -> ()", False),
        ("f(Tensor(a!) x, Tensor? r=None, *, int s=0) -> ()", False),
        ("f(Tensor x, Tensor? r=None, *, int s=1) -> ()", False),
        ("f(Tensor x, Tensor? r, *, int s=0) -> ()", False),
        ("f(Tensor x, Tensor? r=None) -> ()", False),
    ],
)
def test_the_comparison_allows_growth_and_nothing_else(schema, is_compatible):
    released, _ = parse_schema("f(Tensor x, Tensor? r=None, *, int s=0) -> ()")
    assert (broken_calls(released, parse_schema(schema)[0]) == []) == is_compatible
