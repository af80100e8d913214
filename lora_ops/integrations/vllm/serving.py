"""What the plugin needs beyond the public calls. Unlike wrapper.py, it does not import vLLM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fake_impls import checks
from lora_ops.integrations.vllm.calls import LoRAKernelMeta, weights_of


class WrapperMeta(LoRAKernelMeta):
    """With the fields that the plugin's layers read, and vLLM's experts. Neither writes to them."""

    @property
    def max_loras(self) -> int:
        return self._max_loras

    @property
    def max_num_tokens(self) -> int:
        return self._slots.shape[0]

    @property
    def routing(self) -> Tensor:
        return self._routing

    @property
    def token_lora_mapping(self) -> Tensor:
        """No copy, which would be a launch in every layer."""
        return self._slots

    @property
    def no_lora_flag_cpu(self) -> Tensor:
        return self._no_lora_flag

    def prepare_tensors(self, token_lora_mapping: Tensor, no_lora: bool = False) -> None:
        """`no_lora` says that no token has an adapter, and lets the calls skip their launches.

        A CUDA graph that is captured then can serve only such batches. vLLM keeps separate graphs for them.
        """
        super().prepare_tensors(token_lora_mapping)
        self._no_lora_flag.fill_(no_lora)


def shrink(hidden: Tensor, x: Tensor, a: Sequence[Tensor], meta: LoRAKernelMeta, scale: float) -> None:
    a = weights_of("a", a)
    checks.no_gradient(hidden=hidden, x=x, a=a)
    slots, routing, *_, no_lora, _ = meta.meta_args(checks.rows_of(x), False)
    torch.ops.lora_vllm._shrink.default(hidden, x, a, slots, routing, scale, no_lora)


def expand(
    y: Tensor, hidden: Tensor, b: Sequence[Tensor], meta: LoRAKernelMeta, offset: int, add_inputs: bool
) -> None:
    b = weights_of("b", b)
    checks.no_gradient(y=y, hidden=hidden, b=b)
    slots, routing, *_, no_lora, _ = meta.meta_args(hidden.shape[1], False)
    torch.ops.lora_vllm._expand.default(y, hidden, b, slots, routing, offset, add_inputs, no_lora)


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
    slots, routing, *_, no_lora, _ = meta.meta_args(checks.rows_of(x), False)
    torch.ops.lora_vllm._add_lora.default(y, x, a, b, slots, routing, scale, add_inputs, no_lora)
