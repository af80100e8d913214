"""Carries the gradients of the slots to the parameters of the adapters that are in them.

The layers, and so the compiled graphs, see only the slots. The link is made outside the graphs, from just
the adapters of one batch, so the others' `.grad` stays None.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lora_ops.pool.bank import Cell, corner, static
from lora_ops.pool.image import Image


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cells: Sequence[Cell], images: Mapping[int, Image], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.cells, ctx.images = cells, images
        ctx.set_materialize_grads(False)
        return tuple(cell.tensor.detach() for cell in cells)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(image.has_changed() for image in ctx.images.values()):
            raise RuntimeError(
                "an adapter's parameters were changed after pool.use began, so this backward pass belongs to "
                "their old values. Enter pool.use anew after each update that no torch.optim optimiser makes"
            )
        found = {
            cell: gradient
            for cell, gradient in zip(ctx.cells, gradients, strict=True)
            if gradient is not None
        }
        parts = [part for slot, image in ctx.images.items() for part in _gradients_of(image, slot, found)]
        return None, None, None, *parts


def _gradients_of(image: Image, slot: int, found: Mapping[Cell, Tensor]) -> list[Tensor | None]:
    """In the order of its parameters."""
    own: dict[Cell, Tensor] = {}
    for pack in image.packs:
        if cells := [cell for cell in pack.cells if cell in found]:
            stacked = corner(torch.stack([found[cell][slot] for cell in cells]), pack.values[0].shape)
            stacked = stacked.to(torch.float32, memory_format=torch.contiguous_format)
            own.update(zip(cells, stacked.unbind(), strict=True))
    return [own.get(cell) for cell in image.parameters]


@torch.enable_grad()
def link(cells: Sequence[Cell], images: Mapping[int, Image]) -> dict[Cell, Tensor]:
    """Aliases of the cells that need gradients. `images` are the batch's trained adapters, by slot.

    They are made under `no_grad` too, since gradients may be switched on inside the `use`.
    """
    # With this they need gradients in a batch of untrained adapters too, and one graph serves both.
    anchor = torch.empty(0, requires_grad=True)
    parameters = [parameter for image in images.values() for parameter in image.parameters.values()]
    return dict(zip(cells, map(static, _Link.apply(cells, images, anchor, *parameters)), strict=True))
