"""`linear` for a layer whose adapters are the same tensors in every call, in less host time.

A step of eager decoding makes hundreds of such calls, and is bound by the host. Most of a call's time goes
into checking and describing its arguments, to find its launcher. Here the adapters are described only once.
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

import fake_impls
from fake_impls.routing_checks import LABEL
from lora_ops import _compat
from lora_ops.ops import back_ends, forward, launchers
from lora_ops.ops.dispatch import PLAIN_TENSORS


class FixedAdapters:
    """The ordinary tensors of one layer's `Adapters`. Their values may change, and nothing else of them."""

    def __init__(self, a: Sequence[Tensor], b: Sequence[Tensor], scaling: Tensor, ranks: Tensor) -> None:
        self._a, self._b, self._scaling, self._ranks = a, b, scaling, ranks
        # Layers that are alike share their launchers. An interned string is quick to hash and to compare.
        self._kind = sys.intern(repr([_kind_of(tensor) for tensor in (*a, *b, scaling, ranks)]))

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        packing: str,
        bias: Tensor | None,
        routing: Tensor,
    ) -> Tensor | None:
        """Returns what `lora_ops.linear` would, for a weight from `as_arguments` and a routing from `route`.

        Returns None unless this is a plain eager call of the kernels, without gradients or autocast.
        """
        if (
            not PLAIN_TENSORS.issuperset((type(x), type(weight), Tensor if bias is None else type(bias)))
            or not back_ends.uses_kernels(x)
            or torch.is_grad_enabled()
            or _compat.may_autocast()
            or _compat.is_in_forward_ad()
            or not _compat.is_dispatcher_idle()
        ):
            return None
        biases = () if bias is None else (bias,)
        if _compat.any_is_lazy((x, weight, *biases)):
            return None
        a, b, scaling, ranks = self._a, self._b, self._scaling, self._ranks
        tensors = x, weight, *a, *b, routing, *biases, scaling, ranks, *(() if scales is None else (scales,))
        kind = (
            self._kind, _kind_of(x), _kind_of(weight), None if bias is None else _kind_of(bias),
            routing.shape, routing.get_device(), getattr(routing, LABEL, None),
            packing, None if scales is None else _kind_of(scales),
        )  # fmt: skip
        arguments = x, weight, a, b, routing, bias, scaling, ranks, scales, None, None, packing
        addresses = list(map(Tensor.data_ptr, tensors))
        return launchers.launch(
            kind, forward.linear, fake_impls.linear, arguments, back_ends.NO_SCALARS, tensors, addresses
        )


def _kind_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.data_ptr() % 16
