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
_ADA_SHARED_MEMORY = 99 * 1024  # the least of any NVIDIA GPU from Ampere on


@functools.cache
def target_of(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip is None:
        architecture = f"sm{properties.major}{properties.minor}"
    else:
        architecture = properties.gcnArchName.partition(":")[0]
    features = dict.fromkeys(_FEATURES.get(architecture, ()), True)
    features["has_async_copy"] = torch.version.hip is None and properties.major >= 8
    if _is_set("LORA_OPS_DISABLE_PDL"):
        features["has_dependent_launch"] = False
    sizes = properties.multi_processor_count, _compat.shared_memory_of(device)
    target = Target(*sizes, **features, name=properties.name, architecture=architecture)
    if target.has_wgmma and _is_set("LORA_OPS_LIKE_AMPERE"):
        os.environ["DISABLE_MMA_V3"] = "1"  # Triton reads it at each compile
        return like_ampere(target)
    return target


def like_ampere(hopper: Target) -> Target:
    """Returns a Hopper GPU with only what every GPU from Ampere on has. No table of Hopper's is for it."""
    return Target(
        hopper.multiprocessors,
        _ADA_SHARED_MEMORY,
        name=f"{hopper.name} like Ampere",
        architecture=f"{hopper.architecture}_like_ampere",
        has_async_copy=True,
    )


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def suits_tma(matrix: Tensor) -> bool:
    """Tells whether TMA can read a matrix: its rows must be contiguous, disjoint, and aligned to 16 bytes."""
    row_stride, column_stride = matrix.stride()
    is_aligned = matrix.data_ptr() % 16 == 0 and row_stride * matrix.itemsize % 16 == 0
    return is_aligned and column_stride == 1 and row_stride >= matrix.shape[1] > 0
