"""What is particular to transformers: its `Trainer`, and the models and callers that need special care.

Serving imports this package too, so the trainer, which needs accelerate, is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lora_ops.integrations.transformers.training.trainer import AdapterTrainerMixin, Trainer

__all__ = ["AdapterTrainerMixin", "Trainer"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.training.trainer"), name)
