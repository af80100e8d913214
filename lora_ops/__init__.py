"""Multi-LoRA kernels for PyTorch: every row of a batch gets its own adapter, or none.

The names in `__all__`, those in `parallel.__all__` and the ops under `torch.ops.lora` are public. So are the
integrations that the manual names. Every other submodule is internal.
"""

from lora_ops import parallel
from lora_ops.core.invariance import set_batch_invariant
from lora_ops.functional import (
    Adapters,
    add_lora_,
    add_moe_lora_,
    expand,
    expand_,
    linear,
    moe,
    route,
    route_moe,
    shrink,
    shrink_embedding,
    with_lora,
)
from lora_ops.ops.explain import explain
from lora_ops.packed_weight import PackedWeight, pack_weight
from lora_ops.pool import attach

__version__ = "0.3.0"

__all__ = [
    "Adapters",
    "PackedWeight",
    "add_lora_",
    "add_moe_lora_",
    "attach",
    "expand",
    "expand_",
    "explain",
    "linear",
    "moe",
    "pack_weight",
    "parallel",
    "route",
    "route_moe",
    "set_batch_invariant",
    "shrink",
    "shrink_embedding",
    "with_lora",
]
