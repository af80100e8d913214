"""What the back ends know of a call's rows, dense or with experts."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fake_impls import layout


class Batch(NamedTuple):
    """With experts, a row is a (token, expert) pair."""

    routing: Tensor  # contiguous
    rows: int
    num_slots: int
    top_k: int  # 0 for a dense layer
    experts: int  # 1 if no factor tells them apart
    scaling: Tensor | None
    ranks: Tensor | None
    row_weights: Tensor | None  # contiguous, one for each row

    def table(self, height: int) -> tuple[int, int]:
        """Where the routing's tiles of this height start, and the most that can matter to this call."""
        start, capacity = layout.table(self.rows, self.num_slots, height, self.top_k > 0)
        if not self.top_k:
            capacity = layout.most_tiles(self.rows, self.num_slots + 1, height)
        return start, capacity

    def slot_strides(self) -> tuple[int, int]:
        return (
            1 if self.scaling is None else self.scaling.stride(0),
            1 if self.ranks is None else self.ranks.stride(0),
        )


def batch_of(
    routing: Tensor,
    factors: Sequence[Tensor],
    scaling: Tensor | None,
    ranks: Tensor | None,
    topk_weights: Tensor | None = None,
) -> Batch:
    """For checked arguments. `factors` are all the slices of A and B that the call has."""
    num_slots = factors[0].shape[0]
    if routing.dim() == 1:
        rows, top_k, experts = (routing.shape[0] - layout.length(0, num_slots)) // layout.ROW_WORDS, 0, 1
    else:
        top_k, words = routing.shape
        rows = top_k * ((words - layout.moe_shape(0, top_k, num_slots)[1]) // layout.PAIR_WORDS)
        experts = max(factor.shape[1] for factor in factors)
    row_weights = None if topk_weights is None else topk_weights.contiguous()
    return Batch(routing.contiguous(), rows, num_slots, top_k, experts, scaling, ranks, row_weights)
