"""Runs a call under its plan, and falls back when the plan's tiles do not fit the GPU."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources, PTXASError

from lora_ops.kernels import device
from lora_ops.tuning import lookup
from lora_ops.tuning.configs import Call, Config, Plan

_Result = TypeVar("_Result")
# Both are raised before the kernel starts. The assembler gives up on too few registers.
_MISFITS = (OutOfResources, PTXASError)
_UNFORCED = Config()


def run_planned(
    launch: Callable[[Plan, bool], _Result],
    call: Call,
    tensor: Tensor,
    shrink: Config = _UNFORCED,
    expand: Config = _UNFORCED,
) -> _Result:
    """Gives `launch` the call's plan and whether to use dependent launch, on the tensor's device.

    It can be tried again after a misfit: only its last kernel writes to anything that the caller holds.
    """
    with torch.cuda.device_of(tensor):
        target = device.target_of(tensor.device)
        plan = lookup.plan(call, target, shrink, expand)
        try:
            return launch(plan, target.has_dependent_launch)
        except _MISFITS as error:
            entries, reason = lookup.refuse(plan, call, target, shrink, expand), _reason(error)
            scalars = _spelled(shrink=shrink, expand=expand)
            # Another thread may have refused the same plan first.
            if not entries and lookup.plan(call, target, shrink, expand) == plan:
                if scalars:
                    raise ValueError(f"the tiles of {scalars} do not fit this GPU: {reason}") from error
                raise
    if not scalars:
        lookup.warn_of(entries, reason)
    result = run_planned(launch, call, tensor, shrink, expand)
    # With scalars, only now is it known that they alone were not to blame.
    lookup.warn_of(entries, f"with {scalars}, {reason}")
    return result


def _spelled(**forced: Config) -> str:
    """Triton does not know the names of our scalars."""
    return ", ".join(
        f"{kernel}_{name}={value}"
        for kernel, tiles in forced.items()
        for name, value in tiles._asdict().items()
        if value
    )


def _reason(error: Exception) -> str:
    if isinstance(error, OutOfResources):
        return f"they need {error.required} of {error.name}, and it has {error.limit}"
    return str(error)
