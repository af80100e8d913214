"""Roundings that tile sizes need. Triton has its own, but choosing a config must not import it."""

import math


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(value: int, low: int, high: int) -> int:
    """Returns the first power of two that is at least `value`, kept within low..high."""
    return max(low, min(high, 1 << max(0, value - 1).bit_length()))


def nearest_power_of_two(value: float) -> int:
    return 1 << round(math.log2(value))
