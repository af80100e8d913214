"""What needs no second process."""

import re
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lora_ops
from lora_ops import Adapters, parallel
from lora_ops.parallel import collectives, shards
from tests.parallel.support import Exchanges, make_adapters

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")

MANUAL = (Path(__file__).parents[2] / "docs/parallel.md").read_text(encoding="utf-8")
# in_features, out_features, and the heads of a column-parallel layer.
LLAMA_3_70B = {
    "q, k, v": (8192, [8192, 1024, 1024], [64, 8, 8]),
    "o": (8192, [8192], None),
    "gate, up": (8192, [28672, 28672], [8, 8]),
    "down": (28672, [8192], None),
}


def test_sharding_needs_a_group():
    with pytest.raises(ValueError, match="no default group"):
        parallel.shard_rows(make_adapters([4], 4))


def test_it_imports_without_torch_distributed(monkeypatch):
    """Such a build has the module, with little in it but `is_available`."""
    bare = types.ModuleType("torch.distributed")
    bare.is_available = lambda: False
    monkeypatch.setattr(torch, "distributed", bare)
    for name in [name for name in sys.modules if name.startswith("torch.distributed.")]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setitem(sys.modules, "torch.distributed", bare)
    modules = {path.stem: runpy.run_path(str(path)) for path in Path(parallel.__file__).parent.glob("*.py")}
    with pytest.raises(RuntimeError, match=r"needs torch\.distributed"):
        modules["collectives"]["group_of"](None)


def exchanged(in_features, out_features, heads, fully_sharded, rows, slots):
    """Forward and backward: the bytes of the tensors, and those that a GPU sends in a ring."""

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)

    full = Adapters(
        [empty(slots, 16, in_features) for _ in out_features], [empty(slots, n, 16) for n in out_features]
    )
    if heads:
        shard = parallel.shard_columns(full, heads=heads, fully_sharded=fully_sharded)
    else:
        shard = parallel.shard_rows(full, fully_sharded=fully_sharded)
    weight = parallel.shard_base(empty(sum(out_features), in_features), shard)
    routing = lora_ops.route(torch.empty(rows, dtype=torch.int32, device="meta"), slots)
    with Exchanges() as forward:
        y = parallel.linear(empty(rows, weight.shape[1]), weight, shard, routing)
    with Exchanges() as backward:
        y.backward(torch.empty_like(y))
    return torch.tensor(
        [
            [
                sum(size for _, size in seen),
                sum(size * (14 if op == "all_reduce" else 7) // 8 for op, size in seen),
            ]
            for seen in (forward.seen, backward.seen)
        ]
    )


def test_the_manual_gives_the_counted_bytes(monkeypatch):
    monkeypatch.setattr(shards, "group_of", lambda _: collectives.Group("on the meta device", 8, 0))
    table, sent = {}, 0
    for name, layer in LLAMA_3_70B.items():
        plain, full = (exchanged(*layer, form, rows=1, slots=1) for form in (False, True))
        per_token = exchanged(*layer, False, rows=2, slots=1) - plain
        columns = torch.stack([plain[0], per_token[1], plain[1] - per_token[1], *full])
        table[name], sent = columns[:, 0], sent + 80 * columns[:, 1]
    for name, row in {**table, "sent by each GPU, 80 layers": sent}.items():
        assert f"| {name} | {' | '.join(f'{size:,}' for size in row.tolist())} |" in MANUAL


def test_the_manual_lists_the_public_calls():
    calls = re.findall(r"^\| `(\w+)\(", MANUAL, re.MULTILINE)
    assert sorted(["MoeShard", "Shard", *calls]) == parallel.__all__
