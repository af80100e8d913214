"""What the GPU under a tensor offers."""

import functools
import os

import torch
from torch import Tensor

from lora_ops import _compat
from lora_ops.core.target import Target

# The features that the kernels use on each architecture. Others have some of them too, but no kernel has
# been run with them there.
_FEATURES = {"sm90": ("has_tma", "has_dependent_launch", "has_wgmma", "has_fp8_mma")}


@functools.cache
def target_of(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip is None:
        architecture = f"sm{properties.major}{properties.minor}"
    else:
        architecture = properties.gcnArchName.partition(":")[0]
    features = dict.fromkeys(_FEATURES.get(architecture, ()), True)
    if os.environ.get("LORA_OPS_DISABLE_PDL", "") not in ("", "0"):
        features["has_dependent_launch"] = False
    sizes = properties.multi_processor_count, _compat.shared_memory_of(device)
    return Target(*sizes, **features, name=properties.name, architecture=architecture)


def suits_tma(matrix: Tensor) -> bool:
    """Tells whether TMA can read a matrix: its rows must be contiguous, disjoint, and aligned to 16 bytes."""
    row_stride, column_stride = matrix.stride()
    is_aligned = matrix.data_ptr() % 16 == 0 and row_stride * matrix.itemsize % 16 == 0
    return is_aligned and column_stride == 1 and row_stride >= matrix.shape[1] > 0
