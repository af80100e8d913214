"""Tells training from inference, which needs no autograd node and may work in place."""

import torch
from torch import Tensor


def is_trained(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
