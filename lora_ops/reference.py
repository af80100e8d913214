"""The float64 oracle: the ops' equations, slot by slot. It shares no code with a back end.

It takes each row's slot rather than a routing, reads values on the host, and is slow.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from lora_ops.functional import Adapters


def _groups(slots: Tensor, adapters: Adapters) -> Iterator[tuple[int, int, Tensor]]:
    """The slot, its rank and its rows, for each adapter in the batch."""
    num_slots, capacity, _ = adapters.a[0].shape
    for slot in slots.unique().tolist():
        if 0 <= slot < num_slots:
            rank = capacity if adapters.ranks is None else min(int(adapters.ranks[slot]), capacity)
            if rank > 0:
                yield slot, rank, slots == slot


def shrink(x: Tensor, adapters: Adapters, slots: Tensor) -> Tensor:
    x = x.reshape(len(slots), x.shape[-1]).double()
    hidden = x.new_zeros(len(adapters.a), len(slots), adapters.a[0].shape[1])
    for slot, rank, rows in _groups(slots, adapters):
        scale = 1.0 if adapters.scaling is None else float(adapters.scaling[slot])
        for part, a in zip(hidden, adapters.a, strict=True):
            part[rows, :rank] = scale * (x[rows] @ a[slot, :rank].double().T)
    return hidden


def expand(hidden: Tensor, adapters: Adapters, slots: Tensor) -> Tensor:
    deltas = [hidden.new_zeros(len(slots), b.shape[1], dtype=torch.float64) for b in adapters.b]
    for slot, rank, rows in _groups(slots, adapters):
        for delta, part, b in zip(deltas, hidden, adapters.b, strict=True):
            delta[rows] = part[rows, :rank].double() @ b[slot, :, :rank].double().T
    return torch.cat(deltas, 1)


def delta(x: Tensor, adapters: Adapters, slots: Tensor) -> Tensor:
    """What the adapters add: [..., N]."""
    rows = expand(shrink(x, adapters, slots), adapters, slots)
    return rows.view(*x.shape[:-1], rows.shape[1])


def linear(
    x: Tensor, weight: Tensor, adapters: Adapters, slots: Tensor, bias: Tensor | None = None
) -> Tensor:
    y = x.double() @ weight.double().T + delta(x, adapters, slots)
    return y if bias is None else y + bias.double()
