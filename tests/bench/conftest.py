import contextlib
import json
from types import SimpleNamespace

import pytest
import torch

from lora_ops import cli
from lora_ops.bench import experts, workload
from lora_ops.bench.workload import ExpertShape
from lora_ops.measure import timing


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setattr(workload, "scaled_down", lambda _: ((32, (32, 16, 16)), (32, (32,))))
    monkeypatch.setattr(experts, "_CPU_SHAPE", ExpertShape(hidden=32, inner=16, experts=4, top_k=2))
    monkeypatch.setattr(timing, "copy_speed", lambda _: 1e4)


@pytest.fixture
def bench(tmp_path):
    """Runs the command, and returns what it saved."""

    def run(flags):
        cli.main(["bench", "--output", str(tmp_path), *flags.split()])
        return json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.fixture
def fake_graphs(monkeypatch):
    """Stands in for CUDA graphs. `captures` lists each one's options; `is_capturing` is for the steps."""
    state = SimpleNamespace(captures=[], is_capturing=False, stream="side")

    @contextlib.contextmanager
    def graph(_, **options):
        state.captures.append(options)
        state.is_capturing = True
        try:
            yield
        finally:
            state.is_capturing = False

    fakes = {
        "graph": graph,
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: None, pool=lambda: "pool"),
        "Event": lambda enable_timing: SimpleNamespace(record=lambda: None, elapsed_time=lambda _: 0.1),
        "current_stream": lambda: state.stream,
        "default_stream": lambda: "default",
        "synchronize": lambda: None,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(timing, "_evictor", lambda _: torch.ones(1))
    return state
