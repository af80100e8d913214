"""Unpacks the experts' A and B from the forms in which PEFT has saved them."""

import re
from collections.abc import Mapping

import torch

from lora_ops.pool.layers.base import Values
from lora_ops.pool.layers.experts import DOWN, GATE_UP, Experts
from lora_ops.pool.layers.lora_weights import LoraWeights
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.keys import Parts

# The keys of a file from before transformers fused the experts.
ONE_EXPERT = re.compile(r"(?P<experts>.+)\.(?P<index>[0-9]{1,9})\.(?P<projection>(gate|up|down)_proj|w[123])")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Earlier releases take the rows of an [E, N, K] weight for its in_features.
_FIRST_UNSWAPPED = (0, 19)


def values(layer: Experts, found: list[Parts], config: Config, max_rank: int) -> Values:
    for field in ("use_dora", "lora_bias"):
        if getattr(config, field):
            raise ValueError(f"{found[0].path} holds experts, on which {field} is not supported")
    weights = []
    per_expert: dict[str, dict[tuple[int, str], Parts]] = {GATE_UP: {}, DOWN: {}}
    for parts in found:
        if one := ONE_EXPERT.fullmatch(parts.path):
            projection = _PROJECTIONS.get(one["projection"], one["projection"])
            own, place = per_expert[DOWN if projection == DOWN else GATE_UP], (int(one["index"]), projection)
            if place[0] >= layer.count or place in own:
                raise ValueError(
                    f"{parts.path} matches nothing: {layer.path} has {layer.count} experts, once each"
                )
            own[place] = parts
        else:
            weights.append(_fused(layer, parts, config, max_rank))
    weights += [
        (name, _per_expert(layer, name, own, config, max_rank)) for name, own in per_expert.items() if own
    ]
    if len(dict(weights)) < len(weights):
        raise ValueError(f"{layer.path} has two pairs of A and B for one weight")
    return {
        buffer: value for name, own in weights for buffer, value in layer.weights[name].values(own).items()
    }


def _fused(layer: Experts, parts: Parts, config: Config, max_rank: int) -> tuple[str, LoraWeights]:
    """The key does not say which weight it is for, but no two weights have the same pair of sizes."""
    a, b = parts.take(keys.A), parts.take(keys.B)
    sizes = [*a.tensor.shape[1:], *b.tensor.shape[:1]]
    names = [
        name
        for name, own in layer.weights.items()
        if sorted(sizes) == sorted([own.in_features, own.out_features])
    ]
    if not names:
        expected = " or ".join(f"{own.in_features} to {own.out_features}" for own in layer.weights.values())
        shapes = f"{list(a.tensor.shape)} and {list(b.tensor.shape)}"
        raise ValueError(f"{a.key} and its B must map {expected} features for this model, got {shapes}")
    lora, path = layer.weights[names[0]], f"{parts.path.replace('.base_layer', '')}.{names[0]}"
    rank = config.rank.at(path)
    keys.check_rank(path, rank, lora.max_rank, max_rank)

    is_swapped = sizes[0] != lora.in_features
    if lora.in_features == lora.out_features and not layer.module.is_transposed:
        if config.peft_version is None:
            raise ValueError(
                f"{path} is square, so only the config's peft_version can tell its inputs from its outputs"
            )
        is_swapped = config.peft_version < _FIRST_UNSWAPPED
    reason = f"{layer.count} experts and the config's rank of {rank}"
    # A counts experts first, and B counts ranks first.
    first = a.checked([layer.count * rank, sizes[0]], lora.dtype, reason).unflatten(0, (layer.count, rank))
    second = b.checked([sizes[1], layer.count * rank], lora.dtype, reason).unflatten(1, (rank, layer.count))
    pair = (second.permute(2, 1, 0), first.mT) if is_swapped else (first, second.permute(2, 0, 1))
    return names[0], LoraWeights(*pair, config.scaling(path))


def _per_expert(
    layer: Experts, name: str, found: Mapping[tuple[int, str], Parts], config: Config, max_rank: int
) -> LoraWeights:
    """Gate takes the first ranks and up the rest. What the file lacks is zero."""
    lora, half = layer.weights[name], layer.weights[name].out_features // 2
    outputs = {DOWN: slice(None), "gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    if getattr(layer.module, "is_concatenated", True):
        outputs |= {"gate_proj": slice(half), "up_proj": slice(half, None)}
    ranks = {place: config.rank.at(parts.path) for place, parts in found.items()}
    widest = {own: max((r for (_, p), r in ranks.items() if p == own), default=0) for own in outputs}
    keys.check_rank(f"{layer.path}.{name}", total := sum(widest.values()), lora.max_rank, max_rank)

    # The slot has one scaling. With the largest, no B grows.
    scalings = {place: config.scaling(parts.path) for place, parts in found.items()}
    scaling = max(scalings.values(), key=abs) or 1.0
    a = torch.zeros(layer.count, total, lora.in_features, dtype=lora.dtype, device="cpu")
    b = a.new_zeros(layer.count, lora.out_features, total)
    for (expert, projection), parts in found.items():
        rank, first = ranks[expert, projection], widest["gate_proj"] * (projection == "up_proj")
        reason = f"this model and the config's rank of {rank}"
        own_a, own_b = a[expert, first : first + rank], b[expert, outputs[projection], first : first + rank]
        own_a.copy_(parts.take(keys.A).checked(own_a.shape, a.dtype, reason))
        share = scalings[expert, projection] / scaling
        own_b.copy_(parts.take(keys.B).checked(own_b.shape, b.dtype, reason).float() * share)
    return LoraWeights(a, b, scaling)
