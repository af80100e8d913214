"""Bad arguments are refused on every process, before any exchange."""

import dataclasses
import re
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import lora_ops
from lora_ops import Adapters, parallel
from tests.parallel.support import FORMS, SLOTS, Exchanges, make_adapters, make_layer, route, shard_layer


@contextmanager
def refused(error, words):
    with Exchanges() as exchanges, pytest.raises(error, match=re.escape(words)):
        yield
    assert not exchanges.seen, (words, exchanges.seen)


def case_bad_shardings():
    good, experts = make_adapters([24, 12], 8), make_adapters([4], 4, [8], [8])
    of_rank_5 = Adapters([torch.ones(1, 5, 8)], [torch.ones(1, 8, 5)])
    unlike, too_many = make_adapters([4], 4, [8], [4]), 1024 * dist.get_world_size() + 1
    columns, rows = parallel.shard_columns, parallel.shard_rows
    for error, words, function, adapters, options in [
        (ValueError, "N_s of b[1] must be a multiple of", columns, make_adapters([8, 7], 8), {}),
        (ValueError, "K of a must be a multiple of", rows, make_adapters([8], 7), {}),
        (ValueError, "R of fully sharded adapters", columns, of_rank_5, {"fully_sharded": True}),
        (ValueError, "R of fully sharded adapters", rows, of_rank_5, {"fully_sharded": True}),
        (ValueError, "heads must have 2 entries", columns, good, {"heads": [4]}),
        (ValueError, "heads[1] must be a multiple or a divisor", columns, good, {"heads": [4, 3]}),
        (
            ValueError,
            "heads[1] must be a divisor of b[1]'s 12",
            columns,
            good,
            {"heads": [4, 8]},
        ),
        (
            ValueError,
            "heads[0] must be a divisor of b[0]'s 24",
            columns,
            good,
            {"heads": [0, 4]},
        ),
        (TypeError, "heads[0] must be an int", columns, good, {"heads": [4.0, 4]}),
        (TypeError, "heads must be a list", columns, good, {"heads": 4}),
        (TypeError, "fully_sharded must be a bool", rows, good, {"fully_sharded": "no"}),
        (TypeError, "group must be None or a ProcessGroup", rows, good, {"group": [0, 1]}),
        (TypeError, "adapters must be a lora_ops.Adapters", rows, rows(good), {}),
        (ValueError, "b must have 2 slices", rows, good._replace(b=good.b[:1]), {}),
        (ValueError, "a[0] must be [L, R, K]", columns, experts, {}),
        (ValueError, "a[0] must be [L, E, R, K]", parallel.shard_experts, good, {"num_experts": 8}),
        (ValueError, "must be the 8 experts", parallel.shard_experts, experts, {"num_experts": 4}),
        (ValueError, "num_experts must be at least", parallel.shard_experts, experts, {"num_experts": 1}),
        (ValueError, "at most 1024 for each", parallel.shard_experts, experts, {"num_experts": too_many}),
        (TypeError, "num_experts must be an int", parallel.shard_experts, experts, {"num_experts": 8.0}),
        (ValueError, "the 4 experts of b[0]", parallel.shard_experts, unlike, {"num_experts": 8}),
    ]:
        with refused(error, words):
            function(adapters, **options)
    with refused(ValueError, "the full weight [N, K] = [36, 8]"):
        parallel.shard_base(torch.ones(8, 36), columns(good))
    with refused(ValueError, "[E, ...] = [8, ...]"):
        parallel.shard_base(torch.ones(4, 8), parallel.shard_experts(experts, 8))


def case_bad_layers():
    experts = parallel.shard_experts(make_adapters([4], 4, [8], [8]), 8)
    for kind, fully_sharded in FORMS:
        full = make_layer()
        own, other = shard_layer(full, kind, fully_sharded), shard_layer(full, kind, not fully_sharded)
        local = own.adapters.adapters

        def holding(adapters, shard=own.adapters):
            return {"adapters": dataclasses.replace(shard, adapters=adapters)}

        for error, words, changes in [
            (TypeError, "shard must be a Shard", {"adapters": local}),
            (ValueError, "got one of experts", {"adapters": experts}),
            (ValueError, "as it was sharded", holding(full.adapters)),
            (ValueError, "as it was sharded", holding(other.adapters.adapters)),
            (ValueError, "b must have 2 slices", holding(local._replace(b=local.b[:1]))),
            (TypeError, "b[0] must be torch.float32", holding(local._replace(b=[b.half() for b in local.b]))),
            (TypeError, "ranks must be torch.int32", holding(local._replace(ranks=local.ranks.long()))),
            (
                ValueError,
                "scaling requires grad",
                holding(local._replace(scaling=local.scaling.clone().requires_grad_())),
            ),
            (ValueError, "weight must be this process's [N, K]", {"weight": full.weight}),
            (TypeError, "weight must be torch.float32", {"weight": own.weight.double()}),
            (ValueError, "bias must be this process's [N]", {"bias": own.bias[:1]}),
            (TypeError, "bias must be a tensor or None", {"bias": 0.0}),
            (ValueError, "x must have this process's", {"x": own.x[:, 1:]}),
            (TypeError, "x must be a tensor", {"x": None}),
            (ValueError, "routing must come from route() for 10 rows", {"routing": route(SLOTS[1:])}),
        ]:
            with refused(error, words):
                parallel.linear(*own._replace(**changes))
        with refused(TypeError, "adapters must be a lora_ops.Adapters, got Shard"):
            lora_ops.linear(*own)


def case_bad_gathers_and_unshards():
    full, y = make_adapters([8], 8), torch.ones(3, 8)
    columns, rows = parallel.shard_columns(full), parallel.shard_rows(full)
    for error, words, function, *arguments in [
        (ValueError, "shard_columns(), got one of rows", parallel.gather, y, rows),
        (ValueError, "y must have this process's", parallel.gather, y, columns),
        (ValueError, "y must have this process's", parallel.gather, y[0, 0], columns),
        (TypeError, "y must be a tensor", parallel.gather, None, columns),
        (TypeError, "tensor must be a tensor", parallel.replicated, None, rows),
        (TypeError, "shard must be a Shard", parallel.replicated, y, dist.group.WORLD),
        (TypeError, "shard must be a Shard", parallel.unshard, full),
        (ValueError, "as it was sharded", parallel.unshard, dataclasses.replace(rows, adapters=full)),
        (TypeError, "positional arguments", parallel.Shard, full, 8),
    ]:
        with refused(error, words):
            function(*arguments)


def case_bad_experts():
    full, x = make_adapters([4], 4, [1], [1]), torch.ones(3, 4)
    shard, dense = parallel.shard_experts(full, 8), parallel.shard_rows(make_adapters([4], 4))
    elsewhere = parallel.shard_experts(full, 8, group=dist.new_group())
    for error, words, block, shards in [
        (TypeError, "block must be callable", None, [shard]),
        (TypeError, "shards must be a list", torch.add, shard),
        (ValueError, "shards must have at least one", torch.add, []),
        (TypeError, "shards[1] must be a Shard", torch.add, [shard, full]),
        (ValueError, "shards[1] must come from shard_experts()", torch.add, [shard, dense]),
        (ValueError, "shards[1] must have the group", torch.add, [shard, elsewhere]),
        (ValueError, "the num_experts of shards[0]", torch.add, [shard, parallel.shard_experts(full, 4)]),
        (TypeError, "the result of block must be a tensor", lambda *_: None, [shard]),
    ]:
        with refused(error, words):
            parallel.sum_experts(block, x, x, shards)
