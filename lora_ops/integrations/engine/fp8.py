"""Finds the FP8 weight of an engine's layer, and its scale, by what they are and not by the layer's class."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora_ops.integrations.engine.check import Unsupported
from lora_ops.integrations.engine.hardware import require_hopper

# Rounding x and the experts' activations to FP8 under other scales than the engine's changes this much.
EXPERTS_TOLERANCE = 0.25


class Fp8Layout(NamedTuple):
    """Where a layer keeps a weight. A reload may replace the tensors, so each call looks them up."""

    name: str
    scale_name: str
    is_transposed: bool  # the layer holds it as a view [K, N]

    def weight_and_scale(self, layer: Any) -> tuple[Tensor, Tensor]:
        """Returns both as `linear` and `moe` take them."""
        weight, scale = getattr(layer, self.name), getattr(layer, self.scale_name)
        if not self.is_transposed:
            return weight, scale
        return weight.mT, scale.mT if scale.shape == (1, weight.shape[-1]) else scale


def is_fp8(layer: Any, name: str = "weight") -> bool:
    return getattr(getattr(layer, name, None), "dtype", None) == torch.float8_e4m3fn


def layout_of(layer: Any, name: str = "weight") -> Fp8Layout:
    """Guesses the layout of an FP8 weight from its strides. Only the check at start-up can confirm it."""
    weight = getattr(layer, name)
    require_hopper(weight.device, "FP8")
    for scale_name in (f"{name}_scale_inv", f"{name}_scale"):
        if getattr(layer, scale_name, None) is not None:
            return Fp8Layout(name, scale_name, is_transposed=weight.stride(-1) != 1)
    raise Unsupported("an FP8 weight with no scale beside it")
