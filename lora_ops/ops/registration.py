"""Defines the ops under `torch.ops.lora` from their fakes, and attaches the back ends and the gradients.

`Library.define` and `impl` are used over `custom_op`, which costs several times as much per call.
"""

from collections.abc import Callable
from typing import Any

import torch

import fake_impls
from lora_ops import _compat
from lora_ops.ops import autograd, dispatch

_library = torch.library.Library("lora", "DEF")


def _handing_over(name: str) -> Callable[..., Any]:
    """Returns the autograd kernel of an op in `autograd.TRAINED`."""
    op = getattr(torch.ops.lora, name).default

    def kernel(keys: torch.DispatchKeySet, *args: Any, **scalars: Any) -> Any:
        if dispatch.needs_gradient(*args):
            return autograd.TRAINED[name](*args, **scalars)
        return _compat.call_below_autograd(op, keys, *args, **scalars)

    return kernel


def _skip_autograd(name: str, device: str, call: Callable[..., Any]) -> None:
    """Sends ordinary tensors on this kind of device straight to `call`, if they need no gradient.

    PyTorch's autograd layer would enter the dispatcher a second time, which takes a fifth of an eager call.
    """
    general = torch.library.get_kernel(f"lora::{name}", f"Autograd{device}")
    device_key, autograd_key = (getattr(torch.DispatchKey, key) for key in (device, f"Autograd{device}"))
    ordinary = torch.DispatchKeySet(device_key).add(autograd_key).raw_repr()

    def kernel(keys: torch.DispatchKeySet, *args: Any, **scalars: Any) -> Any:
        if keys.raw_repr() == ordinary:
            if not dispatch.needs_gradient(*args):
                return call(*args, **scalars)
            if name in autograd.TRAINED:
                return autograd.TRAINED[name](*args, **scalars)
        return general.call_boxed(keys, *args, **scalars)

    _library.impl(name, kernel, f"Autograd{device}", with_keyset=True)


def _register(name: str) -> None:
    fake, kernel, mutates = getattr(fake_impls, name), dispatch.kernel_of(name), dispatch.mutates(name)
    schema = torch.library.infer_schema(fake, mutates_args=["y"] if mutates else [])
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lora::{name}", fake, lib=_library)
    if mutates:
        return
    if name in autograd.TRAINED:
        _library.impl(name, _handing_over(name), "Autograd", with_keyset=True)
    else:
        save, formula = autograd.formula_of(name)
        torch.library.register_autograd(f"lora::{name}", formula, setup_context=save, lib=_library)
    for device in ("CPU", "CUDA"):
        _skip_autograd(name, device, kernel)


for _name in fake_impls.__all__:
    _register(_name)
