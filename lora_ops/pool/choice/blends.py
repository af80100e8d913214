"""Strengths and blends. An entry below -1 is no slot: blend k is the entry `FIRST - k`."""

from collections.abc import Mapping, Sequence
from numbers import Rational, Real
from typing import Any

import torch
from torch import Tensor

from fake_impls.checks import MAX_BLEND
from lora_ops.core.arguments import require

FIRST = -2
MAX_BLENDS = 1 << 12
# For each blend, its slots and then the bits of its strengths.
SHAPE = MAX_BLENDS, 2, MAX_BLEND

_LARGEST = torch.finfo(torch.float32).max

Blend = tuple[tuple[str, float], ...]


def checked(strengths: Mapping[Any, Any]) -> Blend:
    """In the order of the names, so that equal dicts give the same bits."""
    if len(strengths) > MAX_BLEND:
        raise ValueError(f"a blend has at most {MAX_BLEND} adapters, got {len(strengths)}")
    for name, strength in strengths.items():
        require("a name in a blend", name, str, "a string")
        if isinstance(strength, bool) or not isinstance(strength, Real):
            raise TypeError(f"the strength of {name!r} must be a number, got {type(strength).__name__}")
        # NumPy would compare a float16 in float16, and a huge int has no float.
        value: Any = strength if isinstance(strength, Rational) else float(strength)
        if not -_LARGEST <= value <= _LARGEST:
            raise ValueError(f"the strength of {name!r} must be finite in float32, got {strength!r:.40}")
    return tuple(sorted((name, float(strength)) for name, strength in strengths.items()))


def table_of(blends: Sequence[Blend], slots: Mapping[str, int]) -> Tensor:
    """The first rows of `SHAPE`, on the host."""
    padded = [
        [(slots[name], strength) for name, strength in blend] + [(-1, 0)] * (MAX_BLEND - len(blend))
        for blend in blends
    ]
    members, strengths = torch.tensor(padded, dtype=torch.float32, device="cpu").unbind(2)
    return torch.stack([members.int(), strengths.view(torch.int32)], 1)


def members(entries: Tensor, table: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The slots and the weights of each entry, as [entries, width]. A plain entry is a blend of one."""
    # With a slice, a symbolic width would recompile when it fills the table.
    places, is_blend = torch.arange(width, device=entries.device), entries[:, None] <= FIRST
    found = table[(FIRST - entries).clamp(min=0)].index_select(2, places)
    # With `F.pad`, Inductor 2.11 writes C++ that does not compile for a width of 8.
    alone = torch.where(places == 0, entries[:, None], -1)
    return (
        torch.where(is_blend, found[:, 0], alone),
        torch.where(is_blend, found[:, 1].view(torch.float32), 1),
    )
