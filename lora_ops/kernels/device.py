"""What the GPU under a tensor offers."""

import functools
import os

import torch
from torch import Tensor

from lora_ops import _compat
from lora_ops.tuning.configs import Target


@functools.cache
def target_of(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    # Later GPUs have TMA and dependent launch too, but the kernels have been run with them only on Hopper.
    is_hopper = torch.version.hip is None and properties.major == 9
    if torch.version.hip is None:
        architecture = f"sm{properties.major}{properties.minor}"
    else:
        architecture = properties.gcnArchName.partition(":")[0]
    return Target(
        multiprocessors=properties.multi_processor_count,
        shared_memory=_compat.shared_memory_of(device),
        has_tma=is_hopper,
        has_dependent_launch=is_hopper and os.environ.get("LORA_OPS_DISABLE_PDL", "") in ("", "0"),
        name=properties.name,
        architecture=architecture,
        has_wgmma=is_hopper,
    )


def suits_tma(matrix: Tensor) -> bool:
    """TMA reads rows that are contiguous, apart from each other, and aligned to 16 bytes."""
    row_stride, column_stride = matrix.stride()
    is_aligned = matrix.data_ptr() % 16 == 0 and row_stride * matrix.itemsize % 16 == 0
    return is_aligned and column_stride == 1 and row_stride >= matrix.shape[1] > 0
