"""What the GPU under a tensor offers."""

import functools
import os

import torch
import triton

from lora_ops.tuning.configs import Target


@functools.cache
def target_of(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    # Later GPUs have both features too, but the kernels have been run with them only on Hopper.
    is_hopper = torch.version.hip is None and properties.major == 9
    if torch.version.hip is None:
        architecture = f"sm{properties.major}{properties.minor}"
    else:
        architecture = properties.gcnArchName.partition(":")[0]
    return Target(
        multiprocessors=properties.multi_processor_count,
        shared_memory=triton.runtime.driver.active.utils.get_device_properties(device.index)[
            "max_shared_mem"
        ],
        has_tma=is_hopper,
        has_dependent_launch=is_hopper and os.environ.get("LORA_OPS_DISABLE_PDL", "") in ("", "0"),
        name=properties.name,
        architecture=architecture,
    )


def dependent_launch(enabled: bool) -> dict[str, bool]:
    """The arguments that let an op's second launch start early. Other vendors refuse the option itself.

    An op's first launch never starts early: behind a BLAS kernel, its programs would crowd onto the few
    multiprocessors that are free, and take up to twice as long.
    """
    return {"PDL": True, "launch_pdl": True} if enabled else {"PDL": False}


def register_limit(registers: int) -> dict[str, int]:
    return {"maxnreg": registers} if registers and torch.version.hip is None else {}
