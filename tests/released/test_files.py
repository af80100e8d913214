"""An adapter and benchmark results that the release wrote."""

import json
from unittest import mock

import pytest
import safetensors.torch
import torch

import lora_ops
from lora_ops import cli
from tests.released import FIXTURES

VALUES = safetensors.torch.load_file(FIXTURES / "0.1.0/values.safetensors")
RESULTS = json.loads((FIXTURES / "0.1.0/results.json").read_text())


def test_a_saved_adapter_gives_the_released_logits_and_is_saved_again_unchanged(tmp_path):
    pytest.importorskip("transformers")
    from tests.released.model import base_model, logits

    model = base_model()
    assert (logits(model) - VALUES["logits"])[0].abs().max() > 0.1
    pool = lora_ops.attach(model, num_slots=2, max_rank=2)
    pool.load("saved", FIXTURES / "0.1.0/adapter")
    with pool.use(["saved", None]):
        torch.testing.assert_close(logits(model), VALUES["logits"], rtol=1e-4, atol=1e-4)

    pool.save("saved", tmp_path / "again")
    old, new = (
        safetensors.torch.load_file(folder / "adapter_model.safetensors")
        for folder in (FIXTURES / "0.1.0/adapter", tmp_path / "again")
    )
    torch.testing.assert_close(new, old)


def test_saved_results_are_drawn_with_their_values(tmp_path):
    figure = pytest.importorskip("matplotlib.figure").Figure
    with mock.patch.object(figure, "savefig", autospec=True, side_effect=figure.savefig) as save:
        cli.main(["bench", "--plot", str(FIXTURES / "0.1.0/results.json"), "--output", str(tmp_path)])
    assert (tmp_path / "rows-eager.png").read_bytes().startswith(b"\x89PNG")
    drawn = [y for axes in save.call_args.args[0].axes for line in axes.lines for y in line.get_ydata()]
    for record in RESULTS["records"]:
        times = {name: outcome["us"] for name, outcome in record["entrants"].items()}
        if RESULTS["suites"][record["suite"]]["metric"] == "tax":
            base = times.pop("base")
            times = {name: time / base - 1 for name, time in times.items()}
        for value in times.values():
            assert pytest.approx(value) in drawn


def _key_paths(value, path=()):
    if isinstance(value, dict):
        return {path}.union(*(_key_paths(member, (*path, key)) for key, member in value.items()))
    if isinstance(value, list):
        return {path}.union(*(_key_paths(element, path) for element in value))
    return {path}


def test_new_results_have_the_keys_of_version_1(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cli.main(["bench", "--sweep", "rows", "--rows", "2", "--output", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["version"] == 1
    assert _key_paths(RESULTS) - _key_paths(results) == set()
    for name, suite in RESULTS["suites"].items():
        assert results["suites"][name]["metric"] == suite["metric"]
