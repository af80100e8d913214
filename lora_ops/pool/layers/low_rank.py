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

    @property
    def factor_cells(self) -> tuple[str, str]:
        return self.prefix + "a", self.prefix + "b"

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

    def factors(self, values: Mapping[str, Tensor]) -> Factors:
        a, b, scaling, _ = (values[name] for name in self.specs())
        return Factors(a.mT if self.is_table else a, b, float(scaling))

    def initial(self, rank: int, scaling: float) -> Factors:
        """As in PEFT: B is zero and A random, or for an embedding the other way round."""
        a = torch.zeros(*self.experts, rank, self.inputs, dtype=torch.float32, device="cpu")
        b = a.new_zeros(*self.experts, self.outputs, rank)
        if self.is_table:
            b.normal_()
        else:
            a.uniform_(-(self.inputs**-0.5), self.inputs**-0.5)
        return Factors(a, b, scaling)

    def adapters(self, cells: Mapping[str, Cell]) -> Adapters:
        a, b = cells[self.prefix + "a"].for_graph(), cells[self.prefix + "b"].for_graph()
        scaling, ranks = cells[self.prefix + "scaling"].tensor, cells[self.rank_cell].tensor
        return Adapters([a.mT if self.is_table else a], [b], scaling, ranks)
