"""A whole expert layer in parallel. Every process of a group runs each `case_`."""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

import lora_ops
from lora_ops import parallel
from tests.parallel.refusal_cases import refused
from tests.parallel.support import Exchanges, assert_close
from tests.support.expert_layers import make_experts, mapped

BATCH = ("x", "slots", "topk_ids", "topk_weights", "slot_weights")


def layer_of(**options):
    given = make_experts("cpu", **{"experts": 5, "dtype": torch.float32, "ranks": [16, 3, 9]} | options)
    return {name: given.pop(name) for name in BATCH}, {k: v for k, v in given.items() if k != "expert_map"}


def trained(*values):
    """Weights, biases, A and B, but no scale."""
    matrices = [own[:2] if isinstance(own, lora_ops.Adapters) else own for own in values]
    return [own for own in tree_leaves(matrices) if own is not None and own.dtype == torch.float32]


def assert_like_one_process(parallelism, missing=None, run=parallel.moe, **options):
    """Gradients are compared by sharding those of one process."""
    batch, layer = layer_of(**options)
    layer |= {missing: None} if missing else {}
    names = ("w13", "w2", "bias13", "bias2", "adapters13", "adapters2")
    inputs, full = [batch["x"], batch["topk_weights"]], trained(*(layer[name] for name in names))
    for tensor in inputs + full:
        tensor.requires_grad_()

    def parts(shard):
        return trained(*(getattr(getattr(shard, name), "adapters", getattr(shard, name)) for name in names))

    expected, d_y = lora_ops.moe(**batch, **layer), torch.randn_like(batch["x"])
    wanted = torch.autograd.grad(expected, inputs + full, d_y)
    shard = parallel.shard_moe(**layer, parallelism=parallelism)
    y = run(shard=shard, **batch)
    assert_close(y, expected, "y")
    found = torch.autograd.grad(y, inputs + parts(shard), d_y)
    for name in ("adapters13", "adapters2"):
        if layer[name]:
            torch.testing.assert_close(parallel.unshard(getattr(shard, name)), layer[name], equal_nan=True)
    for tensor, gradient in zip(full, wanted[2:], strict=True):
        tensor.data = gradient
    assert_close(
        found, [*wanted[:2], *parts(parallel.shard_moe(**layer, parallelism=parallelism))], "gradients"
    )


def case_moe_equals_one_process():
    for parallelism in ("expert", "tensor"):
        assert_like_one_process(parallelism, biased=True, shared="a")
        assert_like_one_process(parallelism, "adapters2", slices=1, biased=True, scales="channel")
        assert_like_one_process(parallelism, activation="swiglu_oai", biased=True, shared="b")
        assert_like_one_process(parallelism, activation="swiglu_oai", slices=1, scales="tensor")
        assert_like_one_process(parallelism, "adapters13", activation="relu2")
        assert_like_one_process(parallelism, scales="block", hidden=136, inner=512, experts=4)
        assert_like_one_process(parallelism, slots=[[0, 2], [-1, 1]], strengths=[[0.5, -1], [1, 2]])


def case_moe_has_one_exchange():
    batch, layer = layer_of()
    for parallelism in ("expert", "tensor"):
        with Exchanges() as exchanges:
            y = parallel.moe(shard=parallel.shard_moe(**layer, parallelism=parallelism), **batch)
        assert exchanges.seen == [("all_reduce", y.nbytes)], exchanges.seen


def case_moe_shards_on_the_meta_device():
    _, layer = layer_of(biased=True, scales="channel")
    for parallelism in ("expert", "tensor"):
        real, meta = (
            parallel.shard_moe(**own, parallelism=parallelism)
            for own in (layer, mapped(lambda tensor: tensor.to("meta"), layer))
        )
        assert meta.w13.is_meta
        assert (meta.w13.shape, meta.w13_scale.shape) == (real.w13.shape, real.w13_scale.shape)


def case_moe_traces():
    if dist.get_world_size() == 2:
        assert_like_one_process(
            "tensor", run=torch.compile(parallel.moe, backend="aot_eager", fullgraph=True), biased=True
        )


def case_bad_expert_layers():
    (batch, good), tensor = layer_of(), {"parallelism": "tensor"}
    for error, words, layer in [
        (ValueError, 'parallelism must be "expert" or "tensor"', good | {"parallelism": "data"}),
        (ValueError, "inner size I of w2 must be a multiple", layer_of(inner=7)[1] | tensor),
        (ValueError, "w13_scale has blocks of 128", layer_of(inner=128, scales="block")[1] | tensor),
        (ValueError, "w13 must have the 5 experts of w2", good | {"w13": good["w13"][:4]}),
        (ValueError, "num_experts must be at least", layer_of(experts=1)[1]),
        (ValueError, "w13 must be [E, I, H]", good | {"activation": "relu2"}),
        (ValueError, "adapters2 must have 1 slice", good | tensor | {"adapters2": good["adapters13"]}),
        (TypeError, "w2 must be float16, bfloat16 or float32", good | {"w2": good["w2"].double()}),
        (TypeError, "adapters2 must be a lora_ops.Adapters or None", good | {"adapters2": []}),
    ]:
        with refused(error, words):
            parallel.shard_moe(**layer)
    with refused(TypeError, "shard must be a MoeShard"):
        parallel.moe(shard=parallel.shard_moe(**good).adapters2, **batch)
    with refused(ValueError, "shard_moe() has sharded"):
        parallel.shard_base(good["w2"], parallel.shard_moe(**good, **tensor).adapters2)
