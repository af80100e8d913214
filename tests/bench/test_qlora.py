import json

import pytest
import torch

from lora_ops import cli
from lora_ops.bench import qlora
from lora_ops.bench.model import setups

pytest.importorskip("peft")
pytest.importorskip("bitsandbytes")


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    setup = setups.SETUPS["smollm"]
    sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2, num_key_value_heads=2)
    monkeypatch.setitem(setups.SETUPS, "smollm", setup._replace(config=setup.config | sizes))
    monkeypatch.setattr(qlora, "_SIZES", qlora._SIZES | {"num_hidden_layers": 1, "vocab_size": 32})
    monkeypatch.setattr(qlora, "_CPU_LOADS", [qlora.Load(3, False), qlora.Load(3, True)])
    return lambda: cli.main(["bench", "--suite", "qlora", "--output", str(tmp_path)])


def test_the_pool_is_timed_beside_peft(run, tmp_path):
    run()
    *_, theirs, one, eight = json.loads((tmp_path / "qlora.json").read_text())["records"]
    assert (theirs["implementation"], theirs["load"]["checkpointing"]) == ("peft", True)
    assert max(one["error"], eight["error"]) < 1e-4
    assert one["speedup"] == pytest.approx(theirs["us"] / one["us"])


def test_wrong_gradients_get_no_figure(run, monkeypatch, capsys):
    in_peft = qlora._in_peft
    monkeypatch.setattr(
        qlora,
        "_in_peft",
        lambda model, adapter, setup: in_peft(model, {k: -v for k, v in adapter.items()}, setup),
    )
    with pytest.raises(SystemExit, match="gradients are off from PEFT's"):
        run()
    assert "PEFT's speed" not in capsys.readouterr().out
