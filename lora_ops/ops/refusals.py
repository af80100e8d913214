"""The derivatives that the ops lack, refused by name."""

import torch
from torch import Tensor


def refuse_gradients(subject: str = "has", /, **tensors: Tensor | None) -> None:
    """Raises if one of these arguments, which have no gradient, requires one."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.requires_grad:
            raise ValueError(f"{name} requires grad, and {subject} no gradient: pass {name}.detach()")


def refuse_second_derivative() -> None:
    """Raises in a backward pass that records a graph, which would miss the terms of the saved hidden."""
    if torch.is_grad_enabled():
        raise NotImplementedError("lora-ops has no second derivatives: leave out create_graph=True")
