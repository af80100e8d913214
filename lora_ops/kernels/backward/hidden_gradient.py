"""The gradient of hidden in `linear`: a shrink of y's gradient, with the transpose of B for A."""

import torch
from torch import Tensor

from lora_ops.kernels import device
from lora_ops.kernels.shrink import launch_shrink, new_hidden
from lora_ops.ops.operands import Batch
from lora_ops.tuning import backward_heuristics


def hidden_gradient(out: Tensor, d_y: Tensor, b: Tensor, batch: Batch) -> None:
    a = [b.mT]
    config = backward_heuristics.hidden(batch.shape(a).rounded(), device.target_of(out.device))
    partials = out if config.split == 1 else new_hidden(d_y, a, batch, config, is_kept=False)
    with torch.cuda.device_of(out):
        launch_shrink(partials, d_y, a, batch, config)
    if partials is not out:
        out.copy_(partials.sum(0))
