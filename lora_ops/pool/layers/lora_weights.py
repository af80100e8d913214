"""The four buffers that hold A and B for one weight."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lora_ops.functional import Adapters
from lora_ops.pool.peft import keys
from lora_ops.pool.store.memory import Spec


class LoraWeights(NamedTuple):
    """What one adapter adds to one weight. With experts, A and B have their dimension in front."""

    a: Tensor  # [r, K]
    b: Tensor  # [N, r]
    scaling: float

    def added_to(self, matrix: Tensor) -> Tensor:
        """`matrix + scaling * B @ A`, in float32."""
        a, b = (weight.to(matrix.device, torch.float32) for weight in (self.a, self.b))
        return torch.addmm(matrix.float(), b, a, alpha=self.scaling)


class LoraSlots(NamedTuple):
    """The names and shapes of the buffers that hold all slots' A, B, scaling and rank for one weight."""

    out_features: int
    in_features: int
    max_rank: int
    dtype: torch.dtype
    experts: tuple[int, ...] = ()
    prefix: str = ""  # of the buffers' names, in a layer with several weights
    is_table: bool = False  # an embedding reads one column of A for a row, so A is kept transposed

    @property
    def rank_name(self) -> str:
        return self.prefix + "rank"

    @property
    def weight_names(self) -> tuple[str, str]:
        return self.prefix + "a", self.prefix + "b"

    @property
    def buffer_names(self) -> tuple[str, ...]:
        return *self.weight_names, self.prefix + "scaling", self.rank_name

    @property
    def key_parts(self) -> tuple[str, str]:
        """The ends of PEFT's keys for A and B."""
        return (keys.EMBEDDING_A, keys.EMBEDDING_B) if self.is_table else (keys.A, keys.B)

    def specs(self) -> dict[str, Spec]:
        a = (self.in_features, self.max_rank) if self.is_table else (self.max_rank, self.in_features)
        return {
            self.prefix + "a": Spec((*self.experts, *a), self.dtype),
            self.prefix + "b": Spec((*self.experts, self.out_features, self.max_rank), self.dtype),
            self.prefix + "scaling": Spec((), torch.float32),
            self.rank_name: Spec((), torch.int32, neutral=0),
        }

    def values(self, lora_weights: LoraWeights) -> dict[str, Tensor]:
        """Returns the buffers' values for an adapter, unpadded: the ops read nothing past a slot's rank."""
        a = lora_weights.a.mT if self.is_table else lora_weights.a
        scaling, rank = (
            torch.tensor(n, device="cpu") for n in (lora_weights.scaling, lora_weights.b.shape[-1])
        )
        return dict(zip(self.specs(), (a, lora_weights.b, scaling, rank), strict=True))

    def weights(self, values: Mapping[str, Tensor]) -> LoraWeights:
        a, b, scaling, _ = (values[name] for name in self.specs())
        return LoraWeights(a.mT if self.is_table else a, b, float(scaling))

    def initial(self, rank: int, scaling: float, init: bool | str = True) -> LoraWeights:
        """Returns PEFT's first values: B is zero and A random, or for an embedding the other way round.

        `init` is PEFT's `init_lora_weights`.
        """
        a = torch.zeros(*self.experts, rank, self.in_features, dtype=torch.float32, device="cpu")
        b = a.new_zeros(*self.experts, self.out_features, rank)
        if self.is_table:
            b.normal_()
        else:
            a.uniform_(-(self.in_features**-0.5), self.in_features**-0.5)
        if init == "gaussian" and not self.is_table:
            a.normal_(std=1 / rank)
        elif init is False and self.is_table:
            a.normal_()
        elif init is False:
            b.uniform_(-(rank**-0.5), rank**-0.5)
        return LoraWeights(a, b, scaling)

    def adapters(self, tensors: Sequence[Tensor]) -> Adapters:
        """Returns the ops' argument, from the tensors of `buffer_names`."""
        a, b, scaling, ranks = tensors
        return Adapters([a.mT if self.is_table else a], [b], scaling, ranks)
