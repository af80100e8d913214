"""What a module's parent does with it that keeps adapters from applying."""

import dis
import functools
import inspect
from typing import Any, NamedTuple

from torch import nn

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_METADATA = ("dtype", "device", "shape", "size", "is_cuda", "requires_grad")
# They give their linear layers [tokens, batch, features].
_TIME_FIRST = ("LongformerSelfAttention", "LEDEncoderSelfAttention", "XLNetFeedForward")


class Mentions(NamedTuple):
    """The attributes that a class's code mentions."""

    read: frozenset[str]  # a forward takes the values of their `weight`
    called: frozenset[str]  # they are called, or handed on


def mentions_of(module: Any) -> Mentions:
    """Nothing tells when a weight is read, short of replacing it, so this looks at the bytecode."""
    return _mentions(module.__class__)


@functools.cache
def _mentions(kind: type) -> Mentions:
    read, called = set(), set()
    for name, member in ((name, own) for base in kind.__mro__ for name, own in vars(base).items()):
        if not inspect.isfunction(member) or member.__module__ == nn.Module.__module__ or "init" in name:
            continue
        codes = [getattr(inspect.unwrap(member), "__code__", member.__code__)]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            loads = [own.argval if own.opname in _LOADS else None for own in dis.get_instructions(code)]
            for first, second, third in zip(loads, loads[1:], loads[2:], strict=False):
                if second not in ("weight", "bias"):
                    called.add(first)
                elif second == "weight" and third not in _METADATA and "forward" in name:
                    read.add(first)
    return Mentions(frozenset(filter(None, read)), frozenset(filter(None, called)))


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


def without_fused_paths(module: nn.Module) -> dict[str, object]:
    """The attributes that make PyTorch's encoder call its layers in eval mode too."""
    if isinstance(module, nn.TransformerEncoderLayer):
        return {"activation_relu_or_gelu": 0}
    return {"use_nested_tensor": False} if isinstance(module, nn.TransformerEncoder) else {}
