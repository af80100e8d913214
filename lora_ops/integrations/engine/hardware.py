"""The devices on which our quantised GEMMs replace an engine's own."""

import torch

from lora_ops.integrations.engine.check import Unsupported


def require_hopper(device: torch.device, weights: str, serves_cpu: bool = True) -> None:
    """Refuses other GPUs: only on Hopper have those GEMMs been timed against the engines'."""
    if device.type != "cuda":
        if not serves_cpu:
            raise Unsupported(f"{weights} on {device.type}")
    elif torch.version.hip or torch.cuda.get_device_capability(device)[0] != 9:
        raise Unsupported(f"{weights} on a GPU other than Hopper")
