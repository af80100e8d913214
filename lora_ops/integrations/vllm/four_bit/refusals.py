"""Stops a worker from saving, hashing or zeroing a model whose 4-bit weights are no longer its parameters."""

import functools
from collections.abc import Callable
from typing import Any

from lora_ops.integrations.engine.switch import ADD_ON
from lora_ops.integrations.vllm.plugin import SWITCH

# Each goes through the parameters, and would skip our copies without an error.
_METHODS = ("save_sharded_state", "save_tensorized_model", "compute_weight_checksums", "reset_weights")


def guard(worker: Any) -> None:
    for name in _METHODS:
        if (method := getattr(worker, name, None)) is not None:
            setattr(worker, name, functools.partial(_unless_packed, worker, name, method))


def _unless_packed(worker: Any, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(hasattr(module, "lora_ops_projections") for module in worker.get_model().modules()):
        raise RuntimeError(
            f"{name} would miss the 4-bit weights that lora-ops holds in its own layout: "
            f"start with {SWITCH.variable}={ADD_ON} to keep vLLM's"
        )
    return method(*args, **kwargs)
