"""Runs `lora-ops bench --suite engine` on a tiny model."""

import json

from lora_ops.bench.model.setups import SETUPS
from lora_ops.cli import main

CONFIG = dict(
    model_type="llama", vocab_size=128, hidden_size=64, intermediate_size=64, num_hidden_layers=30,
    num_attention_heads=2, num_key_value_heads=1,
)  # fmt: skip


def check_benchmark(engine, weights, arguments, folder, monkeypatch):
    monkeypatch.setitem(SETUPS, "smollm", SETUPS["smollm"]._replace(config=CONFIG))
    flags = [
        "--engine",
        engine,
        "--weights",
        weights,
        "--layers",
        "1",
        "--engine-args",
        json.dumps(arguments),
    ]
    main(["bench", "--suite", "engine", "--output", str(folder), *flags])
    saved = json.loads((folder / "engine.json").read_text())
    check, *steps = saved["records"]
    assert saved["complete"]
    assert check["plugin"].startswith("lora-ops: 4 layers run linear")
    assert check["worst_difference"] < 0.02 < 0.1 < check["mean_effect"]
    assert [list(step["tokens_per_second"]["wall"]) for step in steps] == [["base", "engine", "lora-ops"]] * 2
