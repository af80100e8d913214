"""Between full tensors and a process's parts. Every process of a group runs each `case_`."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import lora_ops
from lora_ops import parallel
from tests.parallel.support import (
    FORMS,
    IN_FEATURES,
    SLOTS,
    Exchanges,
    assert_close,
    assert_same_gradient,
    make_adapters,
    make_layer,
    own_range,
    shard_layer,
)

HEAD = 3


def normed(y, weight):
    return F.rms_norm(y.unflatten(-1, (-1, HEAD)), [HEAD], weight).flatten(-2)


def make_norms():
    """The same weight, for one process and for many."""
    weight = torch.rand(HEAD) + 0.5
    return weight.clone().requires_grad_(), weight.requires_grad_()


def case_a_trained_norm_between_the_layers():
    first, second, (norm, own_norm) = make_layer([IN_FEATURES]), make_layer([5]), make_norms()
    columns, rows = (
        shard_layer(first, "columns", False, heads=[IN_FEATURES // HEAD]),
        shard_layer(second, "rows", False),
    )
    d_y = torch.randn(len(SLOTS), 5)
    lora_ops.linear(normed(lora_ops.linear(*first), norm), *second[1:]).backward(d_y)
    heads = normed(parallel.linear(*columns), parallel.replicated(own_norm, columns.adapters))
    parallel.linear(heads, *rows[1:]).backward(d_y)
    assert_same_gradient(own_norm, norm, "the norm")
    assert_same_gradient(columns.x, first.x, "x")


def case_a_full_x_is_split_for_a_row_layer():
    for group in (None, dist.new_subgroups(dist.get_world_size() // 2)[0]):
        full, d_y = make_layer([5]), torch.randn(len(SLOTS), 5)
        own, x = shard_layer(full, "rows", False, group), full.x.detach().requires_grad_()
        lora_ops.linear(*full).backward(d_y)
        own_x = parallel.replicated(x, own.adapters)[:, own_range(IN_FEATURES, group=group)]
        parallel.linear(own_x, *own[1:]).backward(d_y)
        assert_same_gradient(x, full.x, "x")


def gathered_norm(y, norm, shard):
    return parallel.gather(normed(y, parallel.replicated(norm, shard)), shard)


def assert_gathered_like_one_process(heads, fully_sharded=False, run=gathered_norm):
    full, (norm, own_norm) = make_layer([HEAD * n for n in heads]), make_norms()
    own = shard_layer(full, "columns", fully_sharded, heads=heads)
    y, expected = run(parallel.linear(*own), own_norm, own.adapters), normed(lora_ops.linear(*full), norm)
    assert_close(y, expected, heads)
    targets = torch.randint(HEAD * sum(heads), [len(SLOTS)])
    for logits in (y, expected):
        F.cross_entropy(logits, targets, reduction="sum").backward()
    assert_same_gradient(own.x, full.x, "x")
    assert_same_gradient(own_norm, norm, "the norm")
    assert_close(own.weight.grad, parallel.shard_base(full.weight.grad, own.adapters), "weight")
    for part, matrix, n in zip(own.adapters.adapters.b, full.adapters.b, heads, strict=True):
        assert_same_gradient(part, matrix, "b", 1, own_range(HEAD * n, n))


def case_gathered_logits_with_slices_and_copied_heads():
    assert_gathered_like_one_process([8])
    for fully_sharded in (False, True):
        assert_gathered_like_one_process([8, 2, 1], fully_sharded)


def case_gather_and_replicated_trace():
    if dist.get_world_size() == 2:
        compiled = torch.compile(gathered_norm, backend="aot_eager", fullgraph=True)
        assert_gathered_like_one_process([2, 1], run=compiled)


def case_gather_and_replicated_exchange_once():
    shard = parallel.shard_columns(make_adapters([8], 4))
    for rows in ((), (0,), (2, 3)):
        full = torch.randn(*rows, 8)
        own = full[..., own_range(8)].requires_grad_()
        with Exchanges() as forward:
            y = parallel.gather(parallel.replicated(own, shard), shard)
        with Exchanges() as backward:
            y.sum().backward()
        assert (forward.seen, backward.seen) == ([("all_gather", y.nbytes)], [("all_reduce", own.nbytes)])
        assert torch.equal(y, full)
        with torch.inference_mode():
            assert torch.equal(parallel.gather(own, shard), full)


def case_unshard_gives_the_trained_adapters():
    experts, group = dist.get_world_size() + 1, dist.new_subgroups(dist.get_world_size() // 2)[0]
    dense, bare = make_adapters([8, 4, 4], 8), make_adapters([4], 4)._replace(scaling=None, ranks=None)
    for full, function, options in [
        *((dense, f"shard_{kind}", {"fully_sharded": fully_sharded}) for kind, fully_sharded in FORMS),
        (dense, "shard_columns", {"heads": [4, 2, 1]}),
        (bare, "shard_rows", {"group": group}),
        (make_adapters([3], 5, [1], [experts]), "shard_experts", {"num_experts": experts}),
        (make_adapters([3], 5, [experts - 1], [1]), "shard_experts", {"num_experts": experts - 1}),
    ]:
        shard = getattr(parallel, function)(full, **options)
        own = *shard.adapters.a, *shard.adapters.b
        for matrix in own:
            matrix.data.neg_()
        again = parallel.unshard(shard)
        for matrix in own:
            matrix.data.zero_()
        expected = full._replace(a=[-a for a in full.a], b=[-b for b in full.b])
        torch.testing.assert_close(again, expected, rtol=0, atol=0, equal_nan=True)
        assert all(matrix.is_contiguous() and not matrix.requires_grad for matrix in (*again.a, *again.b))
