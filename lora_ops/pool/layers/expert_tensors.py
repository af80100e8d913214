"""Unpacks the experts' A and B from the forms in which PEFT has saved them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from lora_ops.pool.layers.base import Values
from lora_ops.pool.layers.lora_weights import LoraSlots, LoraWeights
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.keys import Parts

GATE_UP, UP, DOWN = "gate_up_proj", "up_proj", "down_proj"
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
MODULES = {GATE_UP: ("gate_proj", "up_proj", "w1", "w3"), UP: (UP,), DOWN: (DOWN, "w2")}
# Earlier releases take the rows of an [E, N, K] weight for its in_features.
_FIRST_UNSWAPPED = (0, 19)


class ExpertLayout(NamedTuple):
    """How a module holds its experts' two weights."""

    path: str
    experts: int
    weights: Mapping[str, LoraSlots]  # by the weights' names
    is_transposed: bool  # they are [E, K, N]
    is_concatenated: bool  # gate and up are two halves, and not interleaved


def values(layer: ExpertLayout, found: list[Parts], config: Config, max_rank: int) -> Values:
    for field in ("use_dora", "lora_bias"):
        if getattr(config, field):
            raise ValueError(f"{found[0].path} holds experts, on which {field} is not supported")
    weights = []
    per_expert: dict[str, dict[tuple[int, str], Parts]] = {name: {} for name in layer.weights}
    for parts in found:
        if one := keys.ONE_EXPERT.fullmatch(parts.path):
            projection = _PROJECTIONS.get(one["projection"], one["projection"])
            name = projection if projection in layer.weights else GATE_UP
            if name not in layer.weights:
                raise ValueError(f"{parts.path} matches nothing: {layer.path} has no gate")
            place = int(one["index"]), projection
            if place[0] >= layer.experts or place in per_expert[name]:
                raise ValueError(
                    f"{parts.path} matches nothing: {layer.path} has {layer.experts} experts, once each"
                )
            # The model has no path for one expert.
            parts.spellings = [path for path in parts.spellings if keys.ONE_EXPERT.fullmatch(path)]
            _check_selected(parts, [one["experts"], layer.path], name, parts.spellings, config)
            per_expert[name][place] = parts
        else:
            weights.append(_fused(layer, parts, len(found), config, max_rank))
    weights += [
        (name, _per_expert(layer, name, parts, config, max_rank))
        for name, parts in per_expert.items()
        if parts
    ]
    if len(dict(weights)) < len(weights):
        raise ValueError(f"{layer.path} has two pairs of A and B for one weight")
    return {
        buffer: value
        for name, lora_weights in weights
        for buffer, value in layer.weights[name].values(lora_weights).items()
    }


def _check_selected(
    parts: Parts, paths: Sequence[str], name: str, modules: Sequence[str], config: Config
) -> None:
    """By the weight's name, or by those of the `modules` that each expert once had for it."""
    if not (config.targets.has_parameter(paths, name) or config.targets.has_module(modules)):
        raise ValueError(
            f"{parts.path} is for {name}, which neither target_parameters nor target_modules selects"
        )


def _fused(
    layer: ExpertLayout, parts: Parts, pairs: int, config: Config, max_rank: int
) -> tuple[str, LoraWeights]:
    """The key does not say which weight it is for. `pairs` counts the file's pairs for this layer."""
    a, b = parts.take(keys.A), parts.take(keys.B)
    sizes = [*a.tensor.shape[1:], *b.tensor.shape[:1]]
    names = [
        name
        for name, lora in layer.weights.items()
        if sorted(sizes) == sorted([lora.in_features, lora.out_features])
    ]
    if not names:
        expected = " or ".join(
            f"{lora.in_features} to {lora.out_features}" for lora in layer.weights.values()
        )
        shapes = f"{list(a.tensor.shape)} and {list(b.tensor.shape)}"
        raise ValueError(f"{a.key} and its B must map {expected} features for this model, got {shapes}")
    name = names[0] if len(names) == 1 else _up_or_down(layer, parts, pairs, config)
    lora, spellings = layer.weights[name], [f"{path}.{name}" for path in parts.spellings]
    modules = [f"{path}.0.{module}" for path in parts.spellings for module in MODULES[name]]
    _check_selected(parts, parts.spellings, name, modules, config)
    rank, path = config.rank.at(*spellings), spellings[0]
    keys.check_rank(path, rank, lora.max_rank, max_rank)

    is_swapped = sizes[0] != lora.in_features
    if lora.in_features == lora.out_features and not layer.is_transposed:
        if config.peft_version is None:
            raise ValueError(
                f"{path} is square, so only the config's peft_version can tell its inputs from its outputs"
            )
        is_swapped = config.peft_version < _FIRST_UNSWAPPED
    reason = f"{layer.experts} experts and the config's rank of {rank}"
    # A counts experts first, and B counts ranks first.
    first = a.checked([layer.experts * rank, sizes[0]], lora.dtype, reason).unflatten(
        0, (layer.experts, rank)
    )
    second = b.checked([sizes[1], layer.experts * rank], lora.dtype, reason).unflatten(
        1, (rank, layer.experts)
    )
    pair = (second.permute(2, 1, 0), first.mT) if is_swapped else (first, second.permute(2, 0, 1))
    return name, LoraWeights(*pair, config.scaling(*spellings))


def _up_or_down(layer: ExpertLayout, parts: Parts, pairs: int, config: Config) -> str:
    """With no gate, the two weights have the same pair of sizes."""
    if pairs > 1:  # PEFT wraps the module once for each parameter, the first innermost.
        return UP if parts.path.endswith(".base_layer") else DOWN
    names = [name for name in layer.weights if config.targets.has_parameter(parts.spellings, name)]
    if len(names) != 1:
        raise ValueError(f"{parts.path} is ambiguous: target_parameters must name one of {UP} and {DOWN}")
    return names[0]


def _per_expert(
    layer: ExpertLayout, name: str, found: Mapping[tuple[int, str], Parts], config: Config, max_rank: int
) -> LoraWeights:
    """Gate takes the first ranks and up the rest. What the file lacks is zero."""
    lora, half = layer.weights[name], layer.weights[name].out_features // 2
    outputs = {DOWN: slice(None), "gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    if name == UP:
        outputs[UP] = slice(None)
    elif layer.is_concatenated:
        outputs |= {"gate_proj": slice(half), "up_proj": slice(half, None)}
    ranks = {place: config.rank.at(*parts.spellings) for place, parts in found.items()}
    widest = {output: max((r for (_, p), r in ranks.items() if p == output), default=0) for output in outputs}
    keys.check_rank(f"{layer.path}.{name}", total := sum(widest.values()), lora.max_rank, max_rank)

    # The slot has one scaling. With the largest, no B grows.
    scalings = {place: config.scaling(*parts.spellings) for place, parts in found.items()}
    scaling = max(scalings.values(), key=abs) or 1.0
    a = torch.zeros(layer.experts, total, lora.in_features, dtype=lora.dtype, device="cpu")
    b = a.new_zeros(layer.experts, lora.out_features, total)
    for (expert, projection), parts in found.items():
        rank, first = ranks[expert, projection], widest["gate_proj"] * (projection == "up_proj")
        reason = f"this model and the config's rank of {rank}"
        part_a, part_b = a[expert, first : first + rank], b[expert, outputs[projection], first : first + rank]
        part_a.copy_(parts.take(keys.A).checked(part_a.shape, a.dtype, reason))
        share = scalings[expert, projection] / scaling
        part_b.copy_(parts.take(keys.B).checked(part_b.shape, b.dtype, reason).float() * share)
    return LoraWeights(a, b, scaling)
