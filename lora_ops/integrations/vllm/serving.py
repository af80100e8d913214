"""The ops of the add-on path, called on a `TokenSlots`. Unlike wrapper.py, it does not import vLLM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fake_impls import checks
from lora_ops.integrations.engine.slots import TokenSlots
from lora_ops.integrations.vllm.calls import weights_of


def shrink(hidden: Tensor, x: Tensor, a: Sequence[Tensor], tokens: TokenSlots, scale: float) -> None:
    """Overwrites `hidden` with the scaled product with A, unless the batch is idle."""
    a, slots = weights_of("a", a), tokens.slots[: checks.rows_of(x)]
    checks.no_gradient(hidden=hidden, x=x, a=a)
    torch.ops.lora_vllm._shrink.default(hidden, x, a, slots, tokens.routing, scale, tokens.is_idle)


def expand(
    y: Tensor, hidden: Tensor, b: Sequence[Tensor], tokens: TokenSlots, offset: int, add_inputs: bool
) -> None:
    """Adds or writes the product with B from column `offset`, on the rows that have an adapter."""
    b, slots = weights_of("b", b), tokens.slots[: hidden.shape[1]]
    checks.no_gradient(y=y, hidden=hidden, b=b)
    torch.ops.lora_vllm._expand.default(
        y, hidden, b, slots, tokens.routing, offset, add_inputs, tokens.is_idle
    )


def shrink_and_expand(
    y: Tensor,
    x: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    tokens: TokenSlots,
    scale: float,
    add_inputs: bool = True,
) -> None:
    """Does both in one op, which is faster. Without `add_inputs`, a row with no adapter becomes zero."""
    a, b, slots = weights_of("a", a), weights_of("b", b), tokens.slots[: checks.rows_of(x)]
    checks.no_gradient(y=y, x=x, a=a, b=b)
    torch.ops.lora_vllm._add_lora.default(
        y, x, a, b, slots, tokens.routing, scale, add_inputs, tokens.is_idle
    )
