"""Column-parallel and row-parallel layers. Every process of a group runs each `case_`."""

import dataclasses
import itertools

import numpy as np
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

import lora_ops
from lora_ops import parallel, reference
from tests.parallel.support import (
    CAPACITY,
    FORMS,
    IN_FEATURES,
    RANKS,
    SLOTS,
    WITHOUT_ADAPTER,
    Exchanges,
    assert_close,
    assert_same_gradient,
    make_layer,
    own_range,
    route,
    shard_layer,
)


def assert_like_one_process(
    full, kind, fully_sharded, linear=parallel.linear, group=None, tolerance=1e-4, **options
):
    """The result and every gradient. The parts that they should equal are found without the shard's help."""
    own, form = shard_layer(full, kind, fully_sharded, group, **options), f"{kind}, {fully_sharded=}"
    a, b = full.adapters[:2]
    out_features, is_columns = [matrix.shape[1] for matrix in b], kind == "columns"
    heads = options.get("heads", [None] * len(b))
    rows = [
        own_range(n, count, group) if is_columns else torch.arange(n)
        for n, count in zip(out_features, heads, strict=True)
    ]
    columns = torch.cat([indices + sum(out_features[:index]) for index, indices in enumerate(rows)])
    in_features = torch.arange(IN_FEATURES) if is_columns else own_range(IN_FEATURES, group=group)
    ranks = own_range(CAPACITY, group=group) if fully_sharded else torch.arange(CAPACITY)

    y, expected = linear(*own), lora_ops.linear(*full)
    assert_close(y, expected[..., columns], form, tolerance)

    d_full = torch.randn_like(expected)
    d_y = d_full[..., columns]
    if is_columns:
        # The copies of a head get different gradients, as they do from different query heads.
        d_y = d_y * (1 + dist.get_rank(group)) / 4
        d_full = torch.zeros_like(d_full).index_copy_(-1, columns, d_y)
        dist.all_reduce(d_full, group=group)
    y.backward(d_y)
    expected.backward(d_full)

    local = own.adapters.adapters
    compared = [
        (own.x, full.x, "x", -1, in_features),
        (own.weight, full.weight, "weight", *((0, columns) if is_columns else (1, in_features))),
    ]
    if full.bias is not None:
        compared.append((own.bias, full.bias, "bias", 0, columns))
    for s in range(len(a)):
        compared.append((local.a[s], a[s], f"a[{s}]", *((1, ranks) if is_columns else (2, in_features))))
        compared.append((local.b[s], b[s], f"b[{s}]", *((1, rows[s]) if is_columns else (2, ranks))))
    for part, tensor, name, dim, indices in compared:
        assert_same_gradient(part, tensor, f"{name} ({form})", dim, indices, tolerance)


def case_two_slices_with_ranks_below_the_capacity():
    for form in FORMS:
        assert_like_one_process(make_layer(), *form)


def case_blends():
    slots = torch.tensor([SLOTS, SLOTS[::-1]]).T
    for form in FORMS:
        routing = lora_ops.route(slots, len(RANKS), torch.randn(slots.shape))
        assert_like_one_process(make_layer()._replace(routing=routing), *form)


def case_row_parallel_adds_delta_and_bias_once():
    full = make_layer(out_features=[7])
    exact = reference.linear(full.x.detach(), full.weight, detached(full), torch.tensor(SLOTS), full.bias)
    for fully_sharded in (False, True):
        assert_close(parallel.linear(*shard_layer(full, "rows", fully_sharded)).double(), exact, "rows")
        assert_like_one_process(make_layer(out_features=[7]), "rows", fully_sharded)


def detached(layer):
    a, b, scaling, ranks = layer.adapters
    return lora_ops.Adapters([part.detach() for part in a], [part.detach() for part in b], scaling, ranks)


def case_fewer_kv_heads_than_processes():
    for kv_heads, fully_sharded in itertools.product((1, 2, 4), (False, True)):
        heads = [8, kv_heads, kv_heads]
        assert_like_one_process(make_layer([3 * n for n in heads]), "columns", fully_sharded, heads=heads)


def case_no_options_and_batched_x():
    for form in FORMS:
        full = make_layer(slots=[1, -1, 1, 1])
        x = full.x.detach().view(2, 2, IN_FEATURES).requires_grad_()
        adapters = full.adapters._replace(scaling=None, ranks=None)
        assert_like_one_process(full._replace(x=x, adapters=adapters, bias=None), *form)


def case_ranks_out_of_range_are_clamped():
    for form in FORMS:
        full = make_layer()
        full.adapters.ranks[1], full.adapters.ranks[5] = 2**31 - 1, -(2**31)
        assert_like_one_process(full, *form)


def case_no_rows_one_row_and_many():
    for form, slots in itertools.product(FORMS, ([], [3], SLOTS * 7)):
        assert_like_one_process(make_layer(slots=slots), *form)


def case_one_kind_of_tensor_is_trained():
    for form, trained in itertools.product(FORMS, ("x", "weight", "bias", "a", "b")):
        full = make_layer([8, 4])
        kinds = {"x": [full.x], "weight": [full.weight], "bias": [full.bias], **full.adapters._asdict()}
        for name in ("x", "weight", "bias", "a", "b"):
            for tensor in kinds[name]:
                tensor.requires_grad_(name == trained)
        assert_like_one_process(full, *form, **({"heads": [4, 1]} if form[0] == "columns" else {}))


def case_half_precision_and_autocast():
    for form in FORMS:
        assert_like_one_process(make_layer(dtype=torch.float16), *form, tolerance=0.03)
        with torch.autocast("cpu", torch.float16):
            assert_like_one_process(make_layer(), *form, tolerance=0.03)


def case_a_group_of_some_processes():
    group, _ = dist.new_subgroups(dist.get_world_size() // 2)
    for form in FORMS:
        assert_like_one_process(make_layer(), *form, group=group)


def case_inference_equals_training():
    for form, mode in itertools.product(FORMS, (torch.no_grad, torch.inference_mode)):
        own = shard_layer(make_layer(), *form)
        with mode():
            y = parallel.linear(*own)
        assert type(y) is torch.Tensor
        assert_close(y, parallel.linear(*own), form)


def case_rows_are_isolated():
    for form, is_training in itertools.product(FORMS, (False, True)):
        own = shard_layer(make_layer(), *form)
        with torch.set_grad_enabled(is_training):
            y = parallel.linear(*own)
            bare = parallel.linear(*own._replace(routing=route([-1] * len(SLOTS))))
            own.x.data[0] = own.adapters.adapters.a[0].data[1] = torch.nan
            poisoned = parallel.linear(*own)
        others = [row for row, slot in enumerate(SLOTS) if row != 0 and slot != 1]
        assert poisoned[[0, 2]].isnan().any(1).all(), form
        assert torch.equal(poisoned[others].view(torch.int32), y[others].view(torch.int32)), form
        assert torch.equal(bare[WITHOUT_ADAPTER].view(torch.int32), y[WITHOUT_ADAPTER].view(torch.int32)), (
            form
        )


def case_only_the_documented_tensors_are_exchanged():
    rows, slots = len(SLOTS), len(RANKS)
    x, y, hidden = (4 * size for size in (rows * IN_FEATURES, rows * 20, 2 * rows * CAPACITY))
    a, b = [4 * slots * CAPACITY * IN_FEATURES] * 2, [4 * slots * size * CAPACITY for size in (8, 12)]
    expected = {
        ("columns", False): ([], [("all_reduce", size) for size in (x, *a)]),
        ("columns", True): ([("all_gather", hidden)], [("reduce_scatter", hidden), ("all_reduce", x)]),
        ("rows", False): ([("all_reduce", y)], [("all_reduce", size) for size in b]),
        ("rows", True): ([("reduce_scatter", hidden), ("all_reduce", y)], [("all_gather", hidden)]),
    }
    for form, (forward, backward) in expected.items():
        full = make_layer()
        with Exchanges() as in_forward:
            result = parallel.linear(*shard_layer(full, *form))
        with Exchanges() as in_backward:
            result.sum().backward()
        assert in_forward.seen == forward, (form, in_forward.seen)
        assert sorted(in_backward.seen) == sorted(backward), (form, in_backward.seen)


def case_full_shards_hold_only_their_own_memory():
    for kind in ("columns", "rows"):
        full = make_layer()
        own = shard_layer(full._replace(weight=torch.nn.Parameter(full.weight)), kind, True)
        local = own.adapters.adapters
        assert isinstance(own.weight, torch.nn.Parameter)
        parts, unsharded = (own.weight, *local.a, *local.b), (full.weight, *full.adapters.a, *full.adapters.b)
        for part, tensor in zip(parts, unsharded, strict=True):
            assert part.untyped_storage().nbytes() * dist.get_world_size() == tensor.nbytes


def case_a_slot_is_replaced_in_place():
    for kind, fully_sharded in FORMS:
        full = make_layer()
        own, (a, b, _, ranks) = shard_layer(full, kind, fully_sharded), detached(full)
        new = lora_ops.Adapters([part[1:2] for part in a], [part[1:2] for part in b])
        new = getattr(parallel, f"shard_{kind}")(new, fully_sharded=fully_sharded).adapters
        local = own.adapters.adapters
        with torch.no_grad():
            for matrix, part in zip((*local.a, *local.b), (*new.a, *new.b), strict=True):
                matrix[0] = part[0]
            local.ranks[0], local.scaling[0] = ranks[1], local.scaling[1]
        moved = dataclasses.replace(own.adapters, adapters=local._replace(ranks=local.ranks.clone()))
        as_slot_1 = own._replace(routing=route([1 if slot == 0 else slot for slot in SLOTS]))
        assert_close(parallel.linear(*own._replace(adapters=moved)), parallel.linear(*as_slot_1), kind)


def assert_one_graph(kind, fully_sharded, out_features=(8,), backend="aot_eager", **options):
    """Forward and backward, for two values of T."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(parallel.linear, backend=counter, fullgraph=True)

    def linear(x, weight, shard, routing, bias):
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(routing, 0)
        return compiled(x, weight, shard, routing, bias)

    for slots in (SLOTS, SLOTS[2:4]):
        assert_like_one_process(make_layer(out_features, slots), kind, fully_sharded, linear, **options)
    assert counter.frame_count == 1, (kind, fully_sharded, counter.frame_count)


def case_training_traces():
    """Only the copies of a head trace differently on four processes."""
    if dist.get_world_size() == 4:
        assert_one_graph("columns", False, out_features=[8, 4], heads=[4, np.int64(2)])
        return
    for form in FORMS[1:]:
        assert_one_graph(*form)


def case_inference_traces():
    """Without gradients, the fully sharded forms expand in place."""
    if dist.get_world_size() == 4:
        return
    layers = [shard_layer(make_layer([8]), kind, True) for kind in ("columns", "rows")]

    def run(layers):
        return [parallel.linear(*layer) for layer in layers]

    with torch.no_grad():
        assert_close(
            torch.compile(run, backend="aot_eager", fullgraph=True)(layers), run(layers), "inference"
        )
