"""Carries the data's `adapter` column through a collator, as an id for each of a batch's rows or tokens."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

COLUMN = "adapter"
# In a batch whose rows are not one for each example: the example that each row or token comes from.
EXAMPLE_IDS = "adapter_examples"
NO_ADAPTER = -1  # the base alone, and no part of any loss
BASE = "__base__"  # as in PEFT. In evaluation it has an id like an adapter, to find its loss.

Inputs = Mapping[str, Any]


class AdapterIndex(NamedTuple):
    """Turns the names in the data into ids, which are positions in `names`."""

    names: Sequence[str]
    trainable: Sequence[str]

    def id_of(self, name: object, is_training: bool) -> int:
        """Returns the id of an entry of the column, and refuses one that names no usable adapter."""
        if name is None or name == BASE:
            return NO_ADAPTER if is_training else self.names.index(BASE)
        if not isinstance(name, str) or name not in self.names:
            raise ValueError(
                f"the data's {COLUMN} column has {reprlib.repr(name)}, but the pool's adapters are "
                f"{reprlib.repr([known for known in self.names if known != BASE])}"
            )
        if is_training and name not in self.trainable:
            raise ValueError(f"the training data names {name!r}: call pool.parameters({name!r}) to train it")
        return self.names.index(name)

    def default_id(self, data: str = "the data") -> int:
        """Returns the id of the only trainable adapter, which data without the column trains."""
        if len(self.trainable) != 1:
            raise ValueError(
                f"{data} has no {COLUMN} column, so the pool must have one trainable adapter, "
                f"but it has {reprlib.repr(list(self.trainable))}"
            )
        return self.names.index(self.trainable[0])

    def ids_of(self, examples: Sequence[Any], is_training: bool) -> Tensor | None:
        """Returns each example's id, or None if they have no such column."""
        has_column = [isinstance(example, Mapping) and COLUMN in example for example in examples]
        if not any(has_column):
            return None
        if not all(has_column):
            raise ValueError(f"some examples have no {COLUMN}: give None for those that use the base alone")
        return torch.tensor([self.id_of(example[COLUMN], is_training) for example in examples])


def names_in(dataset: Any) -> Iterable[object]:
    """Returns the entries of a dataset's column, as far as they can be read without loading the examples."""
    if hasattr(dataset, "unique") and COLUMN in dataset.column_names:
        return dataset.unique(COLUMN)
    if isinstance(dataset, Sequence):
        return [example[COLUMN] for example in dataset if isinstance(example, Mapping) and COLUMN in example]
    return []


def lacks_column(dataset: Any) -> bool:
    """Whether a dataset is known to have no such column, without loading it. A transform may add one."""
    if hasattr(dataset, "unique"):
        return COLUMN not in dataset.column_names and dataset.format["type"] != "custom"
    return isinstance(dataset, Sequence) and not names_in(dataset)


def rows_in(inputs: Inputs) -> int:
    """Returns the batch size of a model's inputs."""
    for value in (inputs.get("input_ids"), inputs.get("labels"), *inputs.values()):
        if isinstance(value, Tensor) and value.dim():
            return len(value)
    raise ValueError(f"the batch has no tensor with a row for each example, only {list(inputs)}")


class Collator(NamedTuple):
    """Wraps the user's collator, which never sees the column, and adds the adapters' ids to its batch."""

    inner: Callable[[list[Any]], Any]
    adapter_index: AdapterIndex
    is_training: bool
    rows_per_example: int  # 2 for preference pairs, whose rows are [chosen; rejected]

    def __call__(self, examples: list[Any]) -> dict[str, Any]:
        ids = self.adapter_index.ids_of(examples, self.is_training)
        if ids is None:
            return self.inner(examples)
        batch = self.inner([{key: example[key] for key in example if key != COLUMN} for example in examples])
        if not hasattr(batch, "keys"):
            raise ValueError(f"the collator must return a dict of tensors, got {type(batch).__name__}")
        batch = dict(batch)
        rows, is_mixed = rows_in(batch), bool((ids != ids[0]).any())
        if rows == self.rows_per_example * len(examples):
            if is_mixed and _is_reordered(examples, batch):
                raise ValueError("the collator reordered the examples, so their adapters cannot be told")
            if rows == len(examples):
                return batch | {COLUMN: ids}
            example_ids = torch.arange(len(examples)).repeat(self.rows_per_example)
            return batch | {COLUMN: ids[example_ids], EXAMPLE_IDS: example_ids}
        if (by_token := _examples_of_tokens(examples, batch)) is not None:
            return batch | {
                COLUMN: torch.where(by_token < 0, NO_ADAPTER, ids[by_token]),
                EXAMPLE_IDS: by_token,
            }
        if not is_mixed:
            return batch | {COLUMN: ids[:1].repeat(rows)}
        raise ValueError(
            f"the collator made {rows} rows of {len(examples)} examples, so their adapters cannot be told. "
            "It must give each a row, or join them in one row with position_ids"
        )


def _is_reordered(examples: Sequence[Inputs], batch: Inputs) -> bool:
    """Whether the rows have the examples' lengths in another order, as after sorting by length."""
    mask = batch.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return False
    keys = {"input_ids"} if len(mask) == len(examples) else {"chosen_ids", "rejected_ids"}
    if len(mask) != len(keys) * len(examples) or not all(keys <= example.keys() for example in examples):
        return False
    # A pair's two rows may change places.
    before = [
        sorted(len(example.get("prompt_ids", ())) + len(example[key]) for key in keys) for example in examples
    ]
    after = [sorted(lengths) for lengths in mask.sum(1).view(len(keys), -1).T.tolist()]
    return before != after and sorted(before) == sorted(after)


def _examples_of_tokens(examples: Sequence[Inputs], batch: Inputs) -> Tensor | None:
    """Returns each token's example [1, tokens] in a padding-free batch, with -1 for padding at its end."""
    positions = batch.get("position_ids")
    if positions is None or positions.shape[:-1] != (1,) or "input_ids" not in examples[0]:
        return None
    lengths = torch.tensor([len(example["input_ids"]) for example in examples])
    example_ids = torch.arange(len(examples)).repeat_interleave(lengths)
    padding = positions.shape[1] - len(example_ids)
    if padding < 0 or (positions[0, : len(example_ids)].diff() == 1)[example_ids.diff() != 0].any():
        return None
    return torch.nn.functional.pad(example_ids, (0, padding), value=-1)[None]
