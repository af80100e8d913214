"""The adapters that a caller asks for, and the slots that they come to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lora_ops.ops.arguments import require
from lora_ops.pool.slots import blends
from lora_ops.pool.slots.blends import Blend
from lora_ops.pool.slots.memory import Page, SlotBuffer
from lora_ops.pool.training.gradients import Gathered, Links

NO_ADAPTER = -1
MAX_SEQUENCES = 1 << 16
MAX_TOKENS = 1 << 20
# PEFT's name for no adapter, in `adapter_names`.
_BASE = "__base__"

Entry = str | Mapping[str, float] | None
Names = Entry | Sequence[Entry]


@dataclass(frozen=True, eq=False)
class Request:
    """The checked arguments of one `use`."""

    names: tuple[str | Blend | None, ...]
    is_single: bool  # one name, for a batch of any size
    index: Tensor | None = None  # int64 on the host
    blends: tuple[Blend, ...] = ()  # the distinct ones

    @classmethod
    def of(cls, names: Names, index: Tensor | None = None) -> "Request":
        is_single = names is None or isinstance(names, (str, Mapping))
        given: Any = [names] if is_single else names
        require("names", given, Sequence, "a name, None, a dict of strengths or a list of those")
        if not 1 <= len(given) <= MAX_SEQUENCES:
            raise ValueError(f"names must have 1 to {MAX_SEQUENCES} entries, got {len(given)}")
        entries = tuple(map(_checked_entry, given))
        distinct = tuple(entry for entry in dict.fromkeys(entries) if isinstance(entry, tuple))
        if len(distinct) > blends.MAX_BLENDS:
            raise ValueError(f"names may have {blends.MAX_BLENDS} different blends, got {len(distinct)}")
        if index is None:
            return cls(entries, is_single, None, distinct)
        return cls(entries, False, _checked_index(index, len(entries)), distinct)

    @classmethod
    def of_adapter_names(cls, names: Any) -> "Request":
        expected = "a list with a name, None or a dict of strengths for each sequence"
        require("adapter_names", names, (list, tuple), expected)
        return cls.of([None if isinstance(name, str) and name == _BASE else name for name in names])

    def blended_names(self) -> list[str]:
        return list(dict.fromkeys(name for blend in self.blends for name, _ in blend))

    def distinct_names(self) -> list[str]:
        return [name for name in dict.fromkeys([*self.names, *self.blended_names()]) if isinstance(name, str)]

    @property
    def width(self) -> int:
        """The most adapters in a blend, or 0 without one."""
        return max(map(len, self.blends), default=0)

    def entries(self, slots: Mapping[str, int]) -> Tensor:
        """As `Choice` has them."""
        numbers = {blend: blends.FIRST - place for place, blend in enumerate(self.blends)}
        by_entry: dict[Any, int] = {None: NO_ADAPTER, **slots, **numbers}
        by_name = [by_entry[name] for name in self.names]
        if self.index is None:
            return torch.tensor(by_name, dtype=torch.int32, device="cpu")[:, None]
        return torch.tensor([*by_name, NO_ADAPTER], dtype=torch.int32, device="cpu")[self.index]


def _checked_entry(entry: Any) -> str | Blend | None:
    if entry is None or isinstance(entry, str):
        return entry
    require("an adapter's name", entry, Mapping, "a string, or a dict of strengths")
    return blends.checked(entry) or None


def _checked_index(index: Tensor, names: int) -> Tensor:
    require("index", index, Tensor, "a tensor")
    if index.dtype not in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
        raise TypeError(f"index must hold integers, got {index.dtype}")
    if index.dim() != 2 or not 1 <= index.numel() <= MAX_TOKENS:
        raise ValueError(
            f"index must be [batch, tokens], with 1 to {MAX_TOKENS} elements, got {list(index.shape)}"
        )
    index = index.to("cpu", torch.int64, copy=True)
    least, most = map(int, index.aminmax())
    if least < -1 or most >= names:
        raise ValueError(
            f"index must be from -1 to {names - 1}, for {names} names, got {least if least < -1 else most}"
        )
    return index


_BARE_ENTRIES = Request.of(None).entries({})


@dataclass(frozen=True, eq=False)
class Choice:
    """The slots of a request. Whatever is loaded later, a call that runs with it computes the same."""

    # int32 on the host: [sequences, 1], or with an index [sequences, tokens]
    entries: Tensor = _BARE_ENTRIES
    is_single: bool = True
    is_uniform: bool = True  # all entries are equal
    has_index: bool = False
    repeats: int = 1  # `generate` may turn each entry's sequence into this many
    pages: tuple[Page, ...] = ()
    used: frozenset[SlotBuffer] = frozenset()  # by any adapter of the pool
    paths: Mapping[str, None] = field(default_factory=dict)  # of the layers that its own adapters change
    links: Links | None = None  # if any adapter of the pool is trained
    gathered: Gathered | None = None  # takes the place of the links outside graphs
    blends: Tensor | None = None  # on the host, for the entries that are no slots
    width: int = 0  # of its widest blend
    name_with_dropout: str | None = None  # one of its adapters that trains with dropout

    def has_the_table_of(self, other: "Choice") -> bool:
        return torch.equal(self.entries, other.entries) and self.blend_words() == other.blend_words()

    def blend_words(self) -> list[int]:
        return [] if self.blends is None else self.blends.flatten().tolist()

    @property
    def is_intact(self) -> bool:
        return all(page.is_intact for page in self.pages)
