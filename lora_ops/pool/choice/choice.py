"""The slots that a request's adapters are in, and what the layers read to give them gradients."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from lora_ops.pool.choice.request import Request
from lora_ops.pool.store.adapter import Page
from lora_ops.pool.store.memory import SlotBuffer


class Gathered(Protocol):
    """Copies of just one batch's slots, which carry gradients to the adapters' parameters."""

    count: int

    def places(self, slots: Tensor) -> Tensor:
        """Each slot's place among the copies, or -1."""

    def of(self, buffer: SlotBuffer) -> Tensor:
        """The copies of one buffer, `[count, ...]`."""


class Links(Protocol):
    """Ties the slots of one batch to the parameters of its adapters, for autograd."""

    @property
    def gathered(self) -> Gathered | None:
        """Takes the place of `aliases` outside graphs, where that saves work."""

    @property
    def nbytes(self) -> int:
        """The device memory that it holds now."""

    def aliases(self) -> Mapping[SlotBuffer, Tensor]:
        """An alias that needs gradients for each buffer in which any adapter is trained."""

    def release(self) -> None:
        """Lets go of all tensors and adapters. Whatever is read later is made again."""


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
    blends: Tensor | None = None  # on the host, for the entries that are no slots
    width: int = 0  # of its widest blend
    request: Request | None = None  # None where no block or argument chose it
    name_with_dropout: str | None = None  # one of its adapters that trains with dropout

    def has_the_table_of(self, other: "Choice") -> bool:
        return torch.equal(self.entries, other.entries) and self.blend_words() == other.blend_words()

    def blend_words(self) -> list[int]:
        return [] if self.blends is None else self.blends.flatten().tolist()

    @property
    def is_intact(self) -> bool:
        return all(page.is_intact for page in self.pages)
