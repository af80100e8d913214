"""A gated MLP with three adapters, sharded across processes and compared with the unsharded one.

    torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 docs/examples/sharded.py

It uses NCCL where every process has a GPU, and otherwise gloo on the CPU.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import lora_ops
from lora_ops import parallel

HIDDEN, INNER, SLOTS, RANK = 64, 128, 3, 16


def random_layer(in_features: int, out_features: list[int]) -> tuple[Tensor, lora_ops.Adapters]:
    a = [torch.nn.Parameter(torch.randn(SLOTS, RANK, in_features) / in_features**0.5) for _ in out_features]
    b = [torch.nn.Parameter(torch.randn(SLOTS, size, RANK) / RANK**0.5) for size in out_features]
    ranks = torch.tensor([16, 8, 3], dtype=torch.int32)
    return torch.randn(sum(out_features), in_features) / in_features**0.5, lora_ops.Adapters(
        a, b, ranks=ranks
    )


def mlp(linear: Callable[..., Tensor], x: Tensor, routing: Tensor, gate_up: Any, down: Any) -> Tensor:
    gate, up = linear(x, *gate_up, routing).chunk(2, -1)
    return linear(F.silu(gate) * up, *down, routing)


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if has_gpus else "gloo")

    # Every process builds the same layers and the same batch.
    torch.manual_seed(0)
    (gate_up_weight, gate_up), (down_weight, down) = layers = (
        random_layer(HIDDEN, [INNER, INNER]),
        random_layer(INNER, [HIDDEN]),
    )
    x = torch.randn(5, HIDDEN, requires_grad=True)
    routing = lora_ops.route(torch.tensor([0, 2, -1, 1, 0]), SLOTS)
    expected = mlp(lora_ops.linear, x, routing, *layers)
    (expected_gradient,) = torch.autograd.grad(expected.square().mean(), x)

    for form, fully_sharded in (("plain", False), ("fully sharded", True)):
        columns = parallel.shard_columns(gate_up, fully_sharded=fully_sharded)
        rows = parallel.shard_rows(down, fully_sharded=fully_sharded)
        own_gate_up = parallel.shard_base(gate_up_weight, columns), columns
        own_down = parallel.shard_base(down_weight, rows), rows

        x.grad = None
        y = mlp(parallel.linear, x, routing, own_gate_up, own_down)
        y.square().mean().backward()  # The shards' A and B now have complete gradients too.

        torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(x.grad, expected_gradient, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(parallel.unshard(columns), gate_up)  # What you would save after training.
        matrices = *columns.adapters.a, *columns.adapters.b, *rows.adapters.a, *rows.adapters.b
        held, processes = sum(matrix.nbytes for matrix in matrices), dist.get_world_size()
        if dist.get_rank() == 0:
            print(f"{form}: {processes} processes agree with one; each holds {held:,} bytes of adapters")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
