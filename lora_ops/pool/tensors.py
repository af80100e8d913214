"""Matches PEFT's tensors to the model's layers. Every tensor is used, equals the base's, or is refused."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.pool import expert_tensors, keys, targets
from lora_ops.pool.adapted import AdaptedModel
from lora_ops.pool.config import Config
from lora_ops.pool.keys import Entry, Parts
from lora_ops.pool.layers.base import Layer, Values
from lora_ops.pool.layers.embedding import Embedding
from lora_ops.pool.layers.experts import Experts
from lora_ops.pool.layers.low_rank import Factors
from lora_ops.pool.layers.matrix import MatrixLayer
from lora_ops.pool.layers.replaced import Replaced

# Transformers renames this in Mixtral's checkpoints, and older adapters have the old name.
_RENAMED = (".block_sparse_moe.", ".mlp.")


def match(tensors: Mapping[str, Any], config: Config, adapted: AdaptedModel) -> dict[Layer, Values]:
    """The checked values for each layer that the adapter touches. Nothing is written."""
    parts: dict[str, Parts] = {}
    lora: dict[Layer, list[Parts]] = defaultdict(list)
    replaced: dict[nn.Module, tuple[Layer, Values]] = {}
    for key, tensor in tensors.items():
        entry = keys.entry_of(key, tensor)
        if not (split := keys.split_lora_key(key)):
            _add_replacement(entry, adapted, replaced)
            continue
        path, part = split
        if path not in parts:
            parts[path] = Parts(path)
            lora[_target_of(key, path, adapted)].append(parts[path])
        parts[path].add(part, entry)
    if not lora:
        raise ValueError("there are no LoRA tensors")

    adapter: dict[Layer, Values] = {}
    own = dict(replaced.values())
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
            f"{found[0].path} and {found[1].path} are one module, which takes one set of factors"
        )
    parts, low_rank = found[0], layer.low_rank
    # For a targeted parameter, the patterns see its name too.
    path = f"{parts.path}.weight"
    if not any(f".{path}".endswith(f".{name}") for name in config.target_parameters):
        path = parts.path
    rank = config.rank.at(path)
    keys.check_rank(parts.path, rank, low_rank.max_rank, low_rank.max_rank)
    a, b = (keys.EMBEDDING_A, keys.EMBEDDING_B) if isinstance(layer, Embedding) else (keys.A, keys.B)
    reason = f"this model and the config's rank of {rank}"
    factors = Factors(
        parts.take(a).checked([rank, low_rank.inputs], low_rank.dtype, reason),
        parts.take(b).checked([low_rank.outputs, rank], low_rank.dtype, reason),
        config.scaling(path),
    )

    def vector(part: str, field: str) -> Tensor:
        return parts.take(part, f"{field} is on").checked([low_rank.outputs], torch.float32)

    magnitude = vector(keys.MAGNITUDE, "use_dora") if config.use_dora else None
    return layer.values(
        factors, magnitude, vector(keys.BIAS, "lora_bias") if config.lora_bias else None, replaced
    )


def _add_replacement(
    entry: Entry, adapted: AdaptedModel, replaced: dict[nn.Module, tuple[Layer, Values]]
) -> None:
    """For a tensor that takes the place of one of the model's own, if it differs."""
    key, tensor = entry
    path, _, name = key.removeprefix(keys.PREFIX).rpartition(".")
    found = _find(adapted.model, path)
    base = found and _own_tensors(found[1]).get(name)
    if found is None or base is None:
        raise ValueError(f"{key} matches nothing in the model")
    if tensor.shape != base.shape:
        raise ValueError(
            f"{key} is {list(tensor.shape)}, but the model's is {list(base.shape)}: "
            "the adapter is for another model, another number of labels, or a resized vocabulary"
        )
    if not base.is_meta and torch.equal(tensor.to(base.device, base.dtype), base):
        return
    owners = [(*found, name)]
    # PEFT copies the modules in `modules_to_save`, but loads these into the model, and so into all tied ones.
    if name == "bias" or ".base_layer." in key:
        owners = _owners_of(base, adapted.model) or owners
    for path, module, name in owners:
        try:
            layer = replaced[module][0] if module in replaced else adapted.replaceable(path)
            if isinstance(layer, Experts) or (
                isinstance(layer, MatrixLayer) and name not in ("weight", "bias")
            ):
                raise targets.Obstacle(f"the pool keeps no copies of its {name}")
        except targets.Obstacle as obstacle:
            raise ValueError(
                f"{key} differs from the model's, and {path} cannot be replaced: {obstacle}"
            ) from None
        replaced.setdefault(module, (layer, {}))[1][name] = entry.checked(base.shape, base.dtype)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def _owners_of(tensor: Tensor, model: nn.Module) -> list[tuple[str, nn.Module, str]]:
    """The innermost modules that hold it. BERT's head keeps a second reference to its decoder's bias."""
    return [
        (path, module, name)
        for path, module in model.named_modules()
        for name, parameter in module._parameters.items()
        if parameter is tensor and not any(module.children())
    ]
