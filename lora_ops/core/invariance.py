"""The switch for batch invariance. Each back end reads it at every call."""

import os

from lora_ops.core.arguments import require

VARIABLE = "LORA_OPS_BATCH_INVARIANT"

if (_given := os.environ.get(VARIABLE, "")) not in ("", "0", "1"):
    raise ValueError(f"{VARIABLE} must be 0 or 1, got {_given!r}")
is_on = _given == "1"


def set_batch_invariant(enabled: bool) -> None:
    """Make a row's bits depend on its input and its adapter alone, in every thread of this process.

    `LORA_OPS_BATCH_INVARIANT=1` turns it on from the start. A CUDA graph keeps the mode of its capture.

    Args:
        enabled: With True, the calls ignore tuned tables. They refuse tuning scalars, dropout, and tensors
            that the Triton kernels do not serve.
    """
    global is_on
    require("enabled", enabled, bool, "a bool")
    is_on = enabled


def refusal(cause: str) -> str:
    """Words the error for a call that cannot be batch-invariant."""
    return (
        f"batch invariance cannot be kept with {cause}. "
        f"To do without it, call lora_ops.set_batch_invariant(False) or unset {VARIABLE}"
    )
