"""The adapters that a caller asks for, by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lora_ops.core.arguments import require
from lora_ops.pool.choice import blends
from lora_ops.pool.choice.blends import Blend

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
        distinct = _blends_among(entries)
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

    def check_inputs(self, count: int, caller: str) -> None:
        """Raises unless it has an entry for each of the inputs of a caller that makes the batches itself."""
        if self.index is not None:
            raise ValueError(f"{caller} makes its own batches, so it cannot follow an index")
        if not self.is_single and len(self.names) != count:
            raise ValueError(
                f"the pool got {len(self.names)} names, but {caller} got {count} inputs. "
                "Give one entry for each input, or a single name"
            )

    def take(self, positions: Sequence[int]) -> "Request":
        """The request for a batch of the entries at these positions. A single name stays as it is."""
        if self.is_single:
            return self
        names = tuple(self.names[position] for position in positions)
        return Request(names, False, None, _blends_among(names))

    def simplified(self) -> "Request":
        """A list whose entries are all equal becomes that one entry, which serves a batch of any size."""
        is_uniform = self.index is None and len(set(self.names)) == 1
        return Request(self.names[:1], True, None, self.blends) if is_uniform else self

    def scaled(self, factor: float) -> "Request":
        """The same request with every strength multiplied, where a plain name has the strength 1."""
        entries = [((entry, 1.0),) if isinstance(entry, str) else entry for entry in self.names]
        names = tuple(
            entry and blends.checked({name: strength * factor for name, strength in entry})
            for entry in entries
        )
        return Request(names, self.is_single, self.index, _blends_among(names))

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


def _blends_among(entries: Sequence[str | Blend | None]) -> tuple[Blend, ...]:
    return tuple(entry for entry in dict.fromkeys(entries) if isinstance(entry, tuple))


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
