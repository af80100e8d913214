"""Strings together the launches of `linear`'s backward pass.

A training step is seldom captured in a graph, so the host must queue these faster than the GPU runs them.
Hence the batch is described once, and the launchers are called directly.
"""

import torch
from torch import Tensor

from lora_ops.kernels import device
from lora_ops.kernels.backward.input_gradient import launch_input_gradient
from lora_ops.kernels.backward.weight_gradient import launch_factor_gradient
from lora_ops.kernels.shrink import launch_shrink
from lora_ops.ops.batch import Batch, batch_of
from lora_ops.tuning import backward_heuristics
from lora_ops.tuning.configs import Config, Shape


def _shrink_into(result: Tensor, columns: Tensor, factor: Tensor, batch: Batch, tiles: Config) -> None:
    """Unscaled. What no adapter uses is left undefined, and the kernels that read it mask it."""
    if tiles.split == 1:
        launch_shrink(columns, [factor.mT], batch, tiles, pdl=False, out=result)
    else:
        result.copy_(launch_shrink(columns, [factor.mT], batch, tiles, pdl=False).sum(0))


def _linear_gradients(
    d_y: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    hidden: Tensor | None,
    a: list[Tensor],
    b: list[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
) -> list[Tensor]:
    batch, (num_slots, rank, inputs) = batch_of(routing, a, scaling, ranks), a[0].shape
    target, rows, slices = device.target_of(d_y.device), batch.rows, len(a)
    needs_hidden = (x is not None or weight is not None) and rows * inputs > 0
    d_hidden, shape = (
        d_y.new_empty((slices, rows, rank)),
        Shape(rows, inputs, (0,), rank, d_y.itemsize).rounded(),
    )
    gradients, d_b, offset = [], [], 0
    with torch.cuda.device_of(d_y):
        # Both launches of a slice read its columns of d_y, and the second may find them in the cache.
        for index, factor in enumerate(b):
            width = factor.shape[1]
            columns, offset = d_y if slices == 1 else d_y.narrow(1, offset, width), offset + width
            mirrored = shape._replace(inputs=width)
            if needs_hidden:
                part = d_hidden if slices == 1 else d_hidden[index : index + 1]
                _shrink_into(part, columns, factor, batch, backward_heuristics.hidden(mirrored, target))
            if hidden is not None:
                part = (hidden if slices == 1 else hidden[index : index + 1]).contiguous()
                tiles = backward_heuristics.factor(mirrored, target)
                d_b.append(launch_factor_gradient(columns, part, factor.shape, batch, tiles, transposed=True))
        shape = shape._replace(widths=(0,) * slices)
        if weight is not None:
            d_x = d_y.new_empty((rows, inputs))
            if needs_hidden:
                launch_input_gradient(d_x, d_hidden, a, batch, backward_heuristics.inputs(shape, target))
            # The base product reads what is there while it computes, which saves a pass over the result.
            gradients.append(d_x.addmm_(d_y, weight))
        if x is not None:
            tiles, sizes = backward_heuristics.factor(shape, target), (slices, num_slots, rank, inputs)
            gradients.append(launch_factor_gradient(x, d_hidden, sizes, batch, tiles, transposed=False))
    return gradients + d_b
