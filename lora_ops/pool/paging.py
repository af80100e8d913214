"""The adapters by name: all of them in host memory, and the most recently used in the slots too."""

import reprlib
from collections import OrderedDict
from collections.abc import Collection

from lora_ops.pool.bank import Bank, Image


class Pager:
    def __init__(self, bank: Bank) -> None:
        self._bank = bank
        self._images: dict[str, Image] = {}
        self._slots: OrderedDict[str, int] = OrderedDict()  # the least recently used first

    @property
    def nbytes(self) -> int:
        return sum(image.nbytes for image in self._images.values())

    def require(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"an adapter's name must be a string, got {type(name).__name__}")
        if name not in self._images:
            raise ValueError(f"no adapter is named {name!r}; the pool has {reprlib.repr(list(self._images))}")

    def put(self, name: str, image: Image) -> None:
        """Add or replace an adapter. It takes its old slot or a free one, and never another's."""
        slot = self._slots.get(name, self._free_slot())
        if slot is not None:
            self._bank.write(slot, self._bank.upload(image))
            self._slots[name] = slot
        if name in self._images:
            _count_users(self._images[name], -1)
        self._images[name] = image
        _count_users(image, 1)

    def remove(self, name: str) -> None:
        _count_users(self._images.pop(name), -1)
        self._slots.pop(name, None)

    def page_in(self, names: Collection[str], held: Collection[str]) -> dict[str, int]:
        """The slots of some distinct names. The `held` adapters keep theirs."""
        kept = {*names, *held}
        if len(kept) > self._bank.num_slots:
            others = len(kept) - len(names)
            raise ValueError(
                f"the batch needs {len(names)} adapters"
                + (f" and enclosing pool.use blocks hold {others} more" if others else "")
                + f", but num_slots is {self._bank.num_slots}: split the batch, or attach with more slots"
            )
        for name in names:
            if name not in self._slots:
                uploaded, slot = self._bank.upload(self._images[name]), self._free_slot()
                if slot is None:
                    slot = self._slots.pop(next(other for other in self._slots if other not in kept))
                self._bank.write(slot, uploaded)
                self._slots[name] = slot
            self._slots.move_to_end(name)
        return {name: self._slots[name] for name in names}

    def _free_slot(self) -> int | None:
        if len(self._slots) == self._bank.num_slots:
            return None
        return min(set(range(self._bank.num_slots)).difference(self._slots.values()))


def _count_users(image: Image, change: int) -> None:
    for cell in image.cells:
        cell.users += change
