"""`moe`: its values, the ops' guarantees, its gradients and its checks."""

import pytest
import torch
from hypothesis import given as for_all
from hypothesis import settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import lora_ops
from fake_impls.expert_layer import ACTIVATIONS
from lora_ops import Adapters, reference
from lora_ops.core import activations
from tests.ops.test_blends import SLOTS, WEIGHTS
from tests.ops.test_invariance import SIZES
from tests.support.back_ends import (
    TRITON_BACK_ENDS,
    batch_invariance,
    call_on_pytorch,
    needs_triton,
    running_on,
)
from tests.support.expert_layers import assert_right, make_experts, mapped, op_arguments
from tests.support.layers import DTYPES, LAYOUTS, cycle, relaid
from tests.support.oracle import assert_same_bits

SCALES = ["tensor", "channel", "block"]


def batches(device):
    """Sizes whose pairs are not sorted, and sorted. A GPU also gets those of its taller tiles."""
    return (2, 9) if device == "cpu" else (2, 70, 700)


@pytest.mark.parametrize(
    ("activation", "slices"), [*((name, 2) for name in ACTIVATIONS), ("silu", 1), ("swiglu_oai", 1)]
)
def test_each_activation(device, activation, slices):
    slots = cycle(9 if device == "cpu" else 700, 0, -1, 2, 1)
    assert_right(
        make_experts(device, slots, activation=activation, slices=slices, biased=True, ranks=[16, 3, 9])
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "rank", "ranks"), [(400, 16, None), (1200, 32, [32, 20, 5, 16] * 2)])
def test_tall_tiles_with_many_adapters(tokens, rank, ranks):
    slots = cycle(tokens, *range(-1, 8))
    assert_right(make_experts("cuda", slots, 320, 192, 24, rank=rank, num_slots=8, ranks=ranks))


@pytest.mark.parametrize("missing", [["adapters13"], ["adapters2"], ["adapters13", "adapters2"]])
def test_adapters_on_one_gemm_or_none(device, missing):
    assert_right(make_experts(device) | dict.fromkeys(missing))


@pytest.mark.parametrize("shared", ["a", "b"])
def test_a_or_b_shared_by_all_experts(device, shared):
    assert_right(make_experts(device, shared=shared))


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize("tokens", [2, 5, pytest.param(700, marks=pytest.mark.gpu)])
def test_fp8_weights(device, scales, tokens):
    if device == "cpu" and tokens > 5:
        pytest.skip("for a GPU's taller tiles")
    inner = 144 if tokens == 2 else 192
    given = make_experts(
        device, cycle(tokens, 0, -1, 2), 272, inner, 2 if tokens == 5 else 4, scales=scales, biased=True
    )
    assert_right(given)


def test_the_adapters_see_their_inputs_unquantised(device):
    given = make_experts(device, [0, 1], scales="channel")
    given |= {name: torch.zeros_like(given[name]) for name in ("w13", "w2")}
    plain = {name: given[name].to(given["x"].dtype) for name in ("w13", "w2")}
    assert_right(given | plain | {"w13_scale": None, "w2_scale": None}, lora_ops.moe(**given))


@pytest.mark.parametrize("experts", [4, 128])
def test_one_expert_gets_every_token(device, experts):
    tokens = 20 if device == "cpu" or experts == 128 else 3000
    slots, sizes = cycle(tokens, 0, 1, -1, 2), {"hidden": 16, "inner": 8} if tokens == 20 else {"inner": 48}
    assert_right(make_experts(device, slots, experts=experts, topk_ids=[3, 3] * tokens, **sizes))


@pytest.mark.parametrize("experts", [4, 32])
@pytest.mark.parametrize("expert_map", [None, [2, -1, 0, 99, 3]])
def test_bad_ids_add_nothing(device, experts, expert_map):
    ids = [0, -1, 1 << 32, 2, 99, -(1 << 40), 1, 3, 4, 4]
    slots = [0, 3, 1, -7, 1 << 32]
    given = make_experts(device, slots, experts=experts, topk_ids=ids, expert_map=expert_map, biased=True)
    given["topk_weights"][2] = torch.nan
    y = lora_ops.moe(**given)
    assert not y[2].any()
    assert_right(given, y)


@pytest.mark.parametrize("sizes", [{"slots": []}, {"hidden": 0}, {"inner": 0}])
def test_empty_sizes(device, sizes):
    assert_right(make_experts(device, biased=True, **sizes))


@pytest.mark.parametrize(("layout", "dtype"), list(zip(LAYOUTS[1:], [*DTYPES, DTYPES[0]], strict=True)))
def test_any_strides_and_dtype(device, layout, dtype):
    given = make_experts(device, dtype=dtype, ranks=[16, 5, 0], biased=True, expert_map=[3, -1, 0, 2, 1])
    assert_right(given, lora_ops.moe(**mapped(lambda tensor: relaid(tensor, layout), given)))


@settings(max_examples=settings().max_examples // 2)
@for_all(data=st.data())
def test_any_layer(device, data):
    rank = data.draw(st.sampled_from([1, 8, 20, 40]))
    assert_right(
        make_experts(
            device,
            data.draw(st.lists(st.integers(-1, 3), min_size=1, max_size=12)),
            hidden=data.draw(st.integers(16, 70)),
            inner=data.draw(st.integers(16, 40)),
            experts=data.draw(st.sampled_from([1, 3, 16])),
            top_k=data.draw(st.integers(1, 3)),
            rank=rank,
            ranks=data.draw(st.none() | st.lists(st.integers(-1, rank + 1), min_size=3, max_size=3)),
            slices=data.draw(st.integers(1, 2)),
            dtype=data.draw(st.sampled_from(DTYPES)),
            activation=data.draw(st.sampled_from(ACTIVATIONS)),
            biased=data.draw(st.booleans()),
        )
    )


@pytest.mark.parametrize("scales", [None, "block"])
def test_a_rows_bits_are_its_own(device, scales):
    """The other rows change their input, expert and slot, and their adapters are not finite."""
    for tokens in batches(device):
        sizes = {"rank": 32, "ranks": [32, 20, 5]} if device == "cuda" else {"ranks": [16, 12, 5]}
        given = make_experts(device, cycle(tokens, 1, 0, -1, 2, 1, 0), scales=scales, **sizes)
        before, is_kept = lora_ops.moe(**given), (given["slots"] == 1) | (given["slots"] == -1)
        given["topk_ids"][~is_kept] = given["topk_ids"][0].clone()
        given["slots"][~is_kept] = 2 - given["slots"][~is_kept]
        for poison in (torch.nan, torch.inf):
            for adapters in (given["adapters13"], given["adapters2"]):
                adapters.b[-1][::2, :, :, 1] = poison
            y = lora_ops.moe(**given)
            assert_same_bits(y[is_kept], before[is_kept])
            assert not y[~is_kept].isfinite().any()
            given["x"][~is_kept] = given["adapters13"].a[0][::2] = given["adapters2"].a[0][::2] = poison


def test_a_row_with_no_adapter_has_the_bits_of_a_batch_with_none(device):
    for tokens in batches(device):
        given = make_experts(device, cycle(tokens, -1, 0, 2))
        plain = lora_ops.moe(**given | {"slots": torch.full_like(given["slots"], -1)})
        assert_same_bits(lora_ops.moe(**given)[::3], plain[::3])


def blended(device, tokens, **options):
    slots, strengths = cycle(tokens, *SLOTS), cycle(tokens, *WEIGHTS)
    return make_experts(device, slots, strengths=strengths, num_slots=4, ranks=[16, 0, 5, 9], **options)


def test_blends(device):
    for tokens in batches(device):
        given = blended(device, tokens, hidden=64, inner=32)
        transposed = {name: relaid(given[name], "transposed") for name in ("slots", "slot_weights")}
        assert_right(given, lora_ops.moe(**given | transposed))
    assert_right(blended(device, 2) | {"slot_weights": None})


@pytest.mark.parametrize("back_end", TRITON_BACK_ENDS)
@pytest.mark.parametrize(("height", "scales"), [(128, None), (64, "block")])
def test_blends_in_tall_tiles(back_end, height, scales):
    with running_on(back_end) as device:
        tokens, hidden, inner = (7, 64, 32) if device == "cpu" else (300, 256, 128)
        given = blended(device, tokens, hidden=hidden, inner=inner, experts=2, top_k=1, scales=scales)
        assert_right(given, torch.ops.lora.moe(**op_arguments(given), expand_block_size_m=height))


def test_a_strength_of_1_changes_no_bit_and_one_of_0_reads_nothing(device):
    given = make_experts(device, [0, 1, 2], strengths=[1, 0, -0.5])
    plain = lora_ops.moe(**given | {"slots": given["slots"].new_tensor([0, -1, 2]), "slot_weights": None})
    for adapters in (given["adapters13"], given["adapters2"]):
        adapters.a[0][1] = adapters.b[0][1] = torch.nan
    y = lora_ops.moe(**given)
    assert_same_bits(y[:2], plain[:2])
    assert_right(given, y)


def tokens_of(given, index):
    names = ("x", "slots", "topk_ids", "topk_weights", "slot_weights")
    return given | {name: given[name][index] for name in names if given[name] is not None}


def renumbered(given):
    """The adapters in reverse order, behind as many others."""
    stacks = {name: given[name] for name in ("adapters13", "adapters2")}
    slots, count = given["slots"], len(given["adapters2"].a[0])
    moved = mapped(lambda stack: torch.cat([stack, stack.flip(0)]), stacks)
    return given | moved | {"slots": torch.where((slots >= 0) & (slots < count), 2 * count - 1 - slots, -1)}


@needs_triton
def test_batch_invariance_has_one_plan_for_every_size():
    with running_on("interpreter"), batch_invariance():
        plans = [lora_ops.explain(lora_ops.moe, **make_experts("cpu", [0] * size)) for size in (1, 40, 3000)]
        given = blended("cpu", 4, dtype=torch.float32, hidden=16, inner=16, experts=2)
        assert_same_bits(lora_ops.moe(**renumbered(tokens_of(given, [0]))), lora_ops.moe(**given)[:1])
    assert plans[0] == plans[1] == plans[2]
    with (
        batch_invariance(),
        pytest.raises(NotImplementedError, match=r"batch invariance .* PyTorch back end"),
    ):
        lora_ops.moe(**given | {"adapters13": None, "adapters2": None})


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bfloat16", "block", "channel", "blend"])
def test_batch_invariance_at_every_size(kind):
    options = {"hidden": 512, "inner": 256, "experts": 32, "top_k": 4, "biased": True}
    if kind == "blend":
        given = blended("cuda", SIZES[-1], **options)
    else:
        slots, scales = cycle(SIZES[-1], 0, 1, 2, -1, 0), kind if kind in SCALES else None
        given = make_experts("cuda", slots, ranks=[16, 5, 9], scales=scales, **options)

    @settings(max_examples=3)
    @for_all(seed=st.integers(0, 1 << 30))
    def check(seed):
        order = torch.randperm(SIZES[-1], generator=torch.Generator().manual_seed(seed)).cuda()
        for size in SIZES:
            assert_same_bits(lora_ops.moe(**tokens_of(given, order[:size])), whole[order[:size]])

    with batch_invariance():
        whole, few = lora_ops.moe(**given), tokens_of(given, slice(70))
        check()
        assert_same_bits(lora_ops.moe(**renumbered(given)), whole)
        assert_same_bits(lora_ops.moe(**few | {"x": few["x"].clone().requires_grad_()}).detach(), whole[:70])
    assert_right(few, whole[:70])


def test_nothing_is_read_on_the_host():
    given = make_experts("cpu", scales="block", expert_map=[0, 1, -1], biased=True, ranks=[1, 2, 3])
    y = call_on_pytorch("moe", **op_arguments(mapped(lambda tensor: tensor.to("meta"), given)))
    assert y.shape == given["x"].shape


def trained(given, names):
    leaves = [
        leaf
        for name in names
        for leaf in tree_leaves((given[name] or [])[:2] if "adapters" in name else given[name])
    ]
    return [leaf.requires_grad_() for leaf in leaves if leaf is not None]


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "swiglu_oai", "biased": True, "ranks": [16, 0, 5], "expert_map": [2, -1, 0, 1]},
        {"activation": "silu", "slices": 1, "shared": "a", "dtype": torch.bfloat16},
        {"activation": "gelu", "scales": "block", "hidden": 144},
        {"activation": "gelu_tanh", "scales": "channel", "shared": "b", "strengths": [0.5, 1, -2]},
        {
            "activation": "relu2",
            "scales": "tensor",
            "biased": True,
            "slots": SLOTS[:3],
            "strengths": WEIGHTS[:3],
        },
    ],
    ids=lambda options: options["activation"],
)
def test_gradients(device, options):
    given = make_experts(device, **{"slots": (0, -1, 2), "dtype": torch.float32, "experts": 3} | options)
    untrained = lora_ops.moe(**given)
    names = ["x", "topk_weights", "adapters13", "adapters2", "bias13", "bias2"]
    leaves = trained(given, names + ["w13", "w2"] * ("scales" not in options))
    y = lora_ops.moe(**given)
    assert_same_bits(y.detach(), untrained)
    d_y = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    expected = torch.autograd.grad(reference.moe(**given), leaves, d_y.double())
    limit = 1e-5 if y.dtype == torch.float32 else 0.02
    for found, wanted in zip(torch.autograd.grad(y, leaves, d_y), expected, strict=True):
        assert (found - wanted).float().norm() <= limit * wanted.float().norm()


@pytest.mark.parametrize(
    ("activation", "slices"), [*((name, 1) for name in ACTIVATIONS), ("silu", 2), ("swiglu_oai", 2)]
)
def test_the_activations_gradient_is_autograds(device, activation, slices):
    """With values past the clamps, rows longer than a block, and a last block of rows that is not full."""
    generator, inner = torch.Generator().manual_seed(0), 300
    width = inner * (1 + (activation != "relu2"))
    z, z_delta, d_inner, d_delta, weights = (
        4 * torch.randn(3, 2, *size, generator=generator).to(device)
        for size in ([width], [width], [inner], [inner], [])
    )
    found = torch.ops.lora._activation_gradient(z, z_delta, d_inner, d_delta, weights, activation, slices)
    total = (z + activations.joined(z_delta.chunk(slices, -1), activation)).double().requires_grad_()
    result, weights = activations.activated(total, activation), weights.double().requires_grad_()
    gradients = torch.autograd.grad(
        result * weights[..., None], (total, weights), (d_inner + d_delta).double()
    )
    for actual, expected in zip(found, (result, *gradients), strict=True):
        assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize("tokens", [20, 100, pytest.param(3000, marks=pytest.mark.gpu)])
def test_the_gradients_transposed_gemm_in_tall_tiles(device, tokens):
    """TMA reads the weight, in tiles that reach past both its edges. A pair with no expert gets zeros."""
    if device == "cpu" and tokens > 100:
        pytest.skip("for a GPU")
    generator = torch.Generator().manual_seed(0)
    inputs, outputs = (72, 136) if tokens <= 100 else (1544, 776)
    x, weight = (
        torch.randn(shape, generator=generator).to(device, torch.bfloat16)
        for shape in ((tokens, 2, inputs), (3, inputs, outputs))
    )
    ids = torch.tensor(cycle(2 * tokens, 0, 2, 1, 0, -1, 2, 0), device=device).view(tokens, 2)
    found = torch.ops.lora._expert_gemm(x, weight, None, None, ids, None, True)
    expected = sum((ids == expert)[..., None] * (x.float() @ weight[expert].float()) for expert in range(3))
    torch.testing.assert_close(found.float(), expected, rtol=2**-7, atol=0.01)
    assert not found[ids < 0].any()


@pytest.mark.parametrize("name", ["x", "topk_weights", "adapters13", "adapters2", "w2"])
def test_one_gradient_alone(name):
    given = make_experts("cpu", hidden=520, dtype=torch.float32)
    given |= {other: None for other in ("adapters13", "adapters2") if other != name}
    leaves = trained(given, [name])
    found, expected = (
        torch.autograd.grad(call(**given).square().sum(), leaves) for call in (lora_ops.moe, reference.moe)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("sizes", [{"slots": []}, {"hidden": 0}, {"inner": 0}])
def test_the_bases_gradients_at_empty_sizes(sizes):
    given = make_experts("cpu", biased=True, dtype=torch.float32, **sizes)
    leaves = trained(given, ["w13", "w2", "bias13", "bias2"])
    *others, d_bias2 = torch.autograd.grad(lora_ops.moe(**given).sum(), leaves)
    totals = torch.zeros(4).index_add(0, given["topk_ids"].flatten(), given["topk_weights"].flatten())
    torch.testing.assert_close(d_bias2, totals[:, None].expand_as(d_bias2))
    assert not any(own.any() for own in others)


def test_training_compiles_once_and_follows_autocast():
    compiled = torch.compile(lora_ops.moe, fullgraph=True, backend="aot_eager")
    for tokens in (5, 40):
        given = make_experts("cpu", cycle(tokens, 0, -1, 2), dtype=torch.float32, biased=True)
        leaves = trained(given, ["x", "topk_weights", "adapters13", "adapters2", "w2", "bias13"])
        for name in ("x", "slots", "topk_ids", "topk_weights"):
            torch._dynamo.mark_dynamic(given[name], 0)
        with (
            torch.autocast("cpu"),
            torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"),
        ):
            results = lora_ops.moe(**given), compiled(**given)
        assert results[0].dtype == torch.bfloat16
        assert_same_bits(*(y.detach() for y in results))
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), leaves) for y in results), rtol=0.02, atol=0.02
        )


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


A2, B2, FP8 = zeros(3, 4, 16, 24), zeros(3, 4, 48, 16), zeros(4, 48, 24, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"activation": "swish"}, ValueError, "activation must be one of .* got 'swish'"),
        ({"activation": torch.relu}, TypeError, "activation must be a string"),
        ({"activation": "relu2"}, ValueError, r"w13 must be \[E, I, H\] for 'relu2'"),
        ({"x": zeros(1, 5, 48)}, ValueError, r"x must be \[T, H\]"),
        ({"x": zeros(5, 40)}, ValueError, r"w2 must be \[E, H of x, I\] = \[4, 40, 24\]"),
        ({"w13": zeros(3, 48, 48)}, ValueError, r"w13 must be .* = \[4, 48, 48\], got \[3, 48, 48\]"),
        ({"w2": zeros(48, 24)}, ValueError, r"w2 must be \[E, H, I\]"),
        ({"w2": zeros(4, 48, 24).half()}, TypeError, "w2 must be torch.bfloat16"),
        ({"w2": FP8}, TypeError, "needs a w2_scale"),
        ({"w2": FP8, "w2_scale": torch.ones(4, 48)}, ValueError, r"w2_scale must be \[E\] = \[4\], or"),
        ({"w2": FP8, "w2_scale": torch.ones(4).requires_grad_()}, ValueError, "w2_scale requires grad"),
        ({"w13_scale": torch.ones(4)}, TypeError, "w13 must be torch.float8_e4m3fn"),
        ({"bias13": zeros(48)}, ValueError, "bias13 must be"),
        ({"bias2": zeros(4, 24)}, ValueError, "bias2 must be"),
        ({"adapters2": ([A2], [B2])}, TypeError, "adapters2 must be a lora_ops.Adapters or None"),
        ({"adapters2": Adapters([A2, A2], [B2, B2])}, ValueError, "adapters2 must have 1 slice"),
        ({"adapters2": Adapters([A2[:2]], [B2[:2]])}, ValueError, "adapters2 must have 3 slots"),
        ({"adapters2": Adapters([A2[:, :2]], [B2])}, ValueError, r"adapters2.a\[0\] must be \[L, E or 1"),
        ({"adapters2": Adapters([A2], [B2[..., :8]])}, ValueError, r"adapters2.b\[0\] must be"),
        ({"adapters2": Adapters([A2], [B2], torch.ones(2))}, ValueError, "adapters2.scaling must be"),
        ({"adapters13": Adapters([A2], [B2])}, ValueError, r"adapters13.a\[0\] must be"),
        ({"slots": zeros(4, dtype=torch.int32)}, ValueError, "slots must be"),
        ({"slots": zeros(5, 9, dtype=torch.int32)}, ValueError, "slots must be .* M from 1 to 8"),
        ({"slot_weights": torch.ones(5, 2)}, ValueError, "slot_weights must be the shape of slots"),
        ({"slot_weights": zeros(5)}, TypeError, "slot_weights must be torch.float32"),
        ({"slot_weights": torch.ones(5).requires_grad_()}, ValueError, "slot_weights requires grad"),
        ({"slots": zeros(5)}, TypeError, "slots must be int32 or int64"),
        ({"topk_ids": zeros(4, 2, dtype=torch.int32)}, ValueError, "topk_ids must be"),
        ({"topk_weights": zeros(5, 3)}, ValueError, "topk_weights must be"),
        ({"expert_map": zeros(4)}, TypeError, "expert_map must be int32 or int64"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        lora_ops.moe(**make_experts("cpu") | changes)
