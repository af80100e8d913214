import json
from types import SimpleNamespace

import pytest
import torch

from lora_ops import cli
from lora_ops.bench import vllm_calls
from lora_ops.bench.cases import Case
from lora_ops.bench.peers import vllm
from lora_ops.integrations import vllm as ours
from lora_ops.measure import random_tensors, timing

TIMES = {"base": 400.0, "vllm": 800.0, "lora-ops": 500.0, "plugin": 480.0}


def run(folder):
    cli.main(["bench", "--suite", "vllm", "--output", str(folder)])


@pytest.fixture
def peer(monkeypatch, fake_graphs):
    """Our own calls stand in for vLLM's, on a small block."""
    peer = SimpleNamespace(**vars(ours), _LORA_A_PTR_DICT={0: "stale"}, _LORA_B_PTR_DICT={0: "stale"})
    monkeypatch.setattr(vllm, "load", lambda _: peer)
    monkeypatch.setattr(vllm_calls, "_set_up", lambda _: None)
    monkeypatch.setattr(random_tensors, "default_like", lambda: torch.empty(0))
    monkeypatch.setattr(vllm_calls, "CASES", (Case(1, adapters=1), Case(6, "runs", adapters=3)))
    monkeypatch.setattr(timing, "replay_times", lambda graphs: {key: TIMES[key[0]] for key in graphs})
    return peer


def test_each_case_and_the_mean_are_printed_and_saved(peer, tmp_path, capsys):
    run(tmp_path)
    saved = json.loads((tmp_path / "vllm.json").read_text())
    assert saved["complete"]
    assert [(record["case"]["rows"], record["us"]["base"]) for record in saved["records"]] == [
        (1, 400),
        (6, 400),
    ]
    assert saved["mean_overhead"] == pytest.approx({"vllm": 1.0, "lora-ops": 0.25, "plugin": 0.2})
    assert capsys.readouterr().out.splitlines()[-3].split() == ["mean", "100.0%", "25.0%", "20.0%", "4.00x"]
    assert not peer._LORA_A_PTR_DICT
    assert not peer._LORA_B_PTR_DICT


def test_wrong_values_are_not_timed(peer, fake_graphs, tmp_path):
    peer.lora_expand = lambda *_, **__: None
    with pytest.raises(SystemExit, match=r"wrong values at 1 row, .* from vllm"):
        run(tmp_path)
    assert not fake_graphs.captures


def test_compiling_ahead_runs_every_layer(peer):
    inputs = set()
    peer.lora_shrink = lambda x, a, *rest: (inputs.add((len(x), len(a))), ours.lora_shrink(x, a, *rest))
    vllm_calls._compile(vllm_calls.CASES[1])
    assert inputs == {(6, 3), (6, 1)}


def test_it_says_what_it_needs(monkeypatch, tmp_path):
    monkeypatch.setattr(random_tensors, "default_like", lambda: torch.empty(0))
    with pytest.raises(SystemExit, match="needs a GPU"):
        run(tmp_path)
    monkeypatch.setattr(vllm, "OPS", "no_such_package")
    with pytest.raises(ImportError, match="needs vLLM's kernels: cannot import no_such_package"):
        vllm_calls._set_up(SimpleNamespace(is_cuda=True))
