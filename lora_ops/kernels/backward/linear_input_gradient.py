"""The gradient of x in `linear`, by the persistent GEMM: it is `linear` with the weight and A transposed."""

from collections.abc import Sequence

from torch import Tensor

from lora_ops import formats
from lora_ops.core.operands import Batch, Operands
from lora_ops.core.shapes import Op, Shape
from lora_ops.kernels.backward.hidden_gradient import prepare_hidden_gradient
from lora_ops.kernels.gemm.persistent.strategy import PersistentLinear, prepare_gemm, prepare_shrink_beside
from lora_ops.kernels.gemm.scales import scales_of
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.strategy import Plan


def prepare_linear_input_gradient(
    builder: LauncherBuilder,
    d_y: Tensor,
    weight: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    batch: Batch,
) -> tuple[Tensor, Tensor] | None:
    """Returns the gradients of x and of hidden, or None where that GEMM would not serve such a `linear`."""
    (rows, in_features), target = d_y.shape, builder.target
    shape = Shape(rows, in_features, (weight.shape[1],), b[0].shape[-1], d_y.itemsize)
    if not (
        PersistentLinear.applies(Op.LINEAR, shape, target)
        and PersistentLinear.is_default(shape.rounded(), target)
    ):
        return None
    d_x, transposed = builder.empty(d_y, (rows, weight.shape[1])), formats.weight_of(weight.T, None)
    operands = Operands(Op.LINEAR, batch, b=[matrix.mT for matrix in a], x=d_y, y=d_x, weight=transposed)
    if not PersistentLinear.accepts(operands) or PersistentLinear.gives_way(shape, target):
        return None
    d_hidden = builder.empty(d_y, (len(b), 1, batch.rows, shape.rank))
    slices = zip(d_hidden, d_y.split([matrix.shape[1] for matrix in b], 1), b, strict=True)
    *earlier, (_, last_d_y, last_b) = slices
    for part in earlier:
        prepare_hidden_gradient(builder, *part, batch)
    # The last slice of hidden's gradient is the shrink that runs beside the GEMM.
    plan = PersistentLinear.completed(Plan(PersistentLinear), shape.rounded(), target)
    plan = plan._replace(shrink=plan.shrink._replace(split=1))  # it is a result too
    partials = d_hidden.transpose(0, 1)
    hidden, claims = prepare_shrink_beside(
        builder, plan, shape, partials, last_d_y, [last_b.mT], batch, is_kept=True
    )
    prepare_gemm(
        builder, operands, hidden, claims, scales_of(transposed, d_y.dtype), plan.main, sums_slices=True
    )
    return d_x, d_hidden[:, 0]
