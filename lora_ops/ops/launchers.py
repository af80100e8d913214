"""Keeps a launcher for each kind of call that the Triton kernels have served.

Two calls are of one kind if their tensors agree in shapes, strides, dtypes, devices and alignments, and all
else is equal. The first call of a kind is checked and prepared. Later ones only allocate and launch.
"""

import importlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from fake_impls.routing_checks import LABEL
from lora_ops import _compat
from lora_ops.core import invariance

# A launcher takes a few KB. A server meets a new kind for each layer shape and number of rows.
_MOST_LAUNCHERS = 1 << 13

_launchers: dict[tuple[Any, ...], Callable[[Sequence[Tensor], Sequence[int]], Any]] = {}

# For calls that agree in their first two shapes: the latest layouts, each with its guard.
_MOST_GUARDS = 32
_guards: dict[tuple[Any, ...], tuple[tuple[Callable[..., bool], str], ...]] = {}

only_compiles = ContextVar("only_compiles", default=False)  # inside `precompiling`


def forget() -> None:
    """Makes every call prepare anew, as it must after the tables or the target have changed."""
    _launchers.clear()


def flatten(arguments: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    """Splits an op's arguments into its tensors, and a description of the rest and of the tensors' places."""
    tensors: list[Tensor] = []
    others: list[Any] = []
    for argument in arguments:
        if argument is None:
            others.append(None)
        elif isinstance(argument, Tensor):
            tensors.append(argument)
            others.append(Tensor)
        elif isinstance(argument, (list, tuple)):
            if argument and type(argument[0]) is int:
                others.append(tuple(argument))
            else:
                tensors += argument
                others.append(("tensors", len(argument)))
        else:
            others.append(argument)
    return tensors, others


def run(
    implementation: Callable[..., Any],
    check: Callable[..., Any],
    arguments: Sequence[Any],
    scalars: Mapping[str, int],
    flat: tuple[list[Tensor], list[Any]],
    writes_first: bool = False,
    layouts: Hashable = None,
) -> Any:
    """Does what `implementation(back_end, *arguments, **scalars)` does, on the Triton back end.

    `check` takes the same arguments, and runs before a call is prepared. `flat` is from `flatten`.
    `writes_first` says that the first tensor is written while the second may be read.
    `layouts` is from `known_layouts`, if the caller has asked it.
    """
    tensors, others = flat
    addresses = list(map(Tensor.data_ptr, tensors))
    overlaps = writes_first and overlap(*tensors[:2])
    misalignments = math.gcd(16, *addresses) < 16 and tuple(address % 16 for address in addresses)
    kind = (
        implementation, overlaps, layouts or known_layouts(tensors) or _new_layouts(tensors), misalignments,
        *others, *scalars.items(), *[getattr(tensor, LABEL, None) for tensor in tensors],
    )  # fmt: skip
    return launch(kind, implementation, check, arguments, scalars, tensors, addresses, overlaps)


def known_layouts(tensors: Sequence[Tensor]) -> str | None:
    """Describes tensors that are like those of an earlier launch, and so have their values in memory."""
    for is_like, layouts in _guards.get(_outline(tensors), ()):
        if is_like(*tensors):
            return layouts
    return None


def _outline(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return len(tensors), tensors[0].shape, tensors[1].shape if len(tensors) > 1 else None


def _new_layouts(tensors: Sequence[Tensor]) -> Hashable:
    """Describes the tensors' shapes, strides, dtypes and devices, and keeps a guard that knows them again."""
    found = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()) for tensor in tensors]
    # No guard passes one tensor in two places, and none may pass a lazy one.
    if len(set(map(id, tensors))) < len(tensors) or _compat.any_is_lazy(tensors):
        return tuple(found)
    outline, layouts = _outline(tensors), repr(found)  # A string keeps its hash.
    if len(_guards) >= _MOST_LAUNCHERS:
        _guards.clear()
    _guards[outline] = (*_guards.get(outline, ())[-_MOST_GUARDS:], (_compat.guard_for(tensors), layouts))
    return layouts


def launch(
    kind: tuple[Any, ...],
    implementation: Callable[..., Any],
    check: Callable[..., Any],
    arguments: Sequence[Any],
    scalars: Mapping[str, int],
    tensors: Sequence[Tensor],
    addresses: Sequence[int],
    overlaps: bool = False,
) -> Any:
    """Runs the launcher of a kind of call, which `kind` must tell from all others. See `run`."""
    if 0 in addresses:
        _refuse_freed(tensors)
    key = kind, invariance.is_on, _compat.has_launch_hooks()
    if (launcher := _launchers.get(key)) is None:
        check(*arguments, **scalars)
        back_end = importlib.import_module("lora_ops.ops.triton_back_end")
        if (launcher := back_end.prepare(implementation, arguments, scalars, overlaps)) is None:
            return _zeros(check(*arguments, **scalars))
        if len(_launchers) >= _MOST_LAUNCHERS:
            forget()
        _launchers[key] = launcher
    if only_compiles.get():  # A launch would read what earlier ops have not written, such as a routing.
        return _zeros(check(*arguments, **scalars))
    return launcher(tensors, addresses)


def _refuse_freed(tensors: Sequence[Tensor]) -> None:
    """Raises for a tensor with elements and no memory. A kernel's read of it would end the CUDA context."""
    for tensor in tensors:
        if tensor.numel() and not tensor.data_ptr() and not tensor.is_meta:
            raise ValueError(
                f"an argument of shape {list(tensor.shape)} has no memory: its storage was freed, as FSDP "
                "frees a parameter's outside its module's forward pass"
            )


def _zeros(results: Any) -> Any:
    """Fills a fake's results, for a call that was only to compile."""
    return _compat.map_tensors(Tensor.zero_, results)


def overlap(one: Tensor, other: Tensor) -> bool:
    """Tells whether two tensors' ranges of addresses meet."""
    return one.data_ptr() < _end(other) and other.data_ptr() < _end(one)


def _end(tensor: Tensor) -> int:
    """Finds the address behind a tensor's last element."""
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize
