"""Defines the ops under `torch.ops.lora` from their fakes, and attaches the back ends and the gradients.

`Library.define` and `impl` are used over `custom_op`, which costs several times as much per call.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

import fake_impls
from lora_ops import _compat
from lora_ops.ops import autograd, back_ends, backward, forward

_library = torch.library.Library("lora", "DEF")
# Their launches are repeated for arguments that are like an earlier call's, without checks or lookups.
_REPLAYED = ("linear", "moe", "_linear_with_hidden", "_linear_gradients")


def implementation_of(name: str) -> Callable[..., Any]:
    """It takes a back end, and then the fake's arguments."""
    return getattr(forward, name, None) or getattr(backward, name)


def _mutates(name: str) -> bool:
    """An op writes in place when its first parameter is `y`."""
    return next(iter(inspect.signature(getattr(fake_impls, name)).parameters)) == "y"


def _kernel(name: str, back_end: Callable[[], back_ends.BackEnd]) -> Callable[..., Any]:
    """What the dispatcher calls for an op: the fake's checks, then the implementation."""
    fake, implementation, mutates = getattr(fake_impls, name), implementation_of(name), _mutates(name)

    def unchecked(*args: Any, **scalars: int) -> Any:
        result = implementation(back_end(), *args, **scalars)
        if mutates:
            torch.autograd.graph.increment_version(args[0])
        # Autograd would forbid the caller to change a view in place.
        return result.detach() if isinstance(result, torch.Tensor) and _compat.is_view(result) else result

    def call(*args: Any, **scalars: int) -> Any:
        fake(*args, **scalars)
        return unchecked(*args, **scalars)

    def remembering(*args: Any, **scalars: int) -> Any:
        return call(*args, **scalars) if scalars else back_end().replayed(unchecked, args, fake)

    return remembering if name in _REPLAYED and back_end is back_ends.on_gpu else call


def _linear_autograd(keys: torch.DispatchKeySet, *args: Any, **scalars: Any) -> Any:
    """`linear` has no formula of its own: it hands over to an op that also returns hidden."""
    if torch.is_grad_enabled() and _compat.any_requires_grad(*args):
        return autograd.trained_linear(*args, **scalars)
    return _compat.call_below_autograd(torch.ops.lora.linear.default, keys, *args, **scalars)


def _skip_autograd(name: str, device: str, call: Callable[..., Any]) -> None:
    """PyTorch's autograd layer enters the dispatcher a second time, which takes a fifth of an eager call.

    Ordinary tensors on this kind of device go straight to `call` instead, if they need no gradient.
    """
    general = torch.library.get_kernel(f"lora::{name}", f"Autograd{device}")
    device_key, autograd_key = (getattr(torch.DispatchKey, key) for key in (device, f"Autograd{device}"))
    ordinary = torch.DispatchKeySet(device_key).add(autograd_key).raw_repr()

    def kernel(keys: torch.DispatchKeySet, *args: Any, **scalars: Any) -> Any:
        if keys.raw_repr() == ordinary:
            if not (torch.is_grad_enabled() and _compat.any_requires_grad(*args)):
                return call(*args, **scalars)
            if name == "linear":
                return autograd.trained_linear(*args, **scalars)
        return general.call_boxed(keys, *args, **scalars)

    _library.impl(name, kernel, f"Autograd{device}", with_keyset=True)


def _register(name: str) -> None:
    fake = getattr(fake_impls, name)
    schema = torch.library.infer_schema(fake, mutates_args=["y"] if _mutates(name) else [])
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    on_gpu, elsewhere = _kernel(name, back_ends.on_gpu), _kernel(name, back_ends.elsewhere)
    _library.impl(name, elsewhere, "CompositeExplicitAutograd")
    _library.impl(name, on_gpu, "CUDA")
    torch.library.register_fake(f"lora::{name}", fake, lib=_library)
    if _mutates(name):
        return
    if name == "linear":
        _library.impl(name, _linear_autograd, "Autograd", with_keyset=True)
    else:
        save, formula = autograd.formula_of(name)
        torch.library.register_autograd(f"lora::{name}", formula, setup_context=save, lib=_library)
    _skip_autograd(name, "CPU", elsewhere)
    _skip_autograd(name, "CUDA", on_gpu)


for _name in fake_impls.__all__:
    _register(_name)
