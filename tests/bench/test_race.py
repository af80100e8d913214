import pytest
import torch

from lora_ops.bench import race, timing
from lora_ops.bench.race import Entrant, Entry, Race
from lora_ops.bench.workload import WrongRowError

RIGHT = Entry(lambda: None)


def raising(error):
    def step():
        raise error

    return step


def run(entrants, modes=("eager",)):
    return race.run(Race(entrants, blocks=4, floor_bytes=0), modes, torch.device("cpu"))


def peer(**entries):
    return Entrant(lambda: entries, may_fail=True)


def test_a_peers_failure_is_a_result():
    wrong = RIGHT._replace(check=raising(WrongRowError("off")))
    outcomes = run(
        {
            "absent": Entrant(raising(ImportError("no module")), may_fail=True),
            "failed": peer(only=Entry(raising(RuntimeError("first\nsecond")))),
            "wrong": peer(only=wrong),
            "ok": peer(bad=wrong, good=RIGHT),
        }
    )["eager"]
    assert all(outcome["status"] == name for name, outcome in outcomes.items())
    assert outcomes["failed"]["note"] == "tiling only: RuntimeError: first"
    assert outcomes["ok"]["tiling"] == "good"
    assert "tiling bad" in outcomes["ok"]["note"]


def test_a_failure_of_ours_is_raised():
    with pytest.raises(RuntimeError, match="broken"):
        run({"ours": Entrant(lambda: {"": Entry(raising(RuntimeError("broken")))})})


def test_a_peer_that_cannot_be_captured_keeps_its_eager_time(fake_graphs):
    def step():
        assert not fake_graphs.is_capturing

    entrants = {"ours": Entrant(lambda: {"": RIGHT}), "shy": peer(only=Entry(step)), "peer": peer(only=RIGHT)}
    outcomes = run(entrants, ["graph", "eager"])
    assert [outcomes[mode]["shy"]["status"] for mode in ("eager", "graph")] == ["ok", "failed"]
    assert outcomes["graph"]["ours"] == {"status": "ok", "us": 25.0}
    assert fake_graphs.captures[-2:] == [{"pool": None, "stream": "side"}, {"pool": "pool", "stream": "side"}]


def test_the_default_stream_is_never_captured(fake_graphs):
    fake_graphs.stream = "default"
    assert timing.gpu_times({"step": lambda: None}) == {"step": 100.0}
    assert fake_graphs.captures == [{"pool": None, "stream": None}]
