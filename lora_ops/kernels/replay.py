"""Repeats a call's launches for later calls with the same shapes, strides, dtypes and alignments.

An eager call spends most of its host time on checking its arguments, looking up its plan and bundling what
the kernels take, and none of that depends on a tensor's values or address. So the first call is watched. If
it only allocates or zeroes memory and launches our kernels or a GEMM, later ones do that with their tensors.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lora_ops import _compat
from lora_ops.kernels import launch
from lora_ops.ops import invariance
from lora_ops.tuning import lookup
from lora_ops.tuning.arithmetic import cdiv

_Result = TypeVar("_Result", bound=Tensor | Sequence[Tensor])

_MOST_KNOWN = 1 << 14
_ALIGNMENT = 512
_ALLOCATIONS = ("empty", "new_empty", "empty_strided")
_GEMMS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.out: torch.mm,
    torch.ops.aten.addmm.out: torch.addmm,
}


class _Recording(NamedTuple):
    """Its tensors are numbered: the call's own, those that it allocates, and parts of any of these.

    The first allocations are its results. The last holds all scratch that is passed by address alone.
    """

    allocations: list[Callable[[], Tensor]]
    parts: list[tuple[int, int]]  # each is so many bytes past the address at that place in the list below
    # Each takes the tensors and their addresses, in one list that alternates.
    launches: list[tuple[Callable[..., None], Callable[[list[Any]], Sequence[Any]]]]
    aliases: list[tuple[int, int]]  # places in that list whose addresses were the same, and must be again
    result: Callable[[list[Any]], Any]


known: dict[tuple[Any, ...], _Recording | None] = {}


class _View(NamedTuple):
    """A tensor that PyTorch is given, and needs more of than the address."""

    tensor: Tensor


class _Watch(_compat.DispatchMode):
    def __init__(self, launches: list[Any]) -> None:
        super().__init__()
        self.launches = launches
        self.allocated: list[Tensor] = []  # held, so that no two share an address
        self.origins: dict[int, int] = {}  # the address of a view that starts inside a tensor, and that one's
        self.saw_work = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _ALLOCATIONS:
            self.allocated.append(result)
        elif func is torch.ops.aten.new_zeros.default:
            self.allocated.append(result)
            self.launches.append((Tensor.zero_, (_View(result),)))
        elif func is torch.ops.aten.addmm_.default and not kwargs:
            self.launches.append((Tensor.addmm_, tuple(map(_View, args))))
        elif func in _GEMMS and kwargs.keys() == {"out"}:
            views = tuple(map(_View, (kwargs["out"], *args)))
            self.launches.append((lambda out, *operands: _GEMMS[func](*operands, out=out), views))
        elif func.is_view and _shares_memory(result, args[0]):
            start = args[0].data_ptr()
            origin = self.origins.get(start, start)
            for address in {view.data_ptr() for view in _listed(result)} - {start}:
                self.saw_work |= self.origins.setdefault(address, origin) != origin
        else:
            self.saw_work = True
        return result


def _listed(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _shares_memory(result: Tensor | Sequence[Tensor], source: Tensor) -> bool:
    """In inference mode `reshape`, `contiguous` and `to` arrive whole, and pass for views when they copy."""
    start = source.untyped_storage().data_ptr()
    return all(own.untyped_storage().data_ptr() == start for own in _listed(result))


def _builder(value: Any, place_of: Callable[[Tensor], int]) -> Callable[[list[Any]], Any] | None:
    """What makes this argument for another call. None if it stays the same."""
    if isinstance(value, Tensor):
        return operator.itemgetter(2 * place_of(value) + 1)
    if isinstance(value, _View):
        whole, shape, strides = 2 * place_of(value.tensor), value.tensor.shape, value.tensor.stride()
        return lambda tensors: tensors[whole].as_strided(shape, strides)
    if hasattr(value, "block_shape"):
        kind, fields, place = type(value), vars(value) | {"base": None}, 2 * place_of(value.base)

        def descriptor(tensors: list[Any]) -> Any:
            made = object.__new__(kind)
            made.__dict__ = fields | {"base": tensors[place]}
            return made

        return descriptor
    builders = [_builder(member, place_of) for member in value] if isinstance(value, tuple) else []
    changing = [(index, builder) for index, builder in enumerate(builders) if builder]
    if not changing:
        return None
    fixed = [None if builder else member for member, builder in zip(value, builders, strict=True)]

    def bundle(tensors: list[Any]) -> tuple[Any, ...]:
        members = fixed.copy()
        for index, builder in changing:
            members[index] = builder(tensors)
        return tuple(members)

    return bundle


def _record(call: Callable[[], _Result], given: list[Tensor]) -> tuple[_Result, _Recording | None]:
    with launch.listed() as launches, _Watch(launches) as watch:
        result = call()
    addresses = [tensor.data_ptr() for tensor in given]
    results, whole = _listed(result), {own.data_ptr(): own.nbytes for own in watch.allocated}
    # A view that starts where another tensor does could be taken for that one.
    is_ambiguous = not watch.origins.keys().isdisjoint([*addresses, *whole])
    # Where the caller has turned dispatch modes off, the watch sees nothing, not even the results.
    are_whole = all(whole.pop(own.data_ptr(), None) == own.nbytes for own in results)
    if watch.saw_work or not launches or is_ambiguous or not are_whole:
        return result, None
    firsts = [addresses.index(address) for address in addresses]
    aliases = [(2 * first + 1, 2 * place + 1) for place, first in enumerate(firsts) if first != place]
    passed = [leaf for _, arguments in launches for leaf in launch.leaves_of(arguments)]
    described = {own.base.data_ptr() for own in passed if hasattr(own, "block_shape")}
    described |= {own.tensor.data_ptr() for _, values in launches for own in values if type(own) is _View}
    used = described | {own.data_ptr() for own in passed if isinstance(own, Tensor)}
    views = {address: watch.origins[address] for address in used - described if address in watch.origins}
    used = used - views.keys() | set(views.values())
    scratch = [own for own in watch.allocated if own.data_ptr() in used and own.data_ptr() in whole]
    apart = [*results, *(own for own in scratch if own.data_ptr() in described)]
    parts = [own for own in scratch if own.data_ptr() not in described]
    sizes = [cdiv(own.untyped_storage().nbytes(), _ALIGNMENT) * _ALIGNMENT for own in parts]
    allocations: list[Callable[[], Tensor]] = [
        functools.partial(torch.empty_strided, own.shape, own.stride(), dtype=own.dtype, device=own.device)
        for own in apart
    ]
    allocations.append(functools.partial(torch.empty, sum(sizes), dtype=torch.uint8, device=apart[0].device))
    addresses += [*(own.data_ptr() for own in apart), -1, *(own.data_ptr() for own in parts)]
    if not used <= set(addresses) or not all(runner for runner, _ in launches):
        return result, None
    starts = [(-1, offset) for offset in [0, *itertools.accumulate(sizes)][:-1]]
    starts += [(origin, address - origin) for address, origin in views.items()]
    addresses += views
    kind: Any = type(result)
    first = 2 * len(given)
    places = slice(first, first + 2 * len(results), 2)
    builders: list[Any] = [
        _builder(arguments, lambda tensor: addresses.index(tensor.data_ptr())) for _, arguments in launches
    ]
    return result, _Recording(
        allocations,
        [(2 * addresses.index(origin) + 1, offset) for origin, offset in starts],
        [(runner, build) for (runner, _), build in zip(launches, builders, strict=True)],
        aliases,
        operator.itemgetter(first) if isinstance(result, Tensor) else lambda tensors: kind(tensors[places]),
    )


def replayed(
    call: Callable[..., _Result], arguments: tuple[Any, ...], check: Callable[..., object] = lambda *_: None
) -> _Result:
    """`call(*arguments)`, of tensors, strings, None and lists of tensors or ints. It writes only results.

    `check(*arguments)` comes first unless this is a repeat. It is not watched, so what it allocates is freed.
    """
    tensors: list[Any] = []
    traits: list[Any] = [call, lookup.plan, invariance.is_on, torch.cuda.current_device()]
    for argument in arguments:
        if type(argument) is str or (type(argument) is list and argument and type(argument[0]) is int):
            traits.append(tuple(argument))
            continue
        for tensor in argument if type(argument) is list else () if argument is None else (argument,):
            address = tensor.data_ptr()
            tensors += tensor, address
            traits += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address % 16
        traits.append(None)
    key = tuple(traits)
    recording = known.get(key)
    if recording and all(tensors[first] == tensors[second] for first, second in recording.aliases):
        for allocate in recording.allocations:
            tensor = allocate()
            tensors += tensor, tensor.data_ptr()
        for place, offset in recording.parts:
            tensors += None, tensors[place] + offset
        for runner, build in recording.launches:
            runner(*build(tensors))
        return recording.result(tensors)
    check(*arguments)
    if (key in known and not recording) or tensors[0].get_device() != torch.cuda.current_device():
        return call(*arguments)
    result, recording = _record(functools.partial(call, *arguments), tensors[::2])
    if len(known) >= _MOST_KNOWN:
        known.clear()
    known[key] = recording
    return result
