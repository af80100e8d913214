import json

import pytest
import torch

from lora_ops import cli
from lora_ops.bench import flux

pytest.importorskip("diffusers")


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    sizes = dict(num_layers=1, num_single_layers=1, num_attention_heads=1, joint_attention_dim=8)
    monkeypatch.setattr(flux, "_CPU_STEP", flux.Step("tiny", sizes, 4, 2, is_compiled=False))
    return lambda: cli.main(["bench", "--suite", "flux", "--output", str(tmp_path)])


def test_the_pool_is_timed_beside_the_base_and_diffusers(run, tmp_path):
    run()
    base, ours, theirs = json.loads((tmp_path / "flux.json").read_text())["records"]
    assert (ours["implementation"], theirs["implementation"]) == ("lora-ops", "diffusers")
    assert ours["of_base"] == pytest.approx(base["us"] / ours["us"])


def test_a_result_that_is_not_diffusers_gets_no_figure(run, monkeypatch, capsys):
    monkeypatch.setattr("diffusers.FluxTransformer2DModel.set_adapters", lambda *_: None)
    with pytest.raises(SystemExit, match="off PEFT's"):
        run()
    assert "of base" not in capsys.readouterr().out
