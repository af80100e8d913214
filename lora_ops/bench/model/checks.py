"""Checks the pool's logits against the base's and PEFT's, before any timing."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from lora_ops.measure.accuracy import WrongRowError

_LEAST_CHANGE = 0.1
# As shares of what the adapter changes. In 16 bits, roundings add up over the layers and flip some
# choices of experts. Another adapter's logits, or the base's, are off by 1 or more.
_MOST_ERROR_IN_32_BITS = 1e-3
_MOST_ERROR_IN_16_BITS = 0.5


def _distances(first: Tensor, second: Tensor, names: Sequence[str], chosen: Collection[str]) -> Tensor:
    """Returns the distance between two sets of logits, over the sequences of each chosen adapter."""
    squares = (first.float() - second.float()).square().sum(1).cpu()
    return torch.stack([squares[[name == adapter for name in names]].sum().sqrt() for adapter in chosen])


def checked_change(ours: Tensor, base: Tensor, names: Sequence[str]) -> float:
    """The least that an adapter changes the logits, as a share of their norm."""
    every = dict.fromkeys(names)
    sizes = _distances(base, torch.zeros_like(base), names, every)
    change = float((_distances(ours, base, names, every) / sizes).min())
    if not change >= _LEAST_CHANGE:
        raise WrongRowError(f"lora-ops: an adapter changes the logits by {change:.2g} of their norm")
    return change


def checked_error(
    ours: Tensor, base: Tensor, peft: Tensor, names: Sequence[str], chosen: Collection[str]
) -> float:
    """The most that a chosen adapter's logits are off PEFT's, as a share of what that adapter changes."""
    error = float((_distances(ours, peft, names, chosen) / _distances(peft, base, names, chosen)).max())
    if not error <= (_MOST_ERROR_IN_32_BITS if ours.dtype == torch.float32 else _MOST_ERROR_IN_16_BITS):
        raise WrongRowError(f"lora-ops: the logits are off PEFT's by {error:.2g} of an adapter's change")
    return error
