"""Carries the gradients of the slots to the parameters of the adapters that are in them.

The layers, and so the compiled graphs, see only the slots. The link is made outside the graphs, from just
the adapters of one batch, so the others' `.grad` stays None.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lora_ops.pool.slots.adapter import PackedAdapter
from lora_ops.pool.slots.memory import Page, SlotBuffer, corner, static


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, buffers: Sequence[SlotBuffer], packed_adapters: Mapping[Page, PackedAdapter], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.buffers, ctx.packed_adapters = buffers, packed_adapters
        ctx.set_materialize_grads(False)
        return tuple(buffer.tensor.detach() for buffer in buffers)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(packed.version() != page.version for page, packed in ctx.packed_adapters.items()):
            raise RuntimeError(
                "an adapter's parameters were changed after pool.use began, so this backward pass belongs to "
                "their old values. Enter pool.use anew after each update that no torch.optim optimiser makes"
            )
        found = {
            buffer: gradient
            for buffer, gradient in zip(ctx.buffers, gradients, strict=True)
            if gradient is not None
        }
        parts = [
            part
            for page, packed in ctx.packed_adapters.items()
            for part in _gradients_of(packed, page.slot, found)
        ]
        return None, None, None, *parts


def _gradients_of(
    packed: PackedAdapter, slot: int, found: Mapping[SlotBuffer, Tensor]
) -> list[Tensor | None]:
    """In the order of its parameters."""
    own: dict[SlotBuffer, Tensor] = {}
    for pack in packed.packs:
        if buffers := [buffer for buffer in pack.buffers if buffer in found]:
            stacked = corner(torch.stack([found[buffer][slot] for buffer in buffers]), pack.values[0].shape)
            stacked = stacked.to(torch.float32, memory_format=torch.contiguous_format)
            own.update(zip(buffers, stacked.unbind(), strict=True))
    return [own.get(buffer) for buffer in packed.parameters]


@torch.enable_grad()
def link(
    buffers: Sequence[SlotBuffer], packed_adapters: Mapping[Page, PackedAdapter]
) -> dict[SlotBuffer, Tensor]:
    """Aliases of the buffers that need gradients. `packed_adapters` are the batch's trained adapters.

    They are made under `no_grad` too, since gradients may be switched on inside the `use`.
    """
    # With this they need gradients in a batch of untrained adapters too, and one graph serves both.
    anchor = torch.empty(0, requires_grad=True)
    parameters = [
        parameter for packed in packed_adapters.values() for parameter in packed.parameters.values()
    ]
    return dict(
        zip(buffers, map(static, _Link.apply(buffers, packed_adapters, anchor, *parameters)), strict=True)
    )
