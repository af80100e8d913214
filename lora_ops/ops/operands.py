"""What a back end is told about a call, dense or with experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fake_impls import layout
from lora_ops.ops import fp8
from lora_ops.tuning.configs import Call, Op, Shape


class Dropout(NamedTuple):
    """On the x that A is multiplied with. Both are contiguous."""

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

    def with_dropout(self, probabilities: Tensor | None, seed: Tensor | None) -> "Batch":
        if probabilities is None or seed is None:
            return self
        return self._replace(dropout=Dropout(probabilities.contiguous(), seed.contiguous()))

    def shape(self, a: Sequence[Tensor], b: Sequence[Tensor] = (), is_w2: bool = False) -> Shape:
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
    routing: Tensor,
    rows: int,
    weights: Sequence[Tensor],
    scaling: Tensor | None = None,
    ranks: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> Batch:
    """For checked arguments. `weights` are all the slices of A and B that the call has.

    `rows` matters only to a fixed-capacity routing. Every other knows its own.
    """
    num_slots = weights[0].shape[0]
    capacity, top_k, is_fixed = layout.describe(routing, num_slots)
    return Batch(
        routing.contiguous(),
        rows if is_fixed else capacity,
        capacity if is_fixed else None,
        num_slots,
        top_k,
        max(matrix.shape[1] for matrix in weights) if top_k else 1,
        scaling,
        ranks,
        None if topk_weights is None else topk_weights.contiguous(),
        None,
        layout.is_weighted(routing),
        layout.blend_of(routing) or 1,
    )


class Operands(NamedTuple):
    """A checked call of an op that shrinks, expands or does both. It is not empty.

    The tensors that an op does not have are None.
    """

    op: Op
    batch: Batch
    a: Sequence[Tensor] = ()
    b: Sequence[Tensor] = ()
    x: Any = None  # a matrix
    y: Any = None  # a matrix of exactly the columns to write
    hidden: Any = None  # [S, rows, R]: expand's input, or memory that shrink may use for its result
    weight: Any = None
    bias: Tensor | None = None
    is_w2: bool = False  # x has a row for each pair
    keeps_hidden: bool = False  # return hidden for the backward pass: unscaled, and zero with no adapter
    weight_scale: Tensor | None = None
    # x in FP8, if the caller has it: codes in aligned rows, and contiguous scales, [blocks of K, rows] or [1]
    quantized: tuple[Tensor, Tensor] | None = None

    def call(self) -> Call:
        """As far as the choice of kernels depends on it."""
        shape = self.batch.shape(self.a, self.b, self.is_w2)
        if self.weight_scale is not None:
            shape = shape._replace(quantization=self.quantization())
        return Call(self.op, shape, self.batch.num_slots)

    def quantization(self) -> str:
        if self.weight_scale is None:
            return ""
        return "fp8_block" if fp8.has_blocks(self.weight, self.weight_scale) else "fp8"

    def run_base_gemm(self) -> None:
        """y = the base layer's output, by PyTorch. Writing to a given tensor also keeps autocast out."""
        weight = fp8.dequantized(self.weight, self.weight_scale, self.x.dtype)
        if self.bias is None:
            torch.mm(self.x, weight.T, out=self.y)
        else:
            torch.addmm(self.bias, self.x, weight.T, out=self.y)
