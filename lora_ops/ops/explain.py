"""Tells which kernels and configs a call gets, by catching its op on the way to the back end."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

import fake_impls
from lora_ops import _compat
from lora_ops.core.expert_layer import ExpertLayer
from lora_ops.core.operands import Operands
from lora_ops.core.steps import Steps
from lora_ops.ops import back_ends, forward, launchers

_TUNED_OPS = ("shrink", "expand", "add_lora", "fused_moe_lora", "linear", "moe")


def explain(call: Callable[..., object], /, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """Lists the kernels that `call(*args, **kwargs)` would run, in order, and runs none of them.

    Args:
        call: `linear`, `moe`, `add_lora_`, `add_moe_lora_`, `shrink`, `expand` or `expand_`, or an op under
            `torch.ops.lora` that takes tuning scalars.
        *args: Its arguments, which are checked.
        **kwargs: Its keyword arguments.

    Returns:
        A dict for each kernel, to which releases may add keys. `kernel` is "shrink", "expand", "chain",
            "base", "persistent", "packed", "gemm", "unpack", or "pytorch" for work that is left to PyTorch.
            `tiles` is its config, in the fields of a tuned table. `source` is "scalars", "folder", "shipped"
            or "rules", or None for PyTorch. `file` and `key` are the table that was used and the entry in it,
            or None. The kernels of `moe` also have `projection`, which is "w13" or "w2".
    """
    if not callable(call):
        raise TypeError(f"call must be a function such as lora_ops.linear, got {type(call).__name__}")
    with torch.no_grad(), _Recorder() as recorder:
        call(*args, **kwargs)
    if not recorder.has_seen_op:
        name = getattr(call, "__name__", type(call).__name__)
        raise ValueError(f"call must be a function that has a config, such as lora_ops.linear, got {name}")
    return recorder.listing.kernels


class _Listing(Steps):
    """Stands in for a back end, and lists its kernels. It writes nothing."""

    def __init__(self) -> None:
        self.kernels: list[dict[str, Any]] = []

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        pass

    def run(self, operands: Operands, scalars: Mapping[str, int]) -> None:
        if operands.x is not None and operands.y is not None:
            operands = operands._replace(y_overlaps_x=launchers.overlap(operands.x, operands.y))
        self.kernels += back_ends.to_explain(operands.batch.routing).explain(operands, scalars)

    def moe(self, layer: ExpertLayer, scalars: Mapping[str, int]) -> None:
        self.kernels += back_ends.to_explain(layer.x).explain_moe(layer, scalars)


class _Recorder(_compat.DispatchMode):
    """Runs the tuned ops on a `_Listing`."""

    def __init__(self) -> None:
        super().__init__()
        self.has_seen_op, self.listing = False, _Listing()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func.namespace != "lora" or name not in _TUNED_OPS:
            return func(*args, **kwargs)
        self.has_seen_op = True
        result = getattr(fake_impls, name)(*args, **kwargs)
        getattr(forward, name)(self.listing, *args, **kwargs)
        return result
