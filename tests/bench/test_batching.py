import json

import pytest
import torch

from lora_ops import cli
from lora_ops.bench import batching
from lora_ops.bench.model import setups

pytest.importorskip("transformers")


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    setup = setups.SETUPS["smollm"]
    sizes = dict(vocab_size=64, hidden_size=36, intermediate_size=48, num_hidden_layers=1)
    config = setup.config | sizes
    monkeypatch.setitem(setups.SETUPS, "smollm", setup._replace(config=config))
    monkeypatch.setattr(batching, "_CPU_LOADS", [batching.Load("eager", 16, 4, 4, rounds=1)])
    return lambda: cli.main(["bench", "--suite", "batching", "--output", str(tmp_path)])


def test_the_pool_is_timed_beside_the_base(run, tmp_path):
    run()
    base, ours = json.loads((tmp_path / "batching.json").read_text())["records"]
    assert (ours["implementation"], ours["shortfall"]) == ("lora-ops", 0)
    assert ours["of_base"] == pytest.approx(base["us"] / ours["us"])
    assert ours["tokens_per_s"] == pytest.approx(64e6 / ours["us"])


def test_requests_with_each_others_adapters_get_no_figure(run, monkeypatch, capsys):
    server = batching._Server
    monkeypatch.setattr(
        batching, "_Server", lambda model, load, names: server(model, load, names and names[::-1])
    )
    with pytest.raises(SystemExit, match="not those that its adapter gives"):
        run()
    assert "tokens/s" not in capsys.readouterr().out
