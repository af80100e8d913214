"""An engine's workers agree on the layers that the plugin serves. These are real processes, with gloo."""

from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lora_ops.integrations.engine.decision import Decision, agreeing_with_peers


def _ways_after_agreeing(served, error=None):
    """Of two layers that need agreement, and one that does not."""
    candidates = {name: mock.Mock(way="linear") for name in served}
    decisions = {}
    expectation = pytest.raises(error) if error else nullcontext()
    with expectation, agreeing_with_peers(decisions, ["first", "second"], dist.group.WORLD):
        if error:
            raise error
        decisions |= {name: Decision(candidates.get(name)) for name in ("first", "second", "local")}
    for name, decision in decisions.items():
        assert name not in candidates or candidates[name].uninstall.called == (decision.way == "engine")
    return [decision.way for decision in decisions.values()]


def _work(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    every = ["first", "second", "local"]
    assert _ways_after_agreeing(every) == ["linear"] * 3
    if rank:
        assert _ways_after_agreeing(["second"]) == ["engine", "linear", "engine"]
        assert _ways_after_agreeing([], MemoryError) == []
    else:
        assert _ways_after_agreeing(every) == ["engine", "linear", "linear"]
        assert _ways_after_agreeing(every) == ["engine", "engine", "linear"]
    dist.barrier()
    dist.destroy_process_group()


def test_a_layer_is_served_by_all_workers_or_by_none_even_if_one_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_work, (tmp_path / "store",), nprocs=2)
