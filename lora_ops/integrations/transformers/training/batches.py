"""Carries the data's `adapter` column through a collator, as numbers for a batch's rows or tokens."""

import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora_ops.pool.pool import Pool

COLUMN = "adapter"
# In a batch whose examples share a row: each token's example.
EXAMPLES = "adapter_examples"
NO_ADAPTER = -1  # the base alone, and no part of any loss
BASE = "__base__"  # as in PEFT. Evaluation numbers it like an adapter, to find its loss.
IGNORED = -100  # as a label

Inputs = Mapping[str, Any]


class Numbering(NamedTuple):
    names: Sequence[str]
    trainable: Sequence[str]

    def of(self, name: object, is_training: bool) -> int:
        if name is None or name == BASE:
            return NO_ADAPTER if is_training else self.names.index(BASE)
        if not isinstance(name, str) or name not in self.names:
            raise ValueError(
                f"the data's {COLUMN} column has {reprlib.repr(name)}, but the pool's adapters are "
                f"{reprlib.repr([own for own in self.names if own != BASE])}"
            )
        if is_training and name not in self.trainable:
            raise ValueError(f"the training data names {name!r}: call pool.parameters({name!r}) to train it")
        return self.names.index(name)

    def only(self, data: str = "the data") -> int:
        if len(self.trainable) != 1:
            raise ValueError(
                f"{data} has no {COLUMN} column, so the pool must have one trainable adapter, "
                f"but it has {reprlib.repr(list(self.trainable))}"
            )
        return self.names.index(self.trainable[0])


def names_in(dataset: Any) -> Iterable[object]:
    """As far as they can be read without loading the examples."""
    if hasattr(dataset, "unique") and COLUMN in dataset.column_names:
        return dataset.unique(COLUMN)
    if isinstance(dataset, Sequence):
        return [own[COLUMN] for own in dataset if isinstance(own, Mapping) and COLUMN in own]
    return []


def lacks_column(dataset: Any) -> bool:
    """Whether that is known without loading the examples. A transform may add the column."""
    if hasattr(dataset, "unique"):
        return COLUMN not in dataset.column_names and dataset.format["type"] != "custom"
    return isinstance(dataset, Sequence) and not names_in(dataset)


def rows_in(inputs: Inputs) -> int:
    for value in (inputs.get("input_ids"), inputs.get("labels"), *inputs.values()):
        if isinstance(value, Tensor) and value.dim():
            return len(value)
    raise ValueError(f"the batch has no tensor with a row for each example, only {list(inputs)}")


class Collator(NamedTuple):
    """Around any other, which never sees the column."""

    inner: Callable[[list[Any]], Any]
    numbering: Numbering
    is_training: bool

    def __call__(self, examples: list[Any]) -> dict[str, Any]:
        has_column = [isinstance(own, Mapping) and COLUMN in own for own in examples]
        if not any(has_column):
            return self.inner(examples)
        if not all(has_column):
            raise ValueError(f"some examples have no {COLUMN}: give None for those that use the base alone")
        numbers = torch.tensor([self.numbering.of(own[COLUMN], self.is_training) for own in examples])
        batch = dict(self.inner([{key: own[key] for key in own if key != COLUMN} for own in examples]))
        rows = rows_in(batch)
        if rows == len(examples):
            return batch | {COLUMN: numbers}
        if (places := _examples_of_tokens(examples, batch)) is not None:
            return batch | {COLUMN: torch.where(places < 0, NO_ADAPTER, numbers[places]), EXAMPLES: places}
        if (numbers == numbers[0]).all():
            return batch | {COLUMN: numbers[:1].repeat(rows)}
        raise ValueError(
            f"the collator made {rows} rows of {len(examples)} examples, so their adapters cannot be told. "
            "It must give each a row, or join them in one row with position_ids"
        )


def _examples_of_tokens(examples: Sequence[Inputs], batch: Inputs) -> Tensor | None:
    """[1, tokens] for a padding-free batch, with -1 for padding at its end."""
    positions = batch.get("position_ids")
    if positions is None or positions.shape[:-1] != (1,) or "input_ids" not in examples[0]:
        return None
    lengths = torch.tensor([len(own["input_ids"]) for own in examples])
    places = torch.arange(len(examples)).repeat_interleave(lengths)
    padding = positions.shape[1] - len(places)
    if padding < 0 or (positions[0, : len(places)].diff() == 1)[places.diff() != 0].any():
        return None
    return torch.nn.functional.pad(places, (0, padding), value=-1)[None]


class Batch(NamedTuple):
    inputs: dict[str, Any]  # the model's
    numbers: Tensor  # on the host: each row's adapter [rows], or each token's [1, tokens]
    examples: Tensor  # likewise, each one's place among the batch's examples

    @classmethod
    def of(cls, inputs: Inputs, numbering: Numbering, is_training: bool) -> "Batch":
        rest = {key: value for key, value in inputs.items() if key not in (COLUMN, EXAMPLES)}
        numbers = inputs.get(COLUMN)
        if numbers is None:
            numbers = torch.full((rows_in(rest),), numbering.only())
        elif not isinstance(numbers, Tensor):  # from a data loader that a subclass has made
            numbers = torch.tensor([numbering.of(name, is_training) for name in numbers])
        return cls(rest, numbers.cpu(), inputs.get(EXAMPLES, torch.arange(len(numbers))).cpu())

    def adapters(self) -> list[int]:
        return [number for number in self.numbers.unique().tolist() if number != NO_ADAPTER]

    def keeping(self, is_kept: Tensor) -> "Batch":
        """The other rows or tokens use the base alone."""
        return self._replace(numbers=torch.where(is_kept, self.numbers, NO_ADAPTER))

    def without(self, numbers: Collection[int]) -> "Batch":
        return self.keeping(~torch.isin(self.numbers, self.numbers.new_tensor(list(numbers))))

    def use(self, pool: Pool, names: Sequence[str]) -> AbstractContextManager[None]:
        adapters, numbers = self.adapters(), self.numbers.flatten().tolist()
        entries = {own: None if names[own] == BASE else names[own] for own in adapters}
        if len(set(numbers)) == 1:
            return pool.use(entries.get(numbers[0]))
        if self.numbers.dim() == 1:
            return pool.use([entries.get(number) for number in numbers])
        index = torch.searchsorted(torch.tensor([NO_ADAPTER, *adapters]), self.numbers) - 1
        return pool.use(list(entries.values()), index=index)

    def part(self, number: int) -> "Batch":
        """One adapter's rows, or where the inputs cannot be cut, all rows with only its labels."""
        is_own, rows = self.numbers == number, len(self.numbers)
        if is_own.all():
            return self._replace(inputs=dict(self.inputs))
        whole = [key for key, value in self.inputs.items() if not _can_cut(key, value, rows)]
        if is_own.dim() == 1 and not whole:
            chosen = is_own.nonzero().flatten().tolist()
            inputs = {key: _cut(value, chosen) for key, value in self.inputs.items()}
            return Batch(inputs, self.numbers[chosen], self.examples[chosen])
        labels = {key: self.inputs[key] for key in ("labels", "shift_labels") if key in self.inputs}
        if not labels or not all(map(are_token_labels, labels.values())):
            raise ValueError(
                f"this loss is computed for one adapter at a time, and {(whole or ['the batch'])[0]} cannot "
                "be split by example. Give each batch one adapter"
            )
        masked = {
            key: own.where(is_own.view(rows, -1).to(own.device), IGNORED) for key, own in labels.items()
        }
        return self.keeping(is_own)._replace(inputs=self.inputs | masked)


def are_token_labels(labels: object) -> bool:
    return isinstance(labels, Tensor) and labels.dim() == 2 and not labels.is_floating_point()


def _is_batched(value: object) -> bool:
    return isinstance(value, (list, tuple, Mapping)) or (isinstance(value, Tensor) and value.dim() > 0)


def _can_cut(key: str, value: Any, rows: int) -> bool:
    is_by_row = not isinstance(value, Mapping) and not key.startswith("cu_seq_lens")
    return not _is_batched(value) or (is_by_row and len(value) == rows)


def _cut(value: Any, rows: list[int]) -> Any:
    if not _is_batched(value):
        return value
    return value[rows] if isinstance(value, Tensor) else [value[row] for row in rows]
