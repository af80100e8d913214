import json

import pytest
import torch

import lora_ops
from lora_ops import cli
from lora_ops.bench import moe, workload


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def command(suite="moe"):
        cli.main(["bench", "--suite", suite, "--output", str(tmp_path)])
        return json.loads((tmp_path / f"{suite}.json").read_text())

    return command


def test_without_vllm_the_base_is_the_layer_without_adapters(run):
    saved = run()
    assert saved["complete"]
    assert list(saved["mean_overhead"]) == ["", "fp8_block", "int4"]
    for record in saved["records"]:
        times = {name: outcome["us"] for name, outcome in record["implementations"].items()}
        assert record["base"] == "plain"
        assert record["overhead"] == {name: times[name] / times["plain"] - 1 for name in ("idle", "moe")}


def test_six_adapters_meet_an_expert_in_the_busy_cases(run):
    for model, case, _ in [*moe.BusyMoe.gpu_cases, *moe.BusyMoe.cpu_cases]:
        shape = moe.MODELS[model]
        batch = workload.random_expert_batch(shape, case.slots("cpu"), case.num_slots)
        assert len((batch.slots[:, None] * shape.experts + batch.topk_ids).unique()) >= 6 * shape.experts
    assert run("moe-busy")["mean_overhead"][""].keys() == {"idle", "moe"}


def test_a_layer_that_drops_an_adapter_is_not_timed(run, monkeypatch, capsys):
    right = lora_ops.moe
    monkeypatch.setattr(lora_ops, "moe", lambda *args, **scales: right(*args[:4], None, *args[5:], **scales))
    with pytest.raises(SystemExit) as ended:
        run()
    assert "wrong values at small" in f"{ended.value}{capsys.readouterr().err}"
