"""Writes an adapter into the base model's weights."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lora_ops.pool.layers import token_rows
from lora_ops.pool.layers.base import REPLACED, Layer, Values
from lora_ops.pool.layers.embedding import Embedding
from lora_ops.pool.layers.experts import Experts
from lora_ops.pool.layers.linear import OwnForward
from lora_ops.pool.layers.lora_weights import LoraWeights
from lora_ops.pool.layers.matrix import MatrixLayer


class Update(NamedTuple):
    layer: Layer
    target: Tensor  # of the model
    # Computed when it is needed, since all of them together would be a second model.
    value: Callable[[], Tensor]


def plan(model: nn.Module, adapter: Mapping[Layer, Values]) -> list[Update]:
    """One checked update for each tensor that changes. Nothing is written."""
    by_address: dict[int, list[Update]] = defaultdict(list)
    for layer, values in adapter.items():
        for update in _updates(layer, values):
            if not update.value().to(update.target.dtype).isfinite().all():
                raise ValueError(f"{layer.path} would not be finite in {update.target.dtype}")
            by_address[update.target.data_ptr()].append(update)
    for path, module in model.named_modules():
        # Only the innermost modules: BERT's head holds its decoder's bias too.
        for parameter in () if any(module.children()) else module.parameters():
            if type(parameter) is nn.Parameter and (updates := by_address.get(parameter.data_ptr())):
                own = next((own for own in updates if own.layer.module is module), None)
                if own is not updates[0] and not _agree(updates[0], own.value() if own else parameter):
                    raise ValueError(
                        f"the weight of {updates[0].layer.path} is tied to that of {path}, and the adapter "
                        "changes them differently. Untie them before attach"
                    )
    return [updates[0] for updates in by_address.values()]


def write(updates: list[Update]) -> None:
    """Empties the list. If it is interrupted, another call goes on from there."""
    while updates:
        value = updates[-1].value()
        updates[-1] = updates[-1]._replace(value=value.detach)
        updates[-1].target.copy_(value)
        updates.pop()


def _agree(update: Update, other: Tensor) -> bool:
    value = update.value().float()
    return value.shape == other.shape and torch.allclose(value, other.to(value), rtol=1e-5, atol=1e-6)


def _updates(layer: Layer, values: Values) -> Iterator[Update]:
    module = layer.module
    is_quantised = isinstance(layer, OwnForward) or (isinstance(layer, Experts) and layer.is_quantised)
    if is_quantised or layer.has_foreign_forward:
        raise ValueError(f"{layer.path} is quantised or has a forward of its own: merge into the plain model")
    if isinstance(layer, Experts):
        for name, lora in layer.weights.items():
            if lora.rank_name in values:
                a, b, scaling = lora.weights(values)
                for expert, target in enumerate(layer.matrices(name).mT):
                    own = LoraWeights(a[expert], b[expert], scaling)
                    yield Update(layer, target, functools.partial(_plus_delta, target, own))
    elif isinstance(layer, MatrixLayer):
        if "weight" not in dict(module.named_parameters(recurse=False)):
            raise ValueError(f"the weight of {layer.path} is computed from others")
        yield Update(layer, module.weight, functools.partial(_weight, layer, values))
        if (bias := getattr(module, "bias", None)) is not None and "gain" in values:
            gain, shift = (values[name].to(bias.device) for name in ("gain", "shift"))
            yield Update(layer, bias, functools.partial(torch.addcmul, shift, gain, bias))
        elif bias is not None and "bias" in values:
            yield Update(layer, bias, values["bias"].detach)
        elif "shift" in values and values["shift"].any():
            raise ValueError(f"{layer.path} has no bias to take the adapter's")
    else:
        for name, target in module.state_dict().items():
            yield Update(layer, target, values[name].detach)


def _plus_delta(matrix: Tensor, lora_weights: LoraWeights) -> Tensor:
    a, b = (own.to(matrix.device, torch.float32) for own in lora_weights[:2])
    return torch.addmm(matrix.float(), b, a, alpha=lora_weights.scaling)


def _weight(layer: MatrixLayer, values: Values) -> Tensor:
    """In float32, and shaped as the module stores it."""
    weight = layer.module.weight.to(torch.float32, copy=True)
    matrix = layer.as_matrix(weight)
    by_token = weight if isinstance(layer, Embedding) else matrix
    if REPLACED in values:
        by_token.copy_(values["weight"])
    if token_rows.TOKEN_IDS in values:
        by_token[values[token_rows.TOKEN_IDS].to(weight.device)] = values[token_rows.ROWS].to(weight)
    if "rank" in values:
        own = layer.lora.weights(values)
        matrix.copy_(_plus_delta(matrix, own._replace(scaling=own.scaling / layer.output_scale)))
    if "gain" in values:
        matrix *= values["gain"].to(weight)[:, None]
    return weight
