"""Wrote `fixtures/`. It runs only in a checkout of 2ad0b2b, whose internals it uses to write the table.

git worktree add ../release 2ad0b2b && cp -r tests/released ../release/tests
cd ../release && python -m tests.released.record
"""

import json
import shutil
import tempfile

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import lora_ops
from lora_ops import cli
from tests.released import FIXTURES, interface, model
from tests.released.explained import explained

SLOTS, EXPERTS, RANK, K, N = 3, 2, 4, 8, (6, 2)


def _write_json(name, value):
    (FIXTURES / name).write_text(json.dumps(value, indent=1) + "\n")


def _table():
    """By the function that `lora-ops tune` saves with. It has every kind of entry, and every field."""
    from lora_ops.tuning.tiles import Method, Op, Plan, Shape, Tiles

    from lora_ops.tuning.table_file import Table, file_name, write_table

    shrink, expand = Tiles(32, 16, 32, 3, 2, 5, 2, 77), Tiles(64, 32, 16, 2, 8, 1, 1, 99, 96)
    plain = Plan(Method.PLAIN, shrink, expand)
    other = Plan(Method.PLAIN, shrink._replace(block_size_m=16), expand._replace(num_warps=2))
    chained = Plan(Method.CHAINED, shrink, expand, Tiles(32, 16, 64, 1, 2, 4, 2, 55, 128))
    projected = other._replace(method=Method.PROJECTED, joint=Tiles(16, 32, 16, 1, 4, 6, 2))
    dense, w13 = Shape(16, 64, (64, 32), 16, 2), Shape(4, 64, (32,), 16, 2, top_k=2, experts=4)
    plans = {
        (Op.ADD, dense): plain,
        (Op.LINEAR, dense): projected,
        (Op.ADD, dense._replace(rows=32)): chained,
        (Op.LINEAR, dense._replace(rows=32)): other,
        (Op.ADD, w13): plain,
        (Op.ADD, w13._replace(is_w2=True)): chained,
        (Op.ADD, w13._replace(rows=8)): chained,
        (Op.ADD, w13._replace(rows=8, is_w2=True)): other,
    }
    folder, gpu = FIXTURES / "tables", "NVIDIA H200"
    folder.mkdir()
    write_table(
        folder / file_name(gpu), Table(gpu, plans, "Not tuned: each value only has to be found again.")
    )
    _write_json("explained.json", explained(folder))


def _results():
    with tempfile.TemporaryDirectory() as folder:
        cli.main(["bench", "--sweep", "rows", "--rows", "2", "3", "--output", folder])
        shutil.copy(f"{folder}/results.json", FIXTURES)


def _adapter():
    base = model.base_model()
    pool = lora_ops.attach(base, num_slots=1, max_rank=2)
    pool.create("saved", rank=2, alpha=3)
    for parameter in pool.parameters("saved"):
        torch.nn.init.normal_(parameter, std=0.15)
    pool.save("saved", FIXTURES / "adapter")
    with pool.use(["saved", None]):
        return model.logits(base)


def _forward(x, slots, topk_ids, weight, dense, experts):
    routing, y = lora_ops.route(slots, SLOTS), x @ weight.T
    lora_ops.add_lora_(y, x, dense, routing)
    lora_ops.expand_(y, lora_ops.shrink_embedding(topk_ids[:, 0], dense, routing), dense, routing)
    pairs, moe_routing = (
        x.new_ones(x.shape[0], 2, 1 + sum(N)),
        lora_ops.route_moe(slots, topk_ids, SLOTS, EXPERTS),
    )
    lora_ops.add_moe_lora_(pairs, x, experts, moe_routing, x[:, :2], 1, False)
    delta = lora_ops.expand(lora_ops.shrink(x, experts, moe_routing), experts, moe_routing)
    with_scalars = torch.ops.lora.linear(x, weight, dense.a, dense.b, routing, shrink_num_warps=2)
    return y, pairs, delta, lora_ops.linear(x, weight, dense, routing, weight[:, 0]), with_scalars


def _training(x, slots, topk_ids, weight, dense, experts):
    routing, moe_routing = lora_ops.route(slots, SLOTS), lora_ops.route_moe(slots, topk_ids, SLOTS, EXPERTS)
    y = lora_ops.linear(x, weight, dense, routing)
    delta = lora_ops.expand(lora_ops.shrink(x, experts, moe_routing), experts, moe_routing)
    loss = y.sin().sum() + delta.sin().sum()
    return loss, *torch.autograd.grad(loss, [x, *dense.a, *dense.b, *experts.a, *experts.b])


def _vllm(x, slots, topk_ids, weight, dense, experts):
    """The ops that a model compiled with the plugin or the drop-in calls holds."""
    ops, routing = torch.ops.lora_vllm, lora_ops.route(torch.full_like(slots, -1), SLOTS)
    hidden, expanded, added = x.new_zeros(len(N), len(x), RANK), x @ weight.T, x @ weight.T
    ops._route(routing, slots, len(x), SLOTS)
    ops._shrink(hidden, x, dense.a, slots, routing, 0.5)
    ops._expand(expanded, hidden, dense.b, slots, routing, 0, False)
    ops._add_lora(added, x, dense.a, dense.b, slots, routing, 2.0, True)
    return hidden, expanded, added


class _Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, slots, topk_ids, weight, dense, experts):
        return self.function(x, slots, topk_ids, weight, dense, experts)


def _inputs():
    def adapters(*experts):
        a = [torch.randn(SLOTS, *experts, RANK, K) / 3 for _ in N]
        b = [torch.randn(SLOTS, *experts, n, RANK) / 2 for n in N]
        return lora_ops.Adapters(a, b, torch.tensor([0.5, 1, 2]), torch.tensor([4, 1, 3], dtype=torch.int32))

    slots, topk_ids = torch.tensor([2, -1, 0, 1, 2], dtype=torch.int32), torch.randint(EXPERTS, (5, 2))
    return torch.randn(5, K), slots, topk_ids, torch.randn(sum(N), K), adapters(), adapters(EXPERTS)


def _program(name, function):
    inputs = _inputs()
    if function is _training:
        # Export does not follow autograd, so the backward pass is traced into a graph first.
        for tensor in tree_leaves([inputs[0], inputs[4][:2], inputs[5][:2]]):
            tensor.requires_grad_()
        function = make_fx(function)(*inputs)
    with torch.no_grad():
        program = torch.export.export(_Program(function), inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, FIXTURES / f"{name}.pt2")
        return list(function(*inputs))


def main():
    torch.manual_seed(0)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    _table()
    _results()
    described = {"names": interface.names(), "schemas": interface.schemas(), "commands": interface.commands()}
    _write_json("interface.json", described)
    programs = {"forward": _forward, "training": _training, "vllm": _vllm}
    values = {name: _program(name, function) for name, function in programs.items()}
    torch.save({**values, "logits": _adapter()}, FIXTURES / "values.pt")


if __name__ == "__main__":
    main()
