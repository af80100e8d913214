"""The checks that several kinds of layer make before they take a module."""

from typing import Any

import torch
from torch import Tensor, nn

from fake_impls import checks
from lora_ops.pool.layers import parents


class Obstacle(ValueError):
    """Why a module cannot be adapted."""


def check_not_an_expert(path: str) -> None:
    if "experts" in path.split("."):
        raise Obstacle("only the fused experts of transformers are supported")


def check_called(model: nn.Module, path: str) -> None:
    if (parent := parents.only_reader(model, path)) is not None:
        raise Obstacle(f"{type(parent).__name__} reads its weight without calling it")


def is_plain(weight: object) -> bool:
    return type(weight) in (nn.Parameter, Tensor)


def check_present(*tensors: Tensor) -> None:
    if not tensors:
        raise Obstacle("it has no weights")
    if any(tensor.is_meta or nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise Obstacle("its weight is offloaded, on the meta device, or not made yet")


def check_weight(weight: Any) -> None:
    if not is_plain(weight):
        raise Obstacle(f"its weight is a {type(weight).__name__}, not a plain tensor")
    if weight.dtype not in checks.FLOAT_DTYPES:
        raise Obstacle(f"its weight is {weight.dtype}, not float16, bfloat16 or float32")
    check_present(weight)


def activations_dtype(module: nn.Module, model: nn.Module) -> torch.dtype:
    """A quantised weight does not tell, but the model's other weights do. Scales may be in float32."""
    for owner in (module, model):
        for name, parameter in owner.named_parameters():
            is_dense = is_plain(parameter) or hasattr(parameter, "device_mesh")  # FSDP2's shards
            is_matrix = is_dense and parameter.dim() > 1 and "scale" not in name.rpartition(".")[2]
            if is_matrix and parameter.dtype in checks.FLOAT_DTYPES:
                return parameter.dtype
    return getattr(module, "compute_dtype", None) or torch.float32
