import pytest
import torch

from lora_ops.bench.driver import Benchmark, Implementation, Variant
from lora_ops.measure import timing
from lora_ops.measure.accuracy import WrongRowError

RIGHT = Variant(lambda: None)


def raising(error):
    def step():
        raise error

    return step


def run(implementations, modes=("eager",)):
    benchmark = Benchmark(implementations, torch.device("cpu"))
    return {mode: benchmark.outcomes(mode, repeats=4) for mode in modes}


def peer(**variants):
    return Implementation(lambda: variants, may_fail=True)


def test_a_peers_failure_is_a_result():
    wrong = RIGHT._replace(check=raising(WrongRowError("off")))
    outcomes = run(
        {
            "absent": Implementation(raising(ImportError("no module")), may_fail=True),
            "failed": peer(only=Variant(raising(RuntimeError("first\nsecond")))),
            "wrong": peer(only=wrong),
            "ok": peer(bad=wrong, good=RIGHT),
        }
    )["eager"]
    assert all(outcome["status"] == name for name, outcome in outcomes.items())
    assert outcomes["failed"]["note"] == "config only: RuntimeError: first"
    assert outcomes["ok"]["config"] == "good"
    assert "config bad" in outcomes["ok"]["note"]


def test_a_failure_of_ours_is_raised():
    with pytest.raises(RuntimeError, match="broken"):
        run({"ours": Implementation(lambda: {"": Variant(raising(RuntimeError("broken")))})})


def test_a_peer_that_cannot_be_captured_keeps_its_eager_time(fake_graphs):
    def step():
        assert not fake_graphs.is_capturing

    implementations = {
        "ours": Implementation(lambda: {"": RIGHT}),
        "shy": peer(only=Variant(step)),
        "peer": peer(only=RIGHT),
    }
    outcomes = run(implementations, ["eager", "graph"])
    assert [outcomes[mode]["shy"]["status"] for mode in ("eager", "graph")] == ["ok", "failed"]
    assert outcomes["graph"]["ours"] == {"status": "ok", "us": 25.0}
    assert fake_graphs.captures[-2:] == [{"pool": None, "stream": "side"}, {"pool": "pool", "stream": "side"}]


def test_the_default_stream_is_never_captured(fake_graphs):
    fake_graphs.stream = "default"
    assert timing.gpu_times({"step": lambda: None}) == {"step": 100.0}
    assert fake_graphs.captures == [{"pool": None, "stream": None}]
