"""How the slices of A or of B are described to a kernel."""

from collections.abc import Sequence

from torch import Tensor


def strides_of(factors: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    """Each slice's strides by slot, expert, row and column; 0 by expert where all have the same matrix.

    They reach the kernels as constants. A layer's never change, and the compiler can then use vector
    loads where an argument would hide that it may, as in B of rank 8.
    """
    return tuple(map(_strides, factors))


def _strides(factor: Tensor) -> tuple[int, ...]:
    strides = factor.stride()
    return strides if len(strides) == 4 and factor.shape[1] > 1 else (strides[0], 0, *strides[-2:])


def is_aligned(factors: Sequence[Tensor]) -> bool:
    return all(factor.data_ptr() % 16 == 0 for factor in factors)
