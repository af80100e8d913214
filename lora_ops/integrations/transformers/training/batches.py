"""A model's inputs together with the adapter of each row or token, and one adapter's part of them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora_ops.integrations.transformers.training.collation import (
    BASE,
    COLUMN,
    EXAMPLE_IDS,
    NO_ADAPTER,
    AdapterIndex,
    Inputs,
    rows_in,
)
from lora_ops.pool.pool import Pool

IGNORED = -100  # as a label
_OFFSETS = "cu_seq_lens"  # starts the keys that hold where packed sequences begin


class AdapterBatch(NamedTuple):
    """A batch, with the ids that the collator added kept apart from the model's inputs."""

    inputs: dict[str, Any]
    adapter_ids: Tensor  # on the host: each row's [rows], or in a padding-free batch each token's [1, tokens]
    example_ids: Tensor  # likewise, each one's position among the batch's examples

    @classmethod
    def of(cls, collated: Inputs, index: AdapterIndex, is_training: bool) -> "AdapterBatch":
        """Takes apart what a data loader has yielded."""
        inputs = {key: value for key, value in collated.items() if key not in (COLUMN, EXAMPLE_IDS)}
        ids = collated.get(COLUMN)
        if ids is None:
            ids = torch.full((rows_in(inputs),), index.default_id())
        elif not isinstance(ids, Tensor):  # from a data loader that a subclass has made
            ids = torch.tensor([index.id_of(name, is_training) for name in ids])
        return cls(inputs, ids.cpu(), collated.get(EXAMPLE_IDS, torch.arange(len(ids))).cpu())

    @property
    def is_packed(self) -> bool:
        """Whether its examples share one row."""
        return self.adapter_ids.dim() > 1

    def adapters(self) -> list[int]:
        """Returns the ids of the adapters in the batch."""
        return [adapter_id for adapter_id in self.adapter_ids.unique().tolist() if adapter_id != NO_ADAPTER]

    def keeping(self, is_kept: Tensor) -> "AdapterBatch":
        """Returns the batch with no adapter on the other rows or tokens."""
        return self._replace(adapter_ids=torch.where(is_kept, self.adapter_ids, NO_ADAPTER))

    def without(self, dropped: Collection[int]) -> "AdapterBatch":
        """Returns the batch with no adapter in place of the `dropped` ones."""
        return self.keeping(~torch.isin(self.adapter_ids, self.adapter_ids.new_tensor(list(dropped))))

    def rows_of(self, adapter_id: int, rows_per_example: int) -> "AdapterBatch":
        """Returns one adapter's rows. Inputs that are neither by row nor by example stay whole."""
        rows = (self.adapter_ids == adapter_id).nonzero().flatten().tolist()
        size = len(self.adapter_ids)
        by_length = {size // rows_per_example: rows[: len(rows) // rows_per_example], size: rows}
        inputs = {
            key: _take(value, by_length[len(value)]) if _has_length(key, value, by_length) else value
            for key, value in self.inputs.items()
        }
        return AdapterBatch(inputs, self.adapter_ids[rows], self.example_ids[rows])

    def part(self, adapter_id: int, rows_per_example: int) -> "AdapterBatch":
        """Returns what the model should run on to give one adapter's loss.

        That is its rows or tokens, or where the inputs cannot be cut, all of them with only its labels.
        """
        is_chosen, rows = self.adapter_ids == adapter_id, len(self.adapter_ids)
        if is_chosen.all():
            return self._replace(inputs=dict(self.inputs))
        uncut = [
            key
            for key, value in self.inputs.items()
            if _is_batched(value) and not self._can_cut(key, value, rows_per_example)
        ]
        if not uncut:
            return (
                self._tokens(is_chosen[0]) if self.is_packed else self.rows_of(adapter_id, rows_per_example)
            )
        labels = {key: self.inputs[key] for key in ("labels", "shift_labels") if key in self.inputs}
        if not labels or not all(map(are_token_labels, labels.values())):
            raise ValueError(
                f"this loss is computed for one adapter at a time, and {uncut[0]} cannot "
                "be split by example. Give each batch one adapter"
            )
        masked = {
            key: value.where(is_chosen.view(rows, -1).to(value.device), IGNORED)
            for key, value in labels.items()
        }
        return self.keeping(is_chosen)._replace(inputs=self.inputs | masked)

    def _can_cut(self, key: str, value: Any, rows_per_example: int) -> bool:
        if self.is_packed:
            is_by_token = isinstance(value, Tensor) and value.shape[:2] == self.adapter_ids.shape
            return is_by_token or key.startswith(_OFFSETS)
        return _has_length(key, value, (len(self.adapter_ids), len(self.adapter_ids) // rows_per_example))

    def _tokens(self, is_chosen: Tensor) -> "AdapterBatch":
        """Returns a packed batch of the chosen tokens, which make up whole sequences."""

        def cut(key: str, value: Any) -> Any:
            if key.startswith(_OFFSETS):
                # TRL fills the offsets up with empty sequences at the end.
                starts = value[:-1].long().clamp(max=len(is_chosen) - 1)
                lengths = value.diff()[is_chosen.to(value.device)[starts]]
                return torch.cat([value[:1], lengths.cumsum(0).to(value.dtype)])
            return value[:, is_chosen] if _is_batched(value) else value

        inputs = {key: cut(key, value) for key, value in self.inputs.items()}
        return AdapterBatch(inputs, self.adapter_ids[:, is_chosen], self.example_ids[:, is_chosen])

    def still_describes(self, inputs: Inputs) -> bool:
        """Whether `inputs`, which a subclass may have changed, still has its rows where the ids say.

        Values may change, as in augmentation. A row has moved if it is now more like a row of another
        adapter than like what it was.
        """
        ids = self.adapter_ids
        changed = [
            (value, inputs[key])
            for key, value in self.inputs.items()
            if isinstance(value, Tensor) and value.dim() and isinstance(inputs.get(key), Tensor)
            if len(value) == len(ids) and inputs[key] is not value
        ]
        if not changed:
            return True
        if rows_in(inputs) != len(ids):
            return False
        if self.is_packed:
            positions = self.inputs.get("position_ids")
            return positions is None or positions.cpu().equal(inputs.get("position_ids", positions).cpu())
        is_other = ids[:, None] != ids
        if not is_other.any():
            return True
        matches = sum(
            (_matches(before, after) for before, after in changed), torch.zeros_like(is_other).long()
        )
        return not (is_other & (matches > matches.diagonal()[:, None])).any()


def name_of(names: Sequence[str], adapter_id: int) -> str | None:
    """Returns the pool's name for a position in `names`, or None for the base."""
    return None if adapter_id == NO_ADAPTER or names[adapter_id] == BASE else names[adapter_id]


def use_adapters(pool: Pool, names: Sequence[str], adapter_ids: Tensor) -> AbstractContextManager[None]:
    """Returns `pool.use` for the ids of a batch's rows or tokens, which are positions in `names`."""
    present = adapter_ids.unique()
    entries = {adapter_id: name_of(names, adapter_id) for adapter_id in present.tolist()}
    if len(set(entries.values())) == 1:
        return pool.use(next(iter(entries.values())))
    if adapter_ids.dim() == 1:
        return pool.use([entries[adapter_id] for adapter_id in adapter_ids.tolist()])
    return pool.use(list(entries.values()), index=torch.searchsorted(present, adapter_ids))


def are_token_labels(labels: object) -> bool:
    """Whether these are a class for each token, rather than for each row, or targets of a regression."""
    return isinstance(labels, Tensor) and labels.dim() == 2 and not labels.is_floating_point()


def _matches(before: Tensor, after: Tensor) -> Tensor:
    """Counts the elements that each row of `after` shares with each of `before`, as [rows, rows]."""
    if len(before) != len(after):
        return torch.tensor(0)
    old, new = before.reshape(len(before), -1).to(after.device, after.dtype), after.reshape(len(after), -1)
    width = min(old.shape[1], new.shape[1])
    if old.equal(new):
        return torch.tensor(0)
    # Padding may have been trimmed from either end.
    ends = ((old[:, :width], new[:, :width]), (old[:, -width:], new[:, -width:]))
    counts = [torch.stack([(rows == row).sum(1) for row in moved]) for rows, moved in ends]
    return torch.maximum(*counts).cpu()


def _is_batched(value: object) -> bool:
    return isinstance(value, (list, tuple, Mapping)) or (isinstance(value, Tensor) and value.dim() > 0)


def _has_length(key: str, value: Any, lengths: Collection[int]) -> bool:
    """Whether an input is a sequence of rows or examples, as many as one of `lengths`."""
    is_sequence = _is_batched(value) and not isinstance(value, Mapping) and not key.startswith(_OFFSETS)
    return is_sequence and len(value) in lengths


def _take(value: Any, positions: list[int]) -> Any:
    return value[positions] if isinstance(value, Tensor) else [value[position] for position in positions]
