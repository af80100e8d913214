"""Matches PEFT's tensors to the model's layers. Every tensor is used, equals the base's, or is refused."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lora_ops.pool.layers import targets
from lora_ops.pool.layers.base import Layer, Values
from lora_ops.pool.layers.embedding import Embedding
from lora_ops.pool.layers.experts import Experts
from lora_ops.pool.layers.linear import Conv1D
from lora_ops.pool.layers.lora_weights import LoraWeights
from lora_ops.pool.layers.matrix import MatrixLayer
from lora_ops.pool.layers.replaced import Replaced
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import expert_tensors, keys
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.keys import Entry, Parts

# Transformers renames this in Mixtral's checkpoints, and older adapters have the old name.
_RENAMED = (".block_sparse_moe.", ".mlp.")
# PEFT's wrapper for `modules_to_save` holds the adapter's copy and the original. With `bias="all"` or
# saved embeddings, the file has the tensors of both under these steps too.
_COPY, _ORIGINAL = re.compile(r"\.modules_to_save(\.default)?(?=\.)"), ".original_module."
# VeLoRA compresses activations with this in training. It has no part in the result.
_TRAINING_ONLY = "lora_velora_embed"


class _Place(NamedTuple):
    """Where the model keeps a tensor."""

    module: nn.Module
    name: str


class _Replacement(NamedTuple):
    entry: Entry
    path: str


def match(tensors: Mapping[str, Any], config: Config, adapted: AdaptedModel) -> dict[Layer, Values]:
    """The checked values for each layer that the adapter touches. Nothing is written."""
    parts: dict[str, Parts] = {}
    lora: dict[Layer, list[Parts]] = defaultdict(list)
    others: list[Entry] = []
    for key, tensor in tensors.items():
        entry = keys.entry_of(key, tensor)
        if not (split := keys.split_lora_key(key)):
            others.append(entry)
            continue
        path, part = split
        if path not in parts:
            parts[path] = Parts(path)
            lora[_target_of(key, path, adapted)].append(parts[path])
        if part != _TRAINING_ONLY:
            parts[path].add(part, entry)
    own = _replaced_values(_replacements(others, adapted.model), adapted)
    if not lora:
        raise ValueError("there are no LoRA tensors")

    adapter: dict[Layer, Values] = {}
    for layer in dict.fromkeys([*lora, *own]):
        if isinstance(layer, Experts):
            adapter[layer] = expert_tensors.values(layer, lora[layer], config, adapted.max_rank)
        elif isinstance(layer, MatrixLayer):
            adapter[layer] = _matrix_values(layer, lora[layer], own.get(layer, {}), config)
        elif isinstance(layer, Replaced):
            adapter[layer] = layer.values(own[layer])
    for layer_parts in parts.values():
        layer_parts.check_taken()
    return adapter


def _find(model: nn.Module, path: str) -> tuple[str, nn.Module] | None:
    """PEFT wraps the modules that it adapts, and the wrapper calls the original its `base_layer`."""
    path = ".".join(step for step in path.split(".") if step != "base_layer")
    for own in (path, f"{path}.".replace(*_RENAMED)[:-1]):
        try:
            return own, model.get_submodule(own)
        except AttributeError:
            continue
    return None


def _target_of(key: str, path: str, adapted: AdaptedModel) -> Layer:
    found = _find(adapted.model, path)
    if not found and (one_expert := expert_tensors.ONE_EXPERT.fullmatch(path)):
        found = _find(adapted.model, one_expert["experts"])
    if not found:
        raise ValueError(f"{key} matches nothing: the model has no {path}")
    path, module = found
    if module in adapted.targets:
        return adapted.targets[module]
    reason = "it is not among the targets given to attach"
    try:
        targets.layer_at(adapted.model, path, adapted.max_rank)
    except targets.Obstacle as obstacle:
        reason = str(obstacle)
    raise ValueError(f"{key} is for {path}, which is not adapted: {reason}")


def _matrix_values(layer: MatrixLayer, found: list[Parts], replaced: Values, config: Config) -> Values:
    if not found:
        return layer.values(None, None, None, replaced)
    if len(found) > 1:
        raise ValueError(
            f"{found[0].path} and {found[1].path} are one module, which takes one pair of A and B"
        )
    parts, lora = found[0], layer.lora
    # For a targeted parameter, the patterns see its name too.
    path = f"{parts.path}.weight"
    is_parameter = any(f".{path}".endswith(f".{name}") for name in config.target_parameters)
    path = path if is_parameter else parts.path
    rank = config.rank.at(path)
    keys.check_rank(parts.path, rank, lora.max_rank, lora.max_rank)

    def matrix(part: str, *shape: int) -> Tensor:
        return parts.take(part).checked(shape, lora.dtype, f"this model and the config's rank of {rank}")

    if is_parameter and isinstance(layer, (Conv1D, Embedding)):
        # PEFT adds BA to a parameter as it is stored, and these store in_features first.
        b, a = matrix(keys.A, rank, lora.out_features).T, matrix(keys.B, lora.in_features, rank).T
    else:
        names = (keys.EMBEDDING_A, keys.EMBEDDING_B) if isinstance(layer, Embedding) else (keys.A, keys.B)
        a, b = matrix(names[0], rank, lora.in_features), matrix(names[1], lora.out_features, rank)
    lora_weights = LoraWeights(a, b, config.scaling(path))

    def vector(part: str, field: str) -> Tensor:
        return parts.take(part, f"{field} is on").checked([lora.out_features], torch.float32)

    magnitude = vector(keys.MAGNITUDE, "use_dora") if config.use_dora else None
    return layer.values(
        lora_weights, magnitude, vector(keys.BIAS, "lora_bias") if config.lora_bias else None, replaced
    )


def _replacements(entries: Sequence[Entry], model: nn.Module) -> dict[_Place, _Replacement]:
    """The tensors that take the place of the model's own."""
    loaded: dict[_Place, _Replacement] = {}
    copies: dict[_Place, _Replacement] = {}
    owners: dict[Tensor, list[tuple[str, _Place]]] | None = None
    copied = {_place_of(entry, model)[1] for entry in entries if _COPY.search(entry.key)}
    for entry in entries:
        path, place, base = _place_of(entry, model)
        places, group = [(path, place)], copies
        is_wrapped = ".base_layer." in entry.key or _ORIGINAL in entry.key
        # PEFT loads these into the model, and so into all tied modules but those that it has copied.
        if is_wrapped or (place.name == "bias" and place not in copied):
            owners = _owners(model) if owners is None else owners
            places, group = owners.get(base, places), loaded
        for path, place in places:
            first = group.setdefault(place, _Replacement(entry, path)).entry
            if first is not entry and not _are_equal(entry, first.tensor):
                raise ValueError(f"{first.key} and {entry.key} differ, but are one tensor in this model")
    return loaded | copies


def _place_of(entry: Entry, model: nn.Module) -> tuple[str, _Place, Tensor]:
    key, tensor = entry
    plain = _COPY.sub("", key).replace(_ORIGINAL, ".")
    path, _, name = plain.removeprefix(keys.PREFIX).rpartition(".")
    found = _find(model, path)
    base = _own_tensors(found[1]).get(name) if found else None
    if found is None or base is None:
        raise ValueError(f"{key} matches nothing in the model")
    if tensor.shape != base.shape:
        raise ValueError(
            f"{key} is {list(tensor.shape)}, but the model's is {list(base.shape)}: "
            "the adapter is for another model, another number of labels, or a resized vocabulary"
        )
    return found[0], _Place(found[1], name), base


def _are_equal(entry: Entry, other: Tensor) -> bool:
    """In the other's dtype. A NaN is refused as such, since it would only look like a difference."""
    if not other.is_meta and torch.equal(entry.tensor.to(other.device, other.dtype), other):
        return True
    entry.checked(other.shape, other.dtype)
    return False


def _replaced_values(
    replacements: Mapping[_Place, _Replacement], adapted: AdaptedModel
) -> dict[Layer, Values]:
    """Of those that differ from the model's."""
    replaced: dict[nn.Module, tuple[Layer, Values]] = {}
    for (module, name), (entry, path) in replacements.items():
        if _are_equal(entry, getattr(module, name)):
            continue
        try:
            layer = replaced[module][0] if module in replaced else adapted.replaceable(path)
            if isinstance(layer, Experts) or (
                isinstance(layer, MatrixLayer) and name not in ("weight", "bias")
            ):
                raise targets.Obstacle(f"the pool keeps no copies of its {name}")
        except targets.Obstacle as obstacle:
            raise ValueError(
                f"{entry.key} differs from the model's, and {path} cannot be replaced: {obstacle}"
            ) from None
        replaced.setdefault(module, (layer, {}))[1][name] = entry.tensor.detach()
    return dict(replaced.values())


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def _owners(model: nn.Module) -> dict[Tensor, list[tuple[str, _Place]]]:
    """The innermost modules that hold each parameter. BERT's head holds its decoder's bias too."""
    owners: dict[Tensor, list[tuple[str, _Place]]] = defaultdict(list)
    for path, module in model.named_modules():
        if not any(module.children()):
            for name, parameter in module.named_parameters(recurse=False):
                owners[parameter].append((path, _Place(module, name)))
    return owners
