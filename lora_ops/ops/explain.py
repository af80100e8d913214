"""Tells which kernels and tiles a call gets, by catching its op on the way to the back end."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import fake_impls
from lora_ops import torch_backend
from lora_ops.ops import registration

_TUNED_OPS = ("shrink", "expand", "add_lora", "fused_moe_lora", "linear")


def explain(call: Callable[..., object], /, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """The kernels that `call(*args, **kwargs)` would run, in order. None of them is compiled or run.

    call: `linear`, `add_lora_`, `add_moe_lora_`, `shrink`, `expand` or `expand_`, or an op under
    `torch.ops.lora` that takes tuning scalars. Each kernel is a dict, to which releases may add keys:

    kernel: "shrink", "expand", "chain", "base", or "pytorch" for work that is left to PyTorch.
    tiles: the fields that a tuned table would have for it.
    source: "scalars", "folder", "shipped" or "rules"; None for PyTorch.
    file, key: the table that was used and the entry in it, or None.
    """
    if not callable(call):
        raise TypeError(f"call must be a function such as lora_ops.linear, got {type(call).__name__}")
    with torch.no_grad(), _Catching() as caught:
        call(*args, **kwargs)
    if not caught.ops:
        name = getattr(call, "__name__", type(call).__name__)
        raise ValueError(f"call must be a function that has tiles, such as lora_ops.linear, got {name}")
    return [step for name, arguments in caught.ops for step in _describe(name, arguments)]


class _Catching(TorchDispatchMode):
    """Gives a tuned op's arguments to its fake, which checks them and writes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[tuple[str, dict[str, Any]]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first use imports the compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace != "lora" or name not in _TUNED_OPS:
            return func(*args, **kwargs)
        fake = getattr(fake_impls, name)
        self.ops.append((name, inspect.signature(fake).bind(*args, **kwargs).arguments))
        return fake(*args, **kwargs)


def _runs_on_triton(routing: Tensor) -> bool:
    return routing.is_cuda and registration.gpu_back_end() is not torch_backend


def _describe(name: str, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    if not _runs_on_triton(arguments["routing"]):
        return [{"kernel": "pytorch", "tiles": {}, "source": None, "file": None, "key": None}]
    from lora_ops.kernels.describing import describe  # imports Triton

    return describe(name, arguments)
