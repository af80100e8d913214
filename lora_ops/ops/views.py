"""The ops take [..., features]; the back ends work on [T, features]."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from fake_impls import checks


def as_rows(tensor: Tensor) -> Tensor:
    """A view where the strides allow one, else a copy."""
    return tensor if tensor.dim() == 2 else tensor.reshape(checks.rows_of(tensor), tensor.shape[-1])


@contextmanager
def writable_rows(y: Tensor, offset: int, out_features: int) -> Iterator[Tensor]:
    """So many columns of `y`, from `offset`, as a matrix; what is written there ends up in `y`."""
    columns = y if out_features == y.shape[-1] else y.narrow(-1, offset, out_features)
    rows = as_rows(columns)
    yield rows
    if rows.data_ptr() != columns.data_ptr():
        columns.copy_(rows.view(columns.shape))
