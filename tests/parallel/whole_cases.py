"""Between whole tensors and a process's parts. Every process of a group runs each `case_`."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import lora_ops
from lora_ops import parallel
from tests.parallel.support import (
    FORMS,
    INPUTS,
    SLOTS,
    Exchanges,
    assert_close,
    assert_same_gradient,
    cut,
    make_adapters,
    make_layer,
    own_range,
)

HEAD = 3


def normed(y, weight):
    return F.rms_norm(y.unflatten(-1, (-1, HEAD)), [HEAD], weight).flatten(-2)


def make_norms():
    """The same weight, for one process and for many."""
    weight = torch.rand(HEAD) + 0.5
    return weight.clone().requires_grad_(), weight.requires_grad_()


def case_a_trained_norm_between_the_layers():
    first, second, (norm, own_norm) = make_layer([INPUTS]), make_layer([5]), make_norms()
    columns, rows = cut(first, "columns", False, heads=[INPUTS // HEAD]), cut(second, "rows", False)
    d_y = torch.randn(len(SLOTS), 5)
    lora_ops.linear(normed(lora_ops.linear(*first), norm), *second[1:]).backward(d_y)
    heads = normed(parallel.linear(*columns), parallel.replicated(own_norm, columns.adapters))
    parallel.linear(heads, *rows[1:]).backward(d_y)
    assert_same_gradient(own_norm, norm, "the norm")
    assert_same_gradient(columns.x, first.x, "x")


def case_a_whole_x_is_cut_for_a_row_layer():
    for group in (None, dist.new_subgroups(dist.get_world_size() // 2)[0]):
        whole, d_y = make_layer([5]), torch.randn(len(SLOTS), 5)
        own, x = cut(whole, "rows", False, group), whole.x.detach().requires_grad_()
        lora_ops.linear(*whole).backward(d_y)
        own_x = parallel.replicated(x, own.adapters)[:, own_range(INPUTS, group=group)]
        parallel.linear(own_x, *own[1:]).backward(d_y)
        assert_same_gradient(x, whole.x, "x")


def gathered_norm(y, norm, shard):
    return parallel.gather(normed(y, parallel.replicated(norm, shard)), shard)


def assert_gathered_like_one_process(heads, fully_sharded=False, run=gathered_norm):
    whole, (norm, own_norm) = make_layer([HEAD * n for n in heads]), make_norms()
    own = cut(whole, "columns", fully_sharded, heads=heads)
    y, expected = run(parallel.linear(*own), own_norm, own.adapters), normed(lora_ops.linear(*whole), norm)
    assert_close(y, expected, heads)
    targets = torch.randint(HEAD * sum(heads), [len(SLOTS)])
    for logits in (y, expected):
        F.cross_entropy(logits, targets, reduction="sum").backward()
    assert_same_gradient(own.x, whole.x, "x")
    assert_same_gradient(own_norm, norm, "the norm")
    assert_close(own.weight.grad, parallel.shard_base(whole.weight.grad, own.adapters), "weight")
    for part, factor, n in zip(own.adapters.adapters.b, whole.adapters.b, heads, strict=True):
        assert_same_gradient(part, factor, "b", 1, own_range(HEAD * n, n))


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
        whole = torch.randn(*rows, 8)
        own = whole[..., own_range(8)].requires_grad_()
        with Exchanges() as forward:
            y = parallel.gather(parallel.replicated(own, shard), shard)
        with Exchanges() as backward:
            y.sum().backward()
        assert (forward.seen, backward.seen) == ([("all_gather", y.nbytes)], [("all_reduce", own.nbytes)])
        assert torch.equal(y, whole)
        with torch.inference_mode():
            assert torch.equal(parallel.gather(own, shard), whole)


def case_unshard_gives_the_trained_adapters():
    experts, group = dist.get_world_size() + 1, dist.new_subgroups(dist.get_world_size() // 2)[0]
    dense, bare = make_adapters([8, 4, 4], 8), make_adapters([4], 4)._replace(scaling=None, ranks=None)
    for whole, function, options in [
        *((dense, f"shard_{kind}", {"fully_sharded": fully_sharded}) for kind, fully_sharded in FORMS),
        (dense, "shard_columns", {"heads": [4, 2, 1]}),
        (bare, "shard_rows", {"group": group}),
        (make_adapters([3], 5, [1], [experts]), "shard_experts", {"num_experts": experts}),
        (make_adapters([3], 5, [experts - 1], [1]), "shard_experts", {"num_experts": experts - 1}),
    ]:
        shard = getattr(parallel, function)(whole, **options)
        own = *shard.adapters.a, *shard.adapters.b
        for factor in own:
            factor.data.neg_()
        again = parallel.unshard(shard)
        for factor in own:
            factor.data.zero_()
        expected = whole._replace(a=[-a for a in whole.a], b=[-b for b in whole.b])
        torch.testing.assert_close(again, expected, rtol=0, atol=0, equal_nan=True)
        assert all(factor.is_contiguous() and not factor.requires_grad for factor in (*again.a, *again.b))
