import json

import pytest
import torch

import lora_ops
from lora_ops import cli


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def command():
        cli.main(["bench", "--suite", "moe", "--output", str(tmp_path)])
        return json.loads((tmp_path / "moe.json").read_text())

    return command


def test_without_vllm_the_base_is_the_layer_without_adapters(run):
    saved = run()
    assert saved["complete"]
    assert list(saved["mean_tax"]) == ["", "fp8_block"]
    for record in saved["records"]:
        times = {name: own["us"] for name, own in record["entrants"].items()}
        assert record["base"] == "plain"
        assert record["tax"] == {name: times[name] / times["plain"] - 1 for name in ("idle", "moe")}


def test_a_layer_that_drops_an_adapter_is_not_timed(run, monkeypatch, capsys):
    moe = lora_ops.moe
    monkeypatch.setattr(lora_ops, "moe", lambda *args, **scales: moe(*args[:4], None, *args[5:], **scales))
    with pytest.raises(SystemExit) as ended:
        run()
    assert "wrong values at small" in f"{ended.value}{capsys.readouterr().err}"
