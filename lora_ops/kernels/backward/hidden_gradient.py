"""The gradient of hidden in `linear`: a shrink of y's gradient, with the transpose of B for A."""

from torch import Tensor

from lora_ops.core.operands import Batch
from lora_ops.kernels.backward import heuristics
from lora_ops.kernels.backward.partials import prepare_sum
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora.shrink import new_hidden, prepare_shrink


def prepare_hidden_gradient(
    builder: LauncherBuilder, out: Tensor, d_y: Tensor, b: Tensor, batch: Batch
) -> None:
    a = [b.mT]
    config = heuristics.hidden(batch.shape(a).rounded(), builder.target)
    partials = out if config.split == 1 else new_hidden(builder, d_y, a, batch, config)
    prepare_shrink(builder, partials, d_y, a, batch, config)
    if partials is not out:
        prepare_sum(builder, partials, out)
