"""The values that the tuner tries for the shrink and expand kernels, by field."""

from collections.abc import Sequence

from lora_ops.core.arithmetic import power_of_two
from lora_ops.core.shapes import Shape
from lora_ops.core.target import Target
from lora_ops.kernels.lora import heuristics

_WAVES = (2, 4, 8, 16, 32, 64)  # programs for each multiprocessor


def _blocks(low: int, high: int, size: int) -> list[int]:
    """Lists the powers of two from `low`, up to the first that covers `size`."""
    return [block for block in (16, 32, 64, 128, 256, 512) if low <= block <= power_of_two(size, low, high)]


def _common(shape: Shape, target: Target) -> dict[str, Sequence[int]]:
    return {
        "programs": [waves * target.multiprocessors for waves in _WAVES],
        "num_warps": (2, 4, 8),
        "block_size_m": _blocks(16, 128, heuristics.rows_per_expert(shape) // 2),
    }


def shrink(shape: Shape, target: Target) -> dict[str, Sequence[int]]:
    return _common(shape, target) | {
        "block_size_k": _blocks(64, 512, shape.in_features),
        "num_stages": (2, 3, 4, 6),
        "block_size_n": _blocks(16, 128, heuristics.columns(shape)),
        "split": (1, 2, 4, 8, 16),
    }


def expand(shape: Shape, target: Target) -> dict[str, Sequence[int]]:
    return _common(shape, target) | {
        "block_size_n": _blocks(64, 512, max(shape.out_features)),
        "registers": (64, 88, 128, 168, 0),
    }
