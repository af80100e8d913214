"""What a back end is told about a call that shrinks or expands, dense or with experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fake_impls import layout
from lora_ops.core.shapes import Call, Op, Shape
from lora_ops.core.steps import Steps


class Dropout(NamedTuple):
    """The dropout on the x that A is multiplied with. Both tensors are contiguous."""

    probabilities: Tensor
    seed: Tensor


class Batch(NamedTuple):
    """A call's rows and their adapters. With experts, a row is a (token, expert) pair.

    In a blend, `blend` consecutive rows share a row of x and one of y.
    """

    routing: Tensor  # contiguous
    rows: int
    capacity: int | None  # of a fixed-capacity routing
    num_slots: int
    top_k: int  # 0 for a dense layer
    experts: int  # 1 if all experts share A and B
    scaling: Tensor | None
    ranks: Tensor | None
    row_weights: Tensor | None  # contiguous, one for each row of y
    dropout: Dropout | None = None
    is_weighted: bool = False  # the routing has a weight for each row, which every shrink applies
    blend: int = 1

    def shape(self, a: Sequence[Tensor], b: Sequence[Tensor] = (), is_w2: bool = False) -> Shape:
        """Describes this batch on a layer with these slices. Either list may be empty."""
        return Shape(
            rows=self.rows // (self.top_k or 1) // self.blend,
            in_features=a[0].shape[-1] if a else 0,
            out_features=tuple(matrix.shape[-2] for matrix in b) or (0,) * len(a),
            rank=a[0].shape[-2] if a else b[0].shape[-1],
            itemsize=(a or b)[0].itemsize,
            top_k=self.top_k,
            experts=self.experts,
            is_w2=self.top_k > 0 and (is_w2 if a else len(b) == 1),
        )


def batch_of(
    steps: Steps,
    routing: Tensor,
    rows: int,
    matrices: Sequence[Tensor],
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    dropout: Tensor | None = None,
    seed: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> Batch:
    """Builds the batch of a checked call. `matrices` are all the slices of A and B that it has.

    `rows` matters only to a fixed-capacity routing. Every other routing's shape gives its rows.
    """
    num_slots = matrices[0].shape[0]
    capacity, top_k, is_fixed = layout.describe(routing, num_slots)
    return Batch(
        steps.contiguous(routing),
        rows if is_fixed else capacity,
        capacity if is_fixed else None,
        num_slots,
        top_k,
        max(matrix.shape[1] for matrix in matrices) if top_k else 1,
        scaling,
        ranks,
        steps.contiguous(topk_weights),
        None if dropout is None else Dropout(steps.contiguous(dropout), steps.contiguous(seed)),
        layout.is_weighted(routing),
        layout.blend_of(routing) or 1,
    )


class Operands(NamedTuple):
    """A checked call of an op that shrinks, expands or does both. It is not empty.

    What an op does not have is None.
    """

    op: Op
    batch: Batch
    a: Sequence[Tensor] = ()
    b: Sequence[Tensor] = ()
    x: Any = None  # a matrix
    y: Any = None  # a matrix of exactly the columns to write
    hidden: Any = None  # [S, rows, R]: expand's input, or memory that shrink may use for its result
    weight: Any = None  # a `Weight`
    bias: Tensor | None = None  # contiguous
    is_w2: bool = False  # x has a row for each pair
    keeps_hidden: bool = False  # return hidden for the backward pass, unscaled
    zeroes_hidden: bool = False  # where no adapter writes it
    y_overlaps_x: bool = False  # in memory
    # x as the caller has quantised it: codes in aligned rows, and contiguous scales, [blocks of K, rows] or
    # [1]
    quantized: tuple[Tensor, Tensor] | None = None

    def call(self) -> Call:
        """Describes the call as far as the choice of kernels depends on it."""
        shape = self.batch.shape(self.a, self.b, self.is_w2)
        if self.weight is not None:
            shape = shape._replace(quantization=self.weight.format.name)
        return Call(self.op, shape, self.batch.num_slots)
