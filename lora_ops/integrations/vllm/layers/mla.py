"""Checks `kv_b_proj` of multi-head latent attention, which a decode folds into the query and the output."""

from typing import Any

import torch
from torch import Tensor

from lora_ops import Adapters, reference
from lora_ops.integrations.engine.check import Candidate

# vLLM takes the number of heads from x, so any that divides B's rows will do.
_HEADS = 2


def is_absorbed(layer: Any) -> bool:
    return hasattr(type(layer), "apply_mla_absorbed_kv_b_lora")


def check_absorbed_projections(candidate: Candidate, layer: Any, adapters: Adapters, choice: Tensor) -> None:
    """Raises `Disagreement` unless both of a decode's products get the adapters of their heads.

    A head's rows of B are those of its key and then those of its value. The query is multiplied by the
    transpose of the key's part of B A, and the attention's result by the value's part.
    """
    a, b = adapters.a[0][:, None], adapters.b[0].unflatten(1, (_HEADS, -1))
    key_size, heads = b.shape[2] // 2, torch.arange(_HEADS, device=a.device).expand(len(choice), -1)
    for is_query, (first, second) in {
        True: (b[:, :, :key_size].mT, a.mT),
        False: (a, b[:, :, key_size:]),
    }.items():
        x = a.new_empty(_HEADS, len(choice), first.shape[-1]).normal_(generator=candidate.generator)
        actual = a.new_zeros(len(choice), _HEADS, second.shape[-2])
        layer.apply_mla_absorbed_kv_b_lora(x, actual, qk_nope_head_dim=key_size, is_query=is_query)
        by_head = adapters._replace(a=[first], b=[second])
        candidate.require_close(actual, reference.delta(x.transpose(0, 1), by_head, choice, heads))
