"""Notices changes to the model that would make an adapter silently wrong."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lora_ops.pool import patches, torch_internals
from lora_ops.pool.choice.choice import Choice
from lora_ops.pool.layers import parents
from lora_ops.pool.layers.base import AdaptedLayer, Values
from lora_ops.pool.store.adapter import Digests

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_ROWS = 4096
_FORWARD = operator.attrgetter("forward")


class _Members:
    """The entries that some dicts have now."""

    def __init__(self, tables: Iterable[Mapping[str, object]]) -> None:
        entries = [(table, name) for table in tables for name, _ in table.items()]
        self._tables, self._names = [table for table, _ in entries], [name for _, name in entries]
        self._members = [table[name] for table, name in entries]

    def have_changed(self) -> bool:
        """Every call of the model asks this, so the loop is not Python's."""
        try:
            return any(map(operator.is_not, map(operator.getitem, self._tables, self._names), self._members))
        except KeyError:
            return True


class ReplacedLayers:
    """Refuses adapters whose layers no longer run our forward, as after `resize_token_embeddings`."""

    def __init__(self, model: nn.Module, layers: Mapping[nn.Module, AdaptedLayer]) -> None:
        self._model, self._layers = model, layers
        experts = [layer.path for layer in layers.values() if layer.holds_experts]
        self._parents = {path: model.get_submodule(path.rpartition(".")[0]) for path in experts}
        places = {layer.path: layer.path.rpartition(".") for layer in layers.values()}
        self._attentions = {
            path: (parent, name)
            for path, (above, _, name) in places.items()
            if parents.may_be_fused(parent := model.get_submodule(above), name)
        }
        self._look()

    def _look(self) -> None:
        modules = set(self._model.modules())
        layers = dict(self._layers)
        self._gone = {
            layer.path: layer.path if module not in modules else f"the forward of {layer.path}"
            for module, layer in layers.items()
            if module not in modules or patches.has_lost_forward(module)
        }
        self._children = _Members(map(torch_internals.children_of, modules))
        self._forwards = list(layers), list(map(_FORWARD, layers))

    def _has_changed(self) -> bool:
        modules, forwards = self._forwards
        return (
            len(modules) != len(self._layers)
            or any(map(operator.is_not, map(_FORWARD, modules), forwards))
            or self._children.have_changed()
        )

    def check(self, paths: Mapping[str, None]) -> None:
        if paths and self._has_changed():
            self._look()
        for path, what in self._gone.items():
            if path in paths:
                raise ValueError(f"{what} was replaced after attach: detach, and attach again")
        for path, parent in self._parents.items():
            if path in paths and parents.has_another_forward(parent):
                raise ValueError(f"{path}: its parent's forward was replaced, and may not call its experts")
        for path, (parent, name) in self._attentions.items():
            if path in paths and parents.is_fused_away(parent, name):
                raise ValueError(
                    f"{path} is no longer called, since fuse_qkv_projections has copied its weight, so the "
                    "adapter would have no effect there: leave the projections unfused"
                )

    def __call__(self, choice: Choice) -> None:
        self.check(choice.paths)


class _Seen(NamedTuple):
    parameters: _Members
    tensors: list[Tensor]
    versions: list[int]
    digests: list[Tensor]
    checksums: list[list[int]]  # by layer


class BaseWeights:
    """The base's tensors that an adapter's gains and shifts were computed from."""

    def __init__(self, name: str, adapter: Mapping[AdaptedLayer, Values], has_dora: bool) -> None:
        self._name, self._has_dora = name, has_dora
        self._layers = [layer for layer, values in adapter.items() if "gain" in values]
        self._seen = self._look()

    def _look(self) -> _Seen:
        by_layer = [
            [
                parameter
                for name, parameter in layer.module.named_parameters()
                if self._has_dora or name == "bias"
            ]
            for layer in self._layers
        ]
        tensors = [parameter for found in by_layer for parameter in found if not parameter.is_inference()]
        return _Seen(
            _Members(torch_internals.parameters_of(layer.module) for layer in self._layers),
            tensors,
            list(map(torch_internals.version_of, tensors)),
            _joined_digests(tensors, {}),
            [[_checksum(parameter) for parameter in found] for found in by_layer],
        )

    def check(self, digests: Digests | None) -> None:
        """Raises if they have other values now. Without `digests` it trusts their versions."""
        seen = self._seen
        if (
            seen.parameters.have_changed()
            or seen.versions != list(map(torch_internals.version_of, seen.tensors))
            or (digests is not None and _have_other_digests(seen, digests))
        ):
            # The same values may have been loaded again.
            latest = self._look()
            for layer, was, now in zip(self._layers, seen.checksums, latest.checksums, strict=True):
                if was != now:
                    raise ValueError(
                        f"the weights of {layer.path} have changed since {self._name!r} was loaded, and its "
                        "DoRA norms or its biases were computed from them: load it again"
                    )
            self._seen = latest


def _have_other_digests(seen: _Seen, digests: Digests) -> bool:
    """A write through `.data`, as by PEFT's merge, changes no version. Asking waits for the device."""
    if any(joined.is_cuda for joined in seen.digests) and torch.cuda.is_current_stream_capturing():
        return False
    now = _joined_digests(seen.tensors, digests)
    return len(now) != len(seen.digests) or not all(
        old.device == new.device and torch.equal(old, new) for old, new in zip(seen.digests, now, strict=True)
    )


def _joined_digests(parameters: Iterable[Tensor], digests: Digests) -> list[Tensor]:
    """One tensor for each device and width of element. It adds to `digests` those that it has to compute."""
    groups: dict[tuple[torch.device, int], list[Tensor]] = defaultdict(list)
    for parameter in parameters:
        if id(parameter) not in digests:
            digests[id(parameter)] = _digest(parameter)
        groups[parameter.device, parameter.itemsize] += digests[id(parameter)]
    return [torch.cat(parts) for parts in groups.values() if parts]


def _digest(parameter: Tensor) -> list[Tensor]:
    """The first row, the first column and each row's wrapping sum, which take one read and no cast."""
    if (words := _words(parameter)) is None:
        return []
    return [words[0], words[:, 0], words.sum(1, dtype=words.dtype)]


def _checksum(parameter: Tensor) -> int:
    """Of the bits of each row and each column."""
    words = _words(parameter)
    return 0 if words is None else hash(tuple(torch.cat([words.sum(0), words.sum(1)]).tolist()))


def _words(parameter: Tensor) -> Tensor | None:
    """A parameter's bits as a matrix of integers. A tensor subclass may not show them."""
    data = parameter.data
    if type(data) is not Tensor or not data.numel():
        return None
    words = torch.atleast_2d(data).flatten(1).view(_INTEGERS[data.itemsize])
    # A packed weight may be one long column.
    return words.reshape(math.gcd(len(words), _MOST_ROWS), -1) if words.shape[1] == 1 else words
