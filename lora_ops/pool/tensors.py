"""Matches PEFT's tensors to the model's layers. Every tensor is used, equals the base's, or is refused."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.pool.config import Config
from lora_ops.pool.layer import AdaptedLinear, Factors
from lora_ops.pool.targets import obstacle

_PREFIX = "base_model.model."
_LORA_KEY = re.compile(re.escape(_PREFIX) + r"(?P<path>.+)\.(?P<part>lora_.+)")
_PARTS = ("lora_A.weight", "lora_B.weight")


def match(
    tensors: Mapping[str, Any],
    config: Config,
    model: nn.Module,
    layers: Mapping[str, AdaptedLinear],
    source: str,
) -> dict[str, Factors]:
    """The checked factors for each layer that the adapter touches. `source` names it in errors."""
    try:
        paths = [_layer_of(key, tensor, model, layers) for key, tensor in tensors.items()]
        factors = {path: _factors(tensors, config, layers[path]) for path in dict.fromkeys(paths) if path}
        if not factors:
            raise ValueError("there are no LoRA tensors")
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    return factors


def _layer_of(key: str, tensor: object, model: nn.Module, layers: Mapping[str, AdaptedLinear]) -> str | None:
    """The path of the layer that a tensor adapts, or None for a copy of one of the model's own."""
    if not isinstance(key, str):
        raise ValueError(f"keys must be strings, got {key!r}")
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{key} must be a tensor, got {type(tensor).__name__}")
    if tensor.is_meta or tensor.layout != torch.strided or not tensor.is_floating_point():
        came = f"{tensor.dtype}, {tensor.layout}, on {tensor.device}"
        raise ValueError(f"{key} must hold dense floating-point values, got {came}")
    found = _LORA_KEY.fullmatch(key)
    if not found:
        _check_copy_of_base(key, tensor, model)
        return None
    path = found["path"]
    if path not in layers:
        try:
            model.get_submodule(path)
        except AttributeError:
            raise ValueError(f"{key} matches nothing: the model has no {path}") from None
        reason = obstacle(model, path) or "it is not among the targets given to attach"
        raise ValueError(f"{key} is for {path}, which is not adapted: {reason}")
    if found["part"] not in _PARTS:
        raise ValueError(f"{key} is not supported: a layer takes only {' and '.join(_PARTS)}")
    return path


def _check_copy_of_base(key: str, tensor: Tensor, model: nn.Module) -> None:
    """PEFT saves the base weight of a targeted head along with its factors."""
    try:
        base = model.get_parameter(key.removeprefix(_PREFIX).replace(".base_layer.", "."))
    except AttributeError:
        raise ValueError(f"{key} matches nothing in the model") from None
    if tensor.shape != base.shape:
        raise ValueError(
            f"{key} is {list(tensor.shape)}, but the model's is {list(base.shape)}: "
            "the adapter is for another model, or for a resized vocabulary"
        )
    if base.is_meta or not torch.equal(tensor.to(base), base):
        raise ValueError(f"{key} differs from the model's, and replacing base weights is not supported")


def _factors(tensors: Mapping[str, Tensor], config: Config, layer: AdaptedLinear) -> Factors:
    path, rank = layer.path, config.rank.at(layer.path)
    if rank > layer.max_rank:
        raise ValueError(f"{path} has rank {rank}, above the pool's max_rank of {layer.max_rank}")
    outputs, inputs = layer.base.weight.shape
    pair = []
    for part, shape in zip(_PARTS, ([rank, inputs], [outputs, rank]), strict=True):
        key = f"{_PREFIX}{path}.{part}"
        if key not in tensors:
            raise ValueError(f"{key} is missing, though the layer's other factor is there")
        if list(tensors[key].shape) != shape:
            raise ValueError(
                f"{key} must be {shape} for this model and the config's rank of {rank}, "
                f"got {list(tensors[key].shape)}"
            )
        factor = tensors[key].detach().to(layer.a.dtype)
        if not factor.isfinite().all():
            raise ValueError(f"{key} has values that are not finite in {factor.dtype}")
        pair.append(factor)
    return Factors(pair[0], pair[1], config.scaling(path))
