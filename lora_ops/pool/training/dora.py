"""Trains DoRA's magnitudes. The slots hold a gain and a shift for each output, which are computed from them.

As in PEFT, the norms of W + sBA follow A and B, and count as constants in the backward pass. So the gain and
the shift are both linear in the magnitude.
"""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from lora_ops.pool.layers.base import AdaptedLayer, Values
from lora_ops.pool.layers.matrix import MAGNITUDE, MatrixLayer
from lora_ops.pool.store.adapter import Derived, Source
from lora_ops.pool.store.memory import SlotBuffer
from lora_ops.pool.training.shards import is_shard


def layers_of(adapter: Mapping[AdaptedLayer, Values]) -> list[MatrixLayer]:
    """Returns the layers in which an adapter has DoRA."""
    return [cast(MatrixLayer, layer) for layer, values in adapter.items() if MAGNITUDE in values]


def allow_dropout(adapter: Mapping[AdaptedLayer, Values], probability: float) -> None:
    """Prepares an adapter's layers for DoRA with dropout, if it has both."""
    layers = layers_of(adapter) if probability else []
    if narrow := [layer.path for layer in layers if layer.lacks_gradient]:
        raise ValueError(f"DoRA with dropout cannot be trained on the FP8 weight of {narrow[0]}")
    for layer in layers:
        # An embedding has no dropout, here as in PEFT.
        layer.has_dora_dropout = not layer.lora.is_table


def derived_sources(layer: MatrixLayer, magnitude: Source) -> dict[SlotBuffer, Source]:
    """Returns sources for a layer's gain and shift, which `Gains` fills, and which train the magnitude."""
    names = ("gain", "shift") if getattr(layer.module, "bias", None) is not None else ("gain",)
    zeros = magnitude.parameter.new_zeros(len(names), 2, len(magnitude.parameter))
    return {
        layer.buffers[name]: magnitude._replace(derived=Derived(*pair))
        for name, pair in zip(names, zeros, strict=True)
    }


class Gains:
    """Computes one adapter's gains and shifts anew from its parameters, whenever it is called."""

    def __init__(self, adapter: Mapping[AdaptedLayer, Values], sources: Mapping[SlotBuffer, Source]) -> None:
        self._sources = sources
        self._constants = {layer: _constants(layer, adapter[layer]) for layer in layers_of(adapter)}

    @torch.no_grad()
    def __call__(self) -> None:
        for layer, constants in self._constants.items():
            if any(map(is_shard, layer.module.parameters())):
                raise ValueError(f"DoRA cannot be trained under FSDP: its norms need all of {layer.path}")
            sources = {name: self._sources.get(buffer) for name, buffer in layer.buffers.items()}
            values = constants | {name: source.value() for name, source in sources.items() if source}
            with torch.autocast(layer.device.type, enabled=False):
                norms = layer.norms_of(values)
            gain = values[MAGNITUDE] / norms
            _fill(sources["gain"], gain, 1 / norms)
            if shift := sources["shift"]:
                bias = layer.module.bias.float()
                _fill(shift, bias - gain * bias + constants["bias_change"], -bias / norms)


def _constants(layer: MatrixLayer, values: Values) -> Values:
    """Returns what the norms and the shift need besides the parameters."""
    constants = {
        name: values[name].detach().clone() for name in ("scaling", "rank", "weight") if name in values
    }
    return constants | {"bias_change": layer.bias_change(values).to(layer.device)}


def _fill(source: Source | None, value: Tensor, slope: Tensor) -> None:
    assert source is not None
    assert source.derived is not None
    source.derived.value.copy_(value)
    source.derived.slope.copy_(slope)
