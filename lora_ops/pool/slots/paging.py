"""The adapters by name. Each is kept outside the slots, and the most recently used are in them."""

import reprlib
from collections import OrderedDict
from collections.abc import Collection

from lora_ops.ops.arguments import require
from lora_ops.pool.slots.adapter import PackedAdapter
from lora_ops.pool.slots.memory import SlotMemory


class Pager:
    def __init__(self, memory: SlotMemory) -> None:
        self._memory = memory
        self.packed_adapters: dict[str, PackedAdapter] = {}
        self._slots: OrderedDict[str, int] = OrderedDict()  # the least recently used first

    def packed(self, name: str) -> PackedAdapter:
        require("an adapter's name", name, str, "a string")
        if name not in self.packed_adapters:
            raise ValueError(
                f"no adapter is named {name!r}; the pool has {reprlib.repr(list(self.packed_adapters))}"
            )
        return self.packed_adapters[name]

    def put(self, name: str, packed: PackedAdapter) -> None:
        """Add or replace an adapter. It takes its old slot or a free one, and never another's."""
        slot = self._slots.get(name, self._free_slot())
        if slot is not None:
            self._memory.write(slot, packed.upload())
            self._slots[name] = slot
        if name in self.packed_adapters:
            _count_users(self.packed_adapters[name], -1)
        self.packed_adapters[name] = packed
        _count_users(packed, 1)

    def remove(self, name: str) -> None:
        _count_users(self.packed(name), -1)
        del self.packed_adapters[name]
        self._slots.pop(name, None)
        self._memory.revision += 1

    def page_in(self, names: Collection[str], held: Collection[str]) -> dict[str, int]:
        """The slots of some distinct names. The `held` adapters keep theirs."""
        kept = {*names, *held}
        if len(kept) > self._memory.num_slots:
            others = len(kept) - len(names)
            raise ValueError(
                f"the batch needs {len(names)} adapters"
                + (f" and enclosing pool.use blocks hold {others} more" if others else "")
                + f", but num_slots is {self._memory.num_slots}: split the batch, or attach with more slots"
            )
        self.refresh(names)
        for name in names:
            if name not in self._slots:
                uploaded, slot = self.packed_adapters[name].upload(), self._free_slot()
                if slot is None:
                    slot = self._slots.pop(next(other for other in self._slots if other not in kept))
                self._memory.write(slot, uploaded)
                self._slots[name] = slot
            self._slots.move_to_end(name)
        return {name: self._slots[name] for name in names}

    def refresh(self, names: Collection[str] = ()) -> None:
        """Bring the slots up to date with the trained adapters' parameters.

        All that have changed are written now, so that the next `use` of a step leaves the slots alone. The
        named ones are written in any case, since a write through `.data` does not show.
        """
        for name, slot in self._slots.items():
            packed = self.packed_adapters[name]
            if packed.parameters and ((is_change := packed.has_changed()) or name in names):
                self._memory.write(slot, packed.upload(), is_change)

    def _free_slot(self) -> int | None:
        if len(self._slots) == self._memory.num_slots:
            return None
        return min(set(range(self._memory.num_slots)).difference(self._slots.values()))


def _count_users(packed: PackedAdapter, change: int) -> None:
    for buffer in packed.buffers:
        buffer.users += change
