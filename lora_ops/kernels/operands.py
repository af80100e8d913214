"""One factor of a layer's adapters, with what says how rows use it."""

from typing import NamedTuple

from torch import Tensor


class Factors(NamedTuple):
    """The slices of A, or of B. The kernel that is given `scaling` applies it.

    Their strides reach the kernels as constants. A layer's never change, and the compiler can then
    use vector loads where an argument would hide that it may, as in B of rank 8.
    """

    tensors: tuple[Tensor, ...]
    routing: Tensor
    scaling: Tensor | None
    ranks: Tensor | None

    def strides(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tensor.stride() for tensor in self.tensors)

    def is_aligned(self) -> bool:
        return all(tensor.data_ptr() % 16 == 0 for tensor in self.tensors)

    def slot_strides(self) -> tuple[int, int]:
        return (
            1 if self.scaling is None else self.scaling.stride(0),
            1 if self.ranks is None else self.ranks.stride(0),
        )
