"""The two ways into an op: from PyTorch's dispatcher, and past it where it would have nothing to do."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fake_impls
from lora_ops import _compat
from lora_ops.ops import back_ends, backward, forward, launchers, routing

PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
# What `launchers.flatten` leaves of arguments that the dispatcher would pass on unchanged.
_PLAIN_OTHERS = frozenset({type(None), type(Tensor), tuple, int, bool, str})


def implementation_of(name: str) -> Callable[..., Any]:
    """Finds the function that takes a back end, and then the arguments of the op's fake."""
    return next(getattr(module, name) for module in (forward, backward, routing) if hasattr(module, name))


def mutates(name: str) -> bool:
    """Tells whether an op writes in place, which it does when its first parameter is `y`."""
    return next(iter(inspect.signature(getattr(fake_impls, name)).parameters)) == "y"


def needs_gradient(*arguments: Any) -> bool:
    return torch.is_grad_enabled() and _compat.any_requires_grad(*arguments)


def kernel_of(name: str) -> Callable[..., Any]:
    """Returns what the dispatcher calls for an op, on every device."""
    fake, implementation = getattr(fake_impls, name), implementation_of(name)

    def in_place(*arguments: Any, **scalars: int) -> None:
        if needs_gradient(*arguments):
            fake(*arguments, **scalars)  # refuses it, which a launcher would not
        back_ends.run(implementation, fake, arguments, scalars, writes_first=True)
        torch.autograd.graph.increment_version(arguments[0])

    def returning(*arguments: Any, **scalars: int) -> Any:
        result = back_ends.run(implementation, fake, arguments, scalars)
        # Autograd would forbid the caller to change a view in place.
        return result.detach() if isinstance(result, Tensor) and _compat.is_view(result) else result

    return in_place if mutates(name) else returning


def shortcut_to(name: str, trained: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Returns a function that calls an op, on positional arguments whose Python types have been checked.

    The dispatcher takes as long as a launch. So a plain eager call on a GPU goes straight to its launcher:
    one with ordinary tensors, no gradient, and nothing that traces, profiles or intercepts ops. If such a
    call needs a gradient, it goes to `trained`, which is where the op's autograd kernel would send it.
    """
    fake, implementation, is_in_place = getattr(fake_impls, name), implementation_of(name), mutates(name)

    def call(*arguments: Any) -> Any:
        if (
            not torch.compiler.is_dynamo_compiling()
            and back_ends.uses_kernels(arguments[0])
            and _compat.is_dispatcher_idle()
        ):
            tensors, others = flat = launchers.flatten(arguments)
            if (
                PLAIN_TENSORS.issuperset(map(type, tensors))
                and _PLAIN_OTHERS.issuperset(map(type, others))
                and ((layouts := launchers.known_layouts(tensors)) or not _compat.any_is_lazy(tensors))
            ):
                # Asked of the flat list, since PyTorch would not look into a tuple of slices.
                if not needs_gradient(tensors):
                    result = launchers.run(
                        implementation, fake, arguments, back_ends.NO_SCALARS, flat, is_in_place, layouts
                    )
                    if is_in_place:
                        torch.autograd.graph.increment_version(arguments[0])
                    return result
                if trained is not None:
                    return trained(*arguments)
        return getattr(torch.ops.lora, name).default(*arguments)

    return call
