"""Gradients of a layer's differentiable calls, and what they should be."""

import torch

import lora_ops
from lora_ops import reference
from tests.support.layers import planning

CALLS = ["linear", "shrink", "expand", "shrink_embedding"]
EXPERT_CALLS = ["shrink", "expand"]


def token_ids_of(layer):
    """Some repeat, and some are out of range."""
    rows, vocabulary = layer.x.shape
    return (torch.arange(rows, device=layer.x.device) ** 2 * 7 + 1) % (vocabulary + 2) - 1


def leaves_of(layer, call):
    a, b = ({f"{name}{s}": part for s, part in enumerate(getattr(layer.adapters, name))} for name in "ab")
    leaves = {
        "linear": {"x": layer.x, "weight": layer.weight, "bias": layer.bias, **a, **b},
        "shrink": {"x": layer.x, **a},
        "shrink_embedding": a,
        "expand": {"hidden": layer.hidden, **b},
    }[call]
    return {name: leaf for name, leaf in leaves.items() if leaf is not None}


def with_leaves(layer, leaves):
    a, b = (
        [leaves.get(f"{name}{s}", part) for s, part in enumerate(getattr(layer.adapters, name))]
        for name in "ab"
    )
    others = {name: leaf for name, leaf in leaves.items() if hasattr(layer, name)}
    return layer.replace(adapters=layer.adapters._replace(a=a, b=b), **others)


def forward(layer, call):
    if call == "linear":
        with planning(layer.strategy):
            return lora_ops.linear(
                layer.x, layer.weight, layer.adapters, layer.routing, layer.bias, layer.weight_scale
            )
    first = token_ids_of(layer) if "embedding" in call else layer.hidden if call == "expand" else layer.x
    return getattr(lora_ops, call)(first, layer.adapters, layer.routing)


def exact_forward(layer, call):
    """By the oracle, in a form that autograd can follow."""
    adapters, ids = layer.adapters, (layer.slots, layer.experts, layer.weights)
    if call == "shrink_embedding":
        return reference.shrink_embedding(token_ids_of(layer), adapters, layer.slots, layer.weights)
    if call == "expand":
        return reference.expand(layer.hidden, adapters, *ids)
    hidden = _exact_hidden(layer)
    if call == "shrink":
        return hidden
    y = layer.x @ layer.weight.T + reference.expand(hidden, adapters, *ids)
    return y if layer.bias is None else y + layer.bias


def _exact_hidden(layer):
    slots, weights = layer.slots, torch.ones_like(layer.slots) if layer.weights is None else layer.weights
    if slots.dim() == 2:
        places = zip(slots.T, weights.T, strict=True)
        return torch.stack([_exact_hidden(layer.replace(slots=own, weights=w)) for own, w in places], -2)
    # The oracle's shrink writes through views that autograd refuses. Its expand, given A for B, is the
    # same product, once the ranks are masked here.
    (a, _, scaling, ranks), x = layer.adapters, layer.x
    num_slots, rank = len(a[0]), a[0].shape[-2]
    per_slot = (num_slots, *[1] * (a[0].dim() - 1))
    if scaling is not None:
        a = [factor * scaling.view(per_slot) for factor in a]
    if ranks is not None:
        in_rank = torch.arange(rank, device=x.device)[:, None] < ranks.view(per_slot)
        a = [torch.where(in_rank, factor, 0) for factor in a]
    if layer.topk_ids is not None and x.dim() == 2:
        x = x[:, None].expand(-1, layer.topk_ids.shape[1], -1)
    swapped = lora_ops.Adapters([factor.mT for factor in a], a)
    hidden = reference.expand(x.expand(len(a), *x.shape), swapped, slots, layer.experts, weights)
    hidden = hidden * weights.view(-1, *[1] * (hidden.dim() - 1))
    return hidden.unflatten(-1, (len(a), rank)).movedim(-2, 0)


def upstream(layer, call):
    """A gradient for the call's result."""
    return layer.hidden if "shrink" in call else layer.y


def _differentiated(run, layer, call, only, prepare):
    leaves = {name: prepare(leaf).detach() for name, leaf in leaves_of(layer, call).items()}
    trained = {name: leaf.requires_grad_() for name, leaf in leaves.items() if only is None or name in only}
    result, is_exact = run(with_leaves(layer, leaves), call), run is exact_forward
    if is_exact and not result.requires_grad:
        return {name: torch.zeros_like(leaf) for name, leaf in trained.items()}
    seed = prepare(upstream(layer, call))
    found = torch.autograd.grad(result, list(trained.values()), seed, materialize_grads=is_exact)
    return dict(zip(trained, found, strict=True))


def gradients(layer, call, only=None, run=forward):
    """By the leaves' names. The layer's own tensors are left as they are."""
    return _differentiated(run, layer, call, only, lambda tensor: tensor)


def assert_right_gradients(layer, call, actual=None, only=None):
    """Within three roundings of the sum of the terms' sizes, so exactly zero where there are no terms."""
    actual = gradients(layer, call, only) if actual is None else actual
    expected = _differentiated(exact_forward, layer, call, only, torch.Tensor.double)
    positive = layer if layer.weights is None else layer.replace(weights=layer.weights.abs())
    terms = _differentiated(exact_forward, positive, call, only, lambda tensor: tensor.double().abs())
    kind, leaves = torch.finfo(layer.x.dtype), leaves_of(layer, call)
    assert actual.keys() == expected.keys()
    for name, gradient in actual.items():
        assert (gradient.shape, gradient.dtype) == (leaves[name].shape, leaves[name].dtype)
        rounding = 1.5 * kind.eps + 8 * torch.finfo(torch.float32).eps
        limit = rounding * (terms[name] + 8 * kind.tiny * (terms[name] > 0))
        wrong = ~((gradient.double() - expected[name]).abs() <= limit)
        assert not wrong.any(), f"{call}: {name} is wrong at {wrong.nonzero()[:4].tolist()}"


def assert_close_gradients(layer, call, actual):
    """In norm, for each row or each group's matrix. With long sums, that is the far stricter test."""
    expected = _differentiated(exact_forward, layer, call, list(actual), torch.Tensor.double)
    rounding = max(2 * torch.finfo(layer.x.dtype).eps, 1e-5)
    for name, gradient in actual.items():
        assert gradient.shape == expected[name].shape
        over = (-2, -1) if name[-1].isdigit() else -1
        error, size = (
            torch.linalg.vector_norm(own, dim=over) for own in (gradient - expected[name], expected[name])
        )
        # A row with few ranks can be small by chance, beside the terms that were rounded.
        wrong = ~(error <= rounding * torch.where(size > 0, size.clamp(min=size.mean()), 0))
        assert not wrong.any(), f"{call}: {name} is wrong at {wrong.nonzero()[:4].tolist()}"
