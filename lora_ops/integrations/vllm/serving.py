"""What the plugin needs beyond the public calls. Unlike wrapper.py, it does not import vLLM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fake_impls import checks
from lora_ops.integrations.vllm.calls import LoRAKernelMeta, weights_of


class WrapperMeta(LoRAKernelMeta):
    """With the two fields that vLLM's experts read from a wrapper's metadata, and never write."""

    @property
    def token_lora_mapping(self) -> Tensor:
        """No copy, which would be a launch in every layer."""
        return self._slots

    @property
    def no_lora_flag_cpu(self) -> Tensor:
        return self._no_lora_flag


def shrink_and_expand(
    y: Tensor,
    x: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    meta: LoRAKernelMeta,
    scale: float,
    add_inputs: bool = True,
) -> None:
    """Both in one op, which is faster. Without `add_inputs`, a row with no adapter becomes zero."""
    a, b = weights_of("a", a), weights_of("b", b)
    checks.no_gradient(y=y, x=x, a=a, b=b)
    slots, routing, *_ = meta.meta_args(checks.rows_of(x), False)
    torch.ops.lora_vllm._add_lora.default(y, x, a, b, slots, routing, scale, add_inputs)
