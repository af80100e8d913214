"""What a call should give, and how far from it a result may be."""

import torch

from lora_ops import Adapters, reference


def exact(layer, call):
    x, adapters, ids, weights = layer.x, layer.adapters, (layer.slots, layer.experts), layer.weights
    if call == "linear":
        return reference.linear(x, layer.weight, adapters, ids[0], layer.bias, layer.weight_scale, weights)
    if call == "shrink":
        return reference.shrink(x, adapters, *ids, weights).movedim(0, -2).flatten(-2)
    if "expand" in call:
        delta = reference.expand(layer.hidden, adapters, *ids, weights)
    else:
        delta = reference.delta(x, adapters, *ids, layer.topk_weights, weights)
    return layer.y.double() + delta if "add" in call else delta


def _mapped(layer, function):
    a, b, scaling, ranks = layer.adapters
    names = "x", "weight", "bias", "y", "hidden", "topk_weights", "weights"
    tensors = {name: getattr(layer, name) for name in names}
    return layer.replace(
        adapters=Adapters([function(part) for part in a], [function(part) for part in b], scaling, ranks),
        **{name: function(tensor) for name, tensor in tensors.items() if tensor is not None},
    )


def assert_right(layer, call, actual=None):
    """Each value is within what rounding can explain, even where a sum cancels.

    Results and hidden are rounded to the layer's dtype. That error scales with the terms of the sum
    over R, which the same call on the absolute values of B, hidden and y bounds. The sums over K are in
    float32, and bounded by the call on absolute values throughout.
    """
    actual = layer.run(call) if actual is None else actual
    expected = exact(layer, call)
    assert actual.shape == expected.shape
    assert actual.dtype == (torch.float32 if call == "shrink" else layer.x.dtype)
    absolute = _mapped(layer, torch.abs)
    limit = 8 * torch.finfo(torch.float32).eps * exact(absolute, call)
    if call != "shrink":
        ids = layer.slots, layer.experts, layer.weights
        hidden = layer.hidden if "expand" in call else reference.shrink(layer.x, layer.adapters, *ids)
        terms = reference.expand(hidden.abs(), absolute.adapters, *ids)
        if "expand" not in call and layer.topk_weights is not None:
            terms *= absolute.topk_weights[..., None].nan_to_num()
        kind = torch.finfo(actual.dtype)
        limit += kind.eps * (expected.abs() + 1.5 * terms + 8 * kind.tiny)
    wrong = ~((actual.double() - expected).abs() <= limit)
    assert not wrong.any(), f"{call}: rows {wrong.any(-1).nonzero().squeeze(1).tolist()} are wrong"


def assert_right_in_fp8(layer, actual=None):
    """A row's error is at most twice that of quantising x for `torch._scaled_mm`, plus two roundings."""
    actual, expected = layer.run("linear") if actual is None else actual, exact(layer, "linear")
    assert (actual.shape, actual.dtype) == (expected.shape, layer.x.dtype)
    x = layer.x.float()
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    lost = (x / scale).to(torch.float8_e4m3fn).double() * scale - x
    usual = (lost @ reference.base_weight(layer.weight, layer.weight_scale).T).norm(dim=-1)
    limit = 2 * usual + 2 * torch.finfo(actual.dtype).eps * expected.norm(dim=-1)
    wrong = ~((actual - expected).norm(dim=-1) <= limit)
    assert not wrong.any(), f"rows {wrong.nonzero().flatten().tolist()} are wrong"


def assert_same_bits(actual, expected):
    integers = {2: torch.int16, 4: torch.int32}[actual.itemsize]
    assert torch.equal(actual.view(integers), expected.view(integers))
