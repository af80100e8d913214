"""The PyTorch steps in building a weighted routing, on any back end. `ops/routing.py` puts them together.

Each of a row's M adapters is routed as a row of its own.
"""

import torch
from torch import Tensor

from fake_impls import layout
from lora_ops.torch_backend.routing import local_experts

_BITS_OF_ONE = 0x3F800000


def write_used_slots(used: Tensor, slots: Tensor, weights: Tensor | None, num_slots: int) -> None:
    """Writes the slots to `used`, [T, top_k or 1, M], with -1 where no adapter is to be read."""
    is_used = (slots >= 0) & (slots < num_slots)
    if weights is not None:
        is_used &= weights != 0
    used.copy_(torch.where(is_used, slots, -1).view(len(used), 1, used.shape[2]))


def write_experts(
    experts: Tensor, used: Tensor, topk_ids: Tensor, num_experts: int, expert_map: Tensor | None
) -> None:
    """Writes each row's local expert to `experts`, which is like `used`. A row with none loses its slot."""
    experts.copy_(local_experts(topk_ids, num_experts, expert_map)[:, :, None])
    used.masked_fill_(experts < 0, -1)


def write_routing(
    routing: Tensor, tables: Tensor, used: Tensor, weights: Tensor | None, num_slots: int
) -> None:
    """Joins the rows' plain routing, their slots, their weights and the order of the blends."""
    words, rows = routing.view(-1).zero_(), used.numel()
    start = layout.weights_start(rows, num_slots)
    words[: tables.numel()] = tables.flatten()
    words[start - rows : start] = used.flatten()
    strengths = words[start : start + rows].view(torch.float32).view(used.shape)
    if weights is None:
        strengths.fill_(1)
    else:
        strengths.copy_(weights.reshape(len(used), 1, used.shape[2]))
    if used.shape[2] > 1 and not layout.top_k_of(routing):
        first_two = used[:, 0, 1].add(used[:, 0, 0], alpha=num_slots + 1)
        words[start + rows : start + rows + len(used)] = first_two.argsort(stable=True)


def unweighted(routing: Tensor, num_slots: int) -> Tensor:
    """Returns the same routing, with every weight 1."""
    if not layout.is_weighted(routing):
        return routing
    rows = layout.describe(routing, num_slots).capacity
    index = torch.arange(routing.numel(), device=routing.device).view(routing.shape)
    index = index - layout.weights_start(rows, num_slots)
    return routing.masked_fill((index >= 0) & (index < rows), _BITS_OF_ONE)
