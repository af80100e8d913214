"""`linear` for a layer whose adapters are the same tensors in every call, in less host time.

An eager step of decoding or training makes hundreds of such calls, and is bound by the host. Most of a call's
time goes into checking and describing its arguments, to find its launcher. Here the adapters are described
only once.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fake_impls
from fake_impls.routing_checks import LABEL
from lora_ops import _compat
from lora_ops.core.autocast import autocast_dtype
from lora_ops.core.back_end import BackEnd
from lora_ops.ops import autograd, back_ends, backward, forward, launchers
from lora_ops.ops.dispatch import PLAIN_TENSORS
from lora_ops.ops.refusals import refuse_second_derivative

_linear_with_hidden = functools.partial(forward.linear_keeping_hidden, zeroes_hidden=False)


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
        biases = () if bias is None else (bias,)
        if torch.is_grad_enabled() or _compat.may_autocast() or not _is_plain_call(x, weight, *biases):
            return None
        a, b, scaling, ranks = self._a, self._b, self._scaling, self._ranks
        tensors = x, weight, *a, *b, routing, *biases, scaling, ranks, *(() if scales is None else (scales,))
        kind = self._kind, _kind_of_call(x, weight, scales, packing, bias, routing)
        arguments = x, weight, a, b, routing, bias, scaling, ranks, scales, None, None, packing
        addresses = list(map(Tensor.data_ptr, tensors))
        return launchers.launch(
            kind, forward.linear, fake_impls.linear, arguments, back_ends.NO_SCALARS, tensors, addresses
        )

    def trained_linear(
        self,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        packing: str,
        bias: Tensor | None,
        routing: Tensor,
        a: Tensor,
        b: Tensor,
    ) -> Tensor | None:
        """The same with gradients, for a single slice. `a` and `b` are aliases of it that require them.

        Returns None unless this is a plain eager call of the kernels on a frozen base, with nothing to cast.
        """
        base = (weight,) if bias is None else (weight, bias)
        if not _is_plain_call(x, *base) or _compat.any_requires_grad(*base, scales):
            return None
        if _compat.may_autocast() and not (
            x.dtype is a.dtype is autocast_dtype(x.device)
            and (packing or weight.dtype is x.dtype)
            and (bias is None or bias.dtype is x.dtype)
        ):
            return None
        constants = self._kind, weight, scales, packing, bias, routing, self._scaling, self._ranks
        return _compat.apply_directly(_FixedLinear, x, a, b, constants)


class _FixedLinear(torch.autograd.Function):
    """`trained_linear`'s node. It saves what `linear`'s does, so a checkpoint may recompute by either."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, constants: tuple[Any, ...]) -> Tensor:
        adapters_kind, weight, scales, packing, bias, routing, scaling, ranks = constants
        biases, all_scales = () if bias is None else (bias,), () if scales is None else (scales,)
        tensors = x, weight, a, b, routing, *biases, scaling, ranks, *all_scales
        y, hidden = launchers.launch(
            (_linear_with_hidden, adapters_kind, _kind_of_call(x, weight, scales, packing, bias, routing)),
            _linear_with_hidden, fake_impls._linear_with_hidden,
            (x, weight, [a], [b], routing, bias, scaling, ranks, [], scales, None, None, packing),
            back_ends.NO_SCALARS, tensors, list(map(Tensor.data_ptr, tensors)),
        )  # fmt: skip
        ctx.fixed = adapters_kind, packing, list(map(Tensor.data_ptr, (a, b, scaling, ranks)))
        ctx.save_for_backward(
            x, weight if x.requires_grad else None, hidden, routing, scaling, ranks, scales, a, b
        )
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, weight, hidden, routing, scaling, ranks, scales, a, b = ctx.saved_tensors
        adapters_kind, packing, adapters_addresses = ctx.fixed
        arguments = (
            d_y,
            x,
            weight,
            hidden,
            [a],
            [b],
            routing,
            scaling,
            ranks,
            None,
            None,
            scales,
            False,
            packing,
        )
        matrices = (d_y, x, hidden) if weight is None else (d_y, x, weight, hidden)
        if (
            not torch.compiler.is_dynamo_compiling()
            and _is_plain_call(*matrices)
            # A hook for saved tensors may have given back copies, in any layout.
            and list(map(Tensor.data_ptr, (a, b, scaling, ranks))) == adapters_addresses
        ):
            tensors = *matrices, a, b, routing, scaling, ranks, *(() if scales is None else (scales,))
            kind = (
                _gradients_of_slice,
                adapters_kind,
                _kind_of_call(x, weight, scales, packing, hidden, routing),
            )
            *d_x, d_a, d_b = launchers.launch(
                (kind, _kind_of(d_y)), _gradients_of_slice, fake_impls._linear_gradients, arguments,
                back_ends.NO_SCALARS, tensors, list(map(Tensor.data_ptr, tensors)),
            )  # fmt: skip
        else:
            *d_x, (d_a,), d_b = autograd.linear_gradients(*arguments)
        return d_x[0] if d_x else None, d_a, d_b, None


def _gradients_of_slice(back_end: BackEnd, *arguments: Any) -> list[Tensor]:
    """`_linear_gradients`, with A's gradient in the shape of its single slice."""
    *d_x, (d_a,), d_b = backward._linear_gradients(back_end, *arguments)
    return [*d_x, d_a, d_b]


def _is_plain_call(*tensors: Tensor) -> bool:
    """Tells whether the kernels serve these tensors, and the dispatcher would pass them on unseen."""
    return (
        PLAIN_TENSORS.issuperset(map(type, tensors))
        and back_ends.uses_kernels(tensors[0])
        and _compat.is_dispatcher_idle()
        and not _compat.is_in_forward_ad()
        and not _compat.any_is_lazy(tensors)
    )


def _kind_of_call(
    x: Tensor,
    weight: Tensor | None,
    scales: Tensor | None,
    packing: str,
    other: Tensor | None,
    routing: Tensor,
) -> tuple[object, ...]:
    """Describes all but the adapters. `other` is the bias, or in the backward pass hidden."""
    return (
        _kind_of(x), None if weight is None else _kind_of(weight), None if other is None else _kind_of(other),
        routing.shape, routing.get_device(), getattr(routing, LABEL, None),
        packing, None if scales is None else _kind_of(scales),
    )  # fmt: skip


def _kind_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.data_ptr() % 16
