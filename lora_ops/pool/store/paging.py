"""The adapters by name. Each is kept outside the slots, and the most recently used are in them."""

import reprlib
from collections import Counter, OrderedDict
from collections.abc import Collection, Set

from lora_ops.core.arguments import require
from lora_ops.pool.store.adapter import PackedAdapter, Page
from lora_ops.pool.store.memory import SlotBuffer, SlotMemory


class NoSlotError(ValueError):
    """Too many slots are held."""


class Pager:
    """Not locked: the scheduler does that. Wherever Ctrl-C stops a method, each intact page is whole."""

    def __init__(self, memory: SlotMemory) -> None:
        self.memory = memory
        self.packed_adapters: dict[str, PackedAdapter] = {}
        # The buffers that any adapter has a value for, paged out or not.
        self.used: frozenset[SlotBuffer] = frozenset()
        self._users: Counter[SlotBuffer] = Counter()
        # By slot: those of forgotten adapters first, and then the least recently used.
        self._pages: OrderedDict[int, Page] = OrderedDict()

    def packed(self, name: str) -> PackedAdapter:
        require("an adapter's name", name, str, "a string")
        if (packed := self.packed_adapters.get(name)) is None:
            raise ValueError(
                f"no adapter is named {name!r}; the pool has {reprlib.repr(list(self.packed_adapters))}"
            )
        return packed

    def put(self, name: str, packed: PackedAdapter, held: Set[Page], running: Set[Page]) -> None:
        """Add or replace an adapter. It takes a free slot or its old one, and never another's."""
        old = self.packed_adapters.get(name)
        self._users.update(packed.buffers)
        self.used = frozenset(self._users)
        slot = self._next_slot(held)
        if slot is not None and slot in self._pages and self._pages[slot].is_current:
            slot = None
        if slot is None and old and old.page and old.page.is_current and old.page not in running:
            slot = old.page.slot
        if slot is not None:
            self._write(slot, packed)
        self.packed_adapters[name] = packed
        if old:
            self._forget(old)

    def remove(self, name: str) -> None:
        packed = self.packed(name)
        del self.packed_adapters[name]
        self._forget(packed)
        if packed.page:
            packed.page.is_intact = False

    def page_in(
        self, packed_adapters: Collection[PackedAdapter], held: Set[Page], running: Set[Page]
    ) -> list[Page]:
        """The pages of distinct adapters. The `held` pages stay, and `running` ones are not written."""
        earlier = {packed.page for packed in packed_adapters}
        self.refresh(packed_adapters, running)
        resident = {
            packed: packed.page for packed in packed_adapters if packed.page and packed.page.is_current
        }
        kept = {*held, *resident.values()}
        if len(kept) + len(packed_adapters) - len(resident) > self.memory.num_slots:
            others = len(kept) - len(resident)
            raise NoSlotError(
                f"the batch needs {len(packed_adapters)} adapters"
                + (f" and enclosing or concurrent calls hold {others} more" if others else "")
                + f", but num_slots is {self.memory.num_slots}: split the batch, or attach with more slots"
            )
        pages = []
        for packed in packed_adapters:
            page = resident.get(packed)
            if page is None:
                slot = self._next_slot(kept)
                assert slot is not None
                kept.add(page := self._write(slot, packed))
            elif page in earlier and page not in running:
                self.rewrite(packed)
            self._pages.move_to_end(page.slot)
            pages.append(page)
        return pages

    def rewrite(self, packed: PackedAdapter) -> None:
        """Copies a paged-in adapter's parameters again, since a write through `.data` shows as no change."""
        if packed.parameters and packed.page is not None:
            self.memory.rewrite(packed.page.slot, packed.upload(only_trained=True))

    def refresh(self, packed_adapters: Collection[PackedAdapter], running: Set[Page]) -> None:
        """Bring these adapters' slots up to date with their parameters.

        So too all slots that a backward pass may read, or the next `use` of a step would spoil this one's.
        """
        read = [self._pages[slot].packed for slot in self.memory.differentiated_among(self._pages)]
        for packed in {*packed_adapters, *read}:
            if packed and packed.page and packed.page.is_current and packed.has_changed():
                if packed.page in running:
                    self._release(packed.page)
                else:
                    self._write(packed.page.slot, packed, only_trained=not packed.is_page_stale)

    def _next_slot(self, kept: Set[Page]) -> int | None:
        if len(self._pages) < self.memory.num_slots:
            return len(self._pages)
        return next((slot for slot, page in self._pages.items() if page not in kept), None)

    def _write(self, slot: int, packed: PackedAdapter, only_trained: bool = False) -> Page:
        """`only_trained` is for a slot that has the adapter's other values already."""
        uploaded, version = packed.upload(only_trained), packed.version()
        if (evicted := self._pages.get(slot)) is not None:
            self._release(evicted)
            evicted.is_intact = False
        self.memory.write(slot, uploaded, only_trained)
        self._pages[slot] = page = Page(slot, packed, packed.source, version, bool(packed.parameters))
        self._pages.move_to_end(slot)
        packed.page, packed.is_page_stale = page, False
        return page

    def _release(self, page: Page) -> None:
        """Its slot is the next to be taken, once no call reads it."""
        page.packed = None
        self._pages.move_to_end(page.slot, last=False)

    def _forget(self, packed: PackedAdapter) -> None:
        if packed.page and packed.page.is_current:
            self._release(packed.page)
        self._users = self._users - Counter(packed.buffers)
        self.used = frozenset(self._users)
