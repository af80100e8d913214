"""The four cells that hold A and B for one weight."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.functional import Adapters
from lora_ops.pool.bank import Cell, Spec


class Factors(NamedTuple):
    """What one adapter adds to one weight. With experts, A and B have their dimension in front."""

    a: Tensor  # [r, K]
    b: Tensor  # [N, r]
    scaling: float


class LowRank(NamedTuple):
    outputs: int
    inputs: int
    max_rank: int
    dtype: torch.dtype
    experts: tuple[int, ...] = ()
    prefix: str = ""  # of the cells' names, in a layer with several weights
    is_table: bool = False  # an embedding reads one column of A for a row, so A is kept transposed

    @property
    def rank_cell(self) -> str:
        return self.prefix + "rank"

    def specs(self) -> dict[str, Spec]:
        a = (self.inputs, self.max_rank) if self.is_table else (self.max_rank, self.inputs)
        return {
            self.prefix + "a": Spec((*self.experts, *a), self.dtype),
            self.prefix + "b": Spec((*self.experts, self.outputs, self.max_rank), self.dtype),
            self.prefix + "scaling": Spec((), torch.float32),
            self.rank_cell: Spec((), torch.int32, neutral=0),
        }

    def values(self, factors: Factors) -> dict[str, Tensor]:
        """The ops read nothing past a slot's rank, so a lower rank needs no padding."""
        a = factors.a.mT if self.is_table else factors.a
        scaling, rank = (torch.tensor(n, device="cpu") for n in (factors.scaling, factors.b.shape[-1]))
        return dict(zip(self.specs(), (a, factors.b, scaling, rank), strict=True))

    def adapters(self, cells: Mapping[str, Cell]) -> Adapters:
        a, b = cells[self.prefix + "a"].tensor, cells[self.prefix + "b"].tensor
        scaling, ranks = cells[self.prefix + "scaling"].tensor, cells[self.rank_cell].tensor
        return Adapters([a.mT if self.is_table else a], [b], scaling, ranks)
