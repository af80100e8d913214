"""What the choice of tiles is told about a call."""

from torch import Tensor

from lora_ops.kernels.splitk_linear import suits_tma
from lora_ops.ops.batch import Batch
from lora_ops.tuning.configs import Call, Op, Shape


def call_of(op: Op, batch: Batch, x: Tensor | None, a: list[Tensor], b: list[Tensor]) -> Call:
    shape = Shape(
        rows=batch.rows // (batch.top_k or 1),
        inputs=0 if x is None else x.shape[-1],
        widths=tuple(factor.shape[-2] for factor in b) or (0,) * len(a),
        rank=a[0].shape[-2] if a else b[0].shape[-1],
        itemsize=(a or b)[0].itemsize,
        top_k=batch.top_k,
        experts=batch.experts,
        is_w2=batch.top_k > 0 and (len(b) == 1 if x is None else x.dim() == 3),
    )
    return Call(op, shape, batch.num_slots)


def op_of_linear(x: Tensor, weight: Tensor) -> Op:
    """Both are matrices."""
    return Op.LINEAR if suits_tma(x) and suits_tma(weight) else Op.ADD
