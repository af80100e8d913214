import functools
import importlib.util
import json

import pytest
import torch

from lora_ops import cli, torch_backend
from lora_ops.bench import training
from lora_ops.bench.cases import Case
from lora_ops.measure import random_tensors


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the suite on a tiny block, and returns its records."""
    size = ((32, (32, 16)), (48, (32,))), Case(24, "runs", adapters=3)
    monkeypatch.setattr(training, "_CPU_SIZE", size)
    monkeypatch.setattr(training, "_GPU_SIZE", size)
    monkeypatch.setattr(training, "_STEPS", 1)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager", fullgraph=True))

    def run(device="cpu", dtype=torch.float32):
        monkeypatch.setattr(
            random_tensors, "default_like", lambda: torch.empty(0, dtype=dtype, device=device)
        )
        cli.main(["bench", "--suite", "training", "--output", str(tmp_path)])
        return json.loads((tmp_path / "training.json").read_text())["records"]

    return run


@pytest.fixture
def without_peft(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "peft" else find(name, *rest)
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_libraries_get_each_dtype_of_adapters(run, capsys, device):
    pytest.importorskip("peft")
    records = run(device, torch.bfloat16)
    trained = [("lora-ops", 3), ("lora-ops", 2), ("PEFT", 3), ("PEFT, compiled", 3)]
    assert [(record["implementation"], record["layers"], record["adapter_dtype"]) for record in records] == [
        ("base", 3, None),
        ("base", 2, None),
        *((*pair, dtype) for dtype in ("bfloat16", "float32", "bfloat16") for pair in trained),
    ]
    assert [record.get("note", record["status"]) for record in records] == ["ok"] * 14
    assert [record["dropout"] for record in records] == [0] * 10 + [0.05] * 4
    assert records[10]["speed_over_peft"] == records[12]["us"] / records[10]["us"]
    assert all(0 < record["error"] < 0.02 for record in records[2:12])
    assert records[6]["speed_over_peft"] == records[8]["us"] / records[6]["us"]
    assert all((record.get("peak_bytes", 0) > 0) == (device == "cuda") for record in records)
    assert "float32, autocast" in capsys.readouterr().out


def test_it_goes_on_when_pefts_compiler_fails(run, monkeypatch, capsys):
    pytest.importorskip("peft")
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_: 1 / 0)
    assert [record["status"] for record in run()] == ["ok"] * 5 + ["failed"] + ["ok"] * 3 + ["failed"]
    assert "failed: ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.usefixtures("without_peft")
def test_it_runs_without_peft(run, capsys):
    assert [record["implementation"] for record in run()] == ["base"] * 2 + ["lora-ops"] * 4
    assert "PEFT is not installed" in capsys.readouterr().out


@pytest.mark.usefixtures("without_peft")
@pytest.mark.parametrize("spoilt", ["x", "a", "b"])
def test_a_wrong_gradient_ends_the_run(run, monkeypatch, tmp_path, spoilt):
    name = "input_gradient" if spoilt == "x" else "weight_gradient"
    right = getattr(torch_backend.backward, name)

    def wrong(*arguments):
        is_spoilt = spoilt == "x" or arguments[-1] == (spoilt == "b")  # B's gradient is transposed
        return right(*arguments) * (1.01 if is_spoilt else 1)

    monkeypatch.setattr(torch_backend.TorchBackEnd, name, staticmethod(wrong))
    with pytest.raises(SystemExit, match=r"wrong values at .* from lora-ops"):
        run()
    assert not (tmp_path / "training.json").exists()
