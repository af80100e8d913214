"""Dropout, against the same calls on an x that was masked beforehand."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lora_ops
from lora_ops.core.configs import Config
from lora_ops.kernels.backward import heuristics as backward_heuristics
from tests.support.back_ends import DEVICES
from tests.support.layers import cycle, make_layer
from tests.support.training import assert_close_gradients, exact_forward, leaves_of, upstream, with_leaves

PROBABILITIES = [0.25, 0.0, 0.6]


def factors(slots, features, probabilities, seed):
    """What x is multiplied with, by the definition in fake_impls/mask.py, in wider integers."""
    words, device = 2**32, slots.device
    row = (torch.arange(len(slots), device=device) * 0x1E3779B1 + seed[0].long()) % words
    row = (row ^ (row >> 16)) * 0x7FEB352D % words
    row = (row ^ (row >> 15)) * 0x297A2D39 % words
    column = (torch.arange(features, device=device) * 0x2C1B3C6D + seed[1].long()) % words
    product = row[:, None] * ((column ^ (column >> 15)) | 1) % words
    p = probabilities[slots.clamp(0, len(probabilities) - 1), None].double()
    return (product >= (p * 2**24).floor() * 2**8) / (1 - p)


def seed_of(number, device):
    """The one that a call draws next."""
    torch.manual_seed(number)
    seed = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device)
    torch.manual_seed(number)
    return seed


def run(layer, call, dropout):
    if call == "linear":
        return lora_ops.linear(layer.x, layer.weight, layer.adapters, layer.routing, dropout=dropout)
    if call == "with_lora":
        return lora_ops.with_lora(
            lambda x: x @ layer.weight.T, layer.x, layer.adapters, layer.routing, dropout
        )
    return lora_ops.shrink(layer.x, layer.adapters, layer.routing, dropout)


def exact(layer, call, mask):
    if layer.topk_ids is not None:
        x = layer.x if layer.x.dim() == 3 else layer.x[:, None]
        return exact_forward(layer.replace(x=x * mask.view(*layer.topk_ids.shape, -1)), call)
    y = exact_forward(layer.replace(x=layer.x * mask), call)
    return y if call == "shrink" else y + (layer.x - layer.x * mask) @ layer.weight.T


def check(layer, call, probabilities=PROBABILITIES):
    device, kind = layer.x.device, "shrink" if call == "shrink" else "linear"
    dropout = torch.tensor(probabilities, device=device)
    slots = layer.slots.repeat_interleave(1 if layer.topk_ids is None else layer.topk_ids.shape[1])
    mask = factors(slots, layer.x.shape[-1], dropout, seed_of(7, device))
    results = []
    for dtype, function in (
        (None, lambda own: run(own, call, dropout)),
        (torch.float64, lambda own: exact(own, kind, mask)),
    ):
        leaves = {name: leaf.detach().to(dtype) for name, leaf in leaves_of(layer, kind).items()}
        trained = {name: leaf.requires_grad_() for name, leaf in leaves.items() if name != "weight"}
        y = function(with_leaves(layer, leaves))
        found = torch.autograd.grad(y, list(trained.values()), upstream(layer, kind).to(y.dtype))
        results.append({"y": y.detach(), **dict(zip(trained, found, strict=True))})
    rounding = max(2 * torch.finfo(layer.x.dtype).eps, 1e-5)
    for name, expected in results[1].items():
        error = (results[0][name] - expected).norm() / expected.norm()
        assert error <= rounding, f"{name} is off by {error:.2e}"
    torch.manual_seed(7)
    with torch.no_grad():
        assert torch.equal(run(layer, call, dropout), results[0]["y"])
    return results[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("call", ["linear", "shrink"])
def test_values_and_gradients_follow_one_mask(device, call, dtype):
    check(make_layer(device, cycle(19, 0, 2, -1, 1, 2), 136, [24, 16], dtype=dtype, ranks=[16, 8, 5]), call)


def test_several_blocks_of_xs_gradient_to_a_program(device, monkeypatch):
    """As in a large batch. The last program has part of a block, and one past the end."""
    config = Config(32, 16, 64, 1, 2, 3, 2, 64)
    monkeypatch.setattr(backward_heuristics, "input_gradient", lambda *_: config)
    check(make_layer(device, cycle(19, 0, 2, -1, 1, 2), 136, [24, 16], ranks=[16, 8, 5]), "shrink")


@pytest.mark.parametrize("device", DEVICES)
def test_with_lora(device):
    check(make_layer(device, cycle(70, 0, 2, -1, 1), dtype=torch.float32), "with_lora")


@pytest.mark.parametrize(("projection", "shared"), [("w13", "a"), ("w2", "")])
def test_experts(device, projection, shared):
    options = {"projection": projection, "shared": shared, "num_experts": 2, "dtype": torch.float32}
    check(make_layer(device, widths=[16], **options), "shrink")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "inputs", "widths", "rank"),
    [
        (8192, 4096, [4096, 1024, 1024], 16),
        (8192, 14336, [4096], 16),
        (1000, 2880, [520], 64),
        (32, 4096, [4096], 16),
    ],
)
def test_real_sizes_repeat_their_bits(rows, inputs, widths, rank):
    layer = make_layer("cuda", cycle(rows, 0, 2, 0, -1, 1), inputs, widths, rank, ranks=[rank, 8, rank])
    first = check(layer, "linear")
    for name, again in check(layer, "linear").items():
        assert torch.equal(again, first[name]), name


def test_a_probability_of_zero_changes_nothing_and_one_drops_all(device):
    layer = make_layer(device, [0, 1, 2, 0], widths=[16], dtype=torch.float32)
    hidden = run(layer, "shrink", torch.tensor([0.0, 1.0, -3.0], device=device))[0]
    expected = lora_ops.shrink(layer.x, layer.adapters, layer.routing)[0]
    expected[1] = 0
    torch.testing.assert_close(hidden, expected)
    found = check(layer, "linear", [0.0] * 3)
    assert_close_gradients(layer, "linear", {name: own for name, own in found.items() if name != "y"})


@pytest.mark.parametrize("p", [0.05, 0.5])
def test_the_mask_looks_like_independent_draws(p):
    """Its mean, and the spread of its correlations between rows, between columns and between seeds."""
    size, slots = 1024, torch.zeros(1024, dtype=torch.int64)
    one, other = (
        ((factors(slots, size, torch.tensor([p]), seed_of(seed, "cpu")) == 0).float() - p)
        / (p * (1 - p)) ** 0.5
        for seed in (0, 1)
    )
    assert abs(one.mean()) < 4 / size
    for first, second in ((one, one), (one.T, one.T), (one, other), (one.T, other.T)):
        scores = (first @ second.T / size**0.5)[~torch.eye(size, dtype=torch.bool)]
        assert abs(scores.std() - 1) < 0.02
        assert scores.abs().quantile(0.999) < 4
    assert all(abs((one.sum(dim) / size**0.5).std() - 1) < 0.1 for dim in (0, 1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", ["reentrant", "checkpoint", "compiled"])
def test_recomputation_and_compilation_keep_the_mask(device, how):
    layer, dropout = make_layer(device, dtype=torch.float32), torch.tensor(PROBABILITIES, device=device)

    def plain(x):
        return run(layer.replace(x=x), "linear", dropout).square()

    def other(x):
        if how == "compiled":
            return torch.compile(plain, backend="aot_eager", fullgraph=True)(x)
        return checkpoint(plain, x, use_reentrant=how == "reentrant")

    found = []
    for function in (plain, other):
        torch.manual_seed(0)
        x = layer.x.clone().requires_grad_()
        first, second = function(x), function(x)
        assert not torch.equal(first, second)
        (first.sum() + second.sum()).backward()
        found.append(x.grad)
    torch.testing.assert_close(*found)


def test_only_x_itself_is_kept_for_the_backward_pass():
    layer, saved = make_layer("cpu", cycle(200, 0, 1, 2), 512, [8]), []
    layer.adapters.a[0].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own) or own, lambda own: own):
        run(layer, "linear", torch.tensor(PROBABILITIES))
    assert [own.data_ptr() for own in saved if own.numel() >= layer.x.numel()] == [layer.x.data_ptr()]


@pytest.mark.parametrize(
    ("dropout", "error", "message"),
    [
        (0.1, TypeError, "dropout must be a tensor"),
        (torch.zeros(2), ValueError, r"dropout must be \[L\]"),
        (torch.zeros(3).half(), TypeError, "dropout must be .*float32"),
        (torch.zeros(3, requires_grad=True), ValueError, "dropout requires grad"),
    ],
)
@pytest.mark.parametrize("call", ["linear", "shrink"])
def test_a_bad_dropout_is_refused(call, dropout, error, message):
    with pytest.raises(error, match=message):
        run(make_layer("cpu"), call, dropout)


def test_the_op_needs_a_seed():
    layer = make_layer("cpu")
    with pytest.raises(ValueError, match="dropout and seed go together"):
        torch.ops.lora.shrink(layer.x, layer.adapters.a, layer.routing, None, None, torch.zeros(3))
