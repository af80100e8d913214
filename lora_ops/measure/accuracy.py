"""The check of a result's values, which comes before any timing."""

import torch
from torch import Tensor

_FP8_ERROR = 0.045  # rounding x to E4M3 alone is off by 0.027


class WrongRowError(ArithmeticError):
    """A row differs from the reference by more than rounding."""


def row_error(y: Tensor, expected: Tensor, is_fp8: bool = False, gemms: int = 1) -> float:
    """Returns the worst row's relative error. Raises if the rounding of `gemms` GEMMs cannot explain it."""
    error = float(((y - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    limit = gemms * (_FP8_ERROR if is_fp8 else max(2 * torch.finfo(y.dtype).eps, 1e-5))
    if not error <= limit:
        raise WrongRowError(f"the worst row is off by {error:.2g}, and rounding explains only {limit:.2g}")
    return error
