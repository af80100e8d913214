"""Writes an adapter into the base model's weights."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lora_ops.pool.layers.base import AdaptedLayer, Update, Values


def plan(model: nn.Module, adapter: Mapping[AdaptedLayer, Values]) -> list[Update]:
    """One checked update for each tensor that changes. Nothing is written."""
    by_address: dict[int, list[Update]] = defaultdict(list)
    for layer, values in adapter.items():
        for update in layer.updates(values):
            if not update.value().to(update.target.dtype).isfinite().all():
                raise ValueError(f"{layer.path} would not be finite in {update.target.dtype}")
            by_address[update.target.data_ptr()].append(update)
    for path, module in model.named_modules():
        # Only the innermost modules: BERT's head holds its decoder's bias too.
        for parameter in () if any(module.children()) else module.parameters():
            if type(parameter) is nn.Parameter and (updates := by_address.get(parameter.data_ptr())):
                its = next((update for update in updates if update.layer.module is module), None)
                if its is not updates[0] and not _agree(updates[0], its.value() if its else parameter):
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
