"""What a module's parent does with it that keeps adapters from applying."""

import dis
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_METADATA = ("dtype", "device", "shape", "size", "is_cuda", "requires_grad")
# The other path multiplies by the weight.
_CALLED_IF_QUANTISED = {("JambaMambaMixer", "dt_proj"), ("FalconMambaMixer", "dt_proj")}
_FUSED_INTO = {
    "to_q": ("to_qkv",),
    "add_q_proj": ("to_added_qkv",),
    **dict.fromkeys(("to_k", "to_v"), ("to_qkv", "to_kv")),
    **dict.fromkeys(("add_k_proj", "add_v_proj"), ("to_added_qkv", "to_added_kv")),
}
# They give their layers [tokens, batch, features].
_TIME_FIRST = ("LongformerSelfAttention", "LEDEncoderSelfAttention", "XLNetFeedForward", "XLNetModel")


class Mentions(NamedTuple):
    """What a class's code does with its submodules, by their paths from it."""

    read: frozenset[str]  # a method takes the values of their `weight`
    read_by_forward: frozenset[str]  # a forward does, or a method that one calls
    called: frozenset[str]  # they are called, or handed on


def mentions_of(module: Any) -> Mentions:
    """Nothing tells when a weight is read, short of replacing it, so this looks at the bytecode."""
    return _mentions(module.__class__)


@functools.cache
def _mentions(kind: type) -> Mentions:
    chains: dict[str, list[list[str]]] = defaultdict(list)
    for name, member in (item for base in kind.__mro__ for item in vars(base).items()):
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if (
            inspect.isfunction(function)
            and function.__module__ != nn.Module.__module__
            and "init" not in name
        ):
            chains[name] += _attribute_chains(
                getattr(inspect.unwrap(function), "__code__", function.__code__)
            )
    reached = [name for name in chains if "forward" in name]
    for name in reached:
        reached += {chain[0] for chain in chains[name] if chain[0] in chains}.difference(reached)

    def read_in(names: Iterable[str]) -> frozenset[str]:
        return frozenset(filter(None, (_weight_read_by(chain) for name in names for chain in chains[name])))

    called = {
        step
        for chain in itertools.chain.from_iterable(chains.values())
        for step, following in itertools.pairwise([*chain, ""])
        if following not in ("weight", "bias")
    }
    return Mentions(read_in(chains), read_in(reached), frozenset(called))


def _attribute_chains(code: CodeType) -> Iterator[list[str]]:
    """Each `a.b.c` in the code, as ["b", "c"]."""
    instructions = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for is_load, run in itertools.groupby(instructions, lambda step: step.opname in _LOADS):
        if is_load:
            yield [step.argval for step in run]
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _attribute_chains(inner)


def _weight_read_by(chain: list[str]) -> str | None:
    """The path of the module whose weight's values this chain takes."""
    if "weight" not in chain:
        return None
    place = chain.index("weight")
    return None if set(chain[place + 1 : place + 2]) & set(_METADATA) else ".".join(chain[:place])


def ancestors(model: nn.Module, path: str) -> Iterator[tuple[nn.Module, str]]:
    """Each module above this one, nearest first, and the path from there."""
    steps = path.split(".")
    for depth in reversed(range(len(steps))):
        yield model.get_submodule(".".join(steps[:depth])), ".".join(steps[depth:])


def readers(model: nn.Module, path: str) -> list[nn.Module]:
    """The modules whose forward may use this one's weight in place of calling it."""
    return [module for module, rest in ancestors(model, path) if rest in mentions_of(module).read_by_forward]


def only_reader(model: nn.Module, path: str) -> nn.Module | None:
    """The parent, if it uses this module's weight and never calls the module."""
    (parent, name), module = next(ancestors(model, path)), model.get_submodule(path)
    if isinstance(parent, nn.MultiheadAttention):
        return parent
    if (type(parent).__name__, name) in _CALLED_IF_QUANTISED:
        return None if hasattr(parent.config, "_is_quantized") else parent
    mentions = mentions_of(parent)
    # A forward may have other objects call the module, so only a parent with none is judged by all its code.
    read = mentions.read if type(parent).forward is nn.Module.forward else mentions.read_by_forward
    if name not in read - mentions.called or not hasattr(module, "in_features"):
        return None
    # A module that has a second parent may be called by that one.
    owners = sum(other is module for _, other in model.named_modules(remove_duplicate=False))
    return parent if owners == 1 else None


def is_fused_away(parent: nn.Module, name: str) -> bool:
    """Whether diffusers' `fuse_qkv_projections` has copied this layer's weight into one that runs instead."""
    fused = _FUSED_INTO.get(name, ())
    return getattr(parent, "fused_projections", False) and any(hasattr(parent, other) for other in fused)


def may_be_fused(parent: nn.Module, name: str) -> bool:
    return name in _FUSED_INTO and hasattr(parent, "fuse_projections")


def forward_of(module: Any) -> Any:
    """The function of the method, under any hook of accelerate. None if something else wraps it."""
    return getattr(module._old_forward if "_hf_hook" in vars(module) else module.forward, "__func__", None)


def has_another_forward(parent: nn.Module) -> bool:
    """As `kernelize` binds one, which may read the weights of the parent's experts and never call them."""
    return forward_of(parent) not in (None, type(parent).forward)


def is_time_first(parent: nn.Module) -> bool:
    if isinstance(parent, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
        return not parent.self_attn.batch_first
    return type(parent).__name__ in _TIME_FIRST


def around_time_first(model: nn.Module) -> set[nn.Module]:
    """The modules that contain an attention or a recurrent layer without `batch_first`."""
    return {
        ancestor
        for path, module in model.named_modules()
        if path and getattr(module, "batch_first", True) is False
        for ancestor, _ in ancestors(model, path)
    }


def nearest_model(model: nn.Module, path: str) -> nn.Module:
    """The innermost Hugging Face model around a module, or else the whole model."""
    above = (module for module, _ in ancestors(model, path))
    return next((module for module in above if hasattr(module, "save_pretrained")), model)


def without_fused_paths(module: nn.Module) -> dict[str, object]:
    """The attributes that make PyTorch's encoder call its layers in eval mode too."""
    if isinstance(module, nn.TransformerEncoderLayer):
        return {"activation_relu_or_gelu": 0}
    return {"use_nested_tensor": False} if isinstance(module, nn.TransformerEncoder) else {}
