"""4-bit weights in parallel. Every process of a group runs each `case_`."""

import torch
import torch.distributed as dist

import lora_ops
from lora_ops import parallel
from tests.parallel.moe_cases import layer_of
from tests.parallel.refusal_cases import refused
from tests.parallel.support import FORMS, SLOTS, assert_close, make_adapters, own_range, route
from tests.support.four_bit import random_packed, with_packed_experts


def case_a_packed_linear_equals_one_process():
    adapters, routing = make_adapters((8, 12), 128), route(SLOTS)
    x, d_y = torch.randn(len(SLOTS), 128, requires_grad=True), torch.randn(len(SLOTS), 20)
    for weight in (random_packed(kind, (20, 128)) for kind in ("awq", "channel")):
        expected = lora_ops.linear(x, weight, adapters, routing)
        (d_x,) = torch.autograd.grad(expected, x, d_y)
        for kind, fully_sharded in FORMS:
            shard = getattr(parallel, f"shard_{kind}")(adapters, fully_sharded=fully_sharded)
            inputs = own_range(128) if kind == "rows" else slice(None)
            y = parallel.linear(part := x[:, inputs], parallel.shard_base(weight, shard), shard, routing)
            y = parallel.gather(y, shard) if kind == "columns" else y
            assert_close(y, expected, "y")
            assert_close(torch.autograd.grad(y, part, d_y)[0], d_x[:, inputs], "x's gradient")


def case_packed_experts_equal_one_process():
    batch, layer = layer_of(hidden=64, inner=64, biased=True)
    layer = with_packed_experts(batch | layer, "nf4", "nvfp4")
    layer = {name: value for name, value in layer.items() if name not in batch}
    for parallelism in ("expert", "tensor"):
        y = parallel.moe(shard=parallel.shard_moe(**layer, parallelism=parallelism), **batch)
        assert_close(y, lora_ops.moe(**batch, **layer), "y")


def case_a_group_of_scales_is_never_split():
    inputs = 48 * dist.get_world_size()
    shard = parallel.shard_rows(make_adapters((8,), inputs))
    with refused(ValueError, "tensor has groups of 32 inputs"):
        parallel.shard_base(random_packed("awq", (8, inputs)), shard)
