"""transformers' FP8 linear layers, whose base GEMM `linear` can run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fake_impls.checks import SCALE_BLOCK
from lora_ops.core.arithmetic import cdiv
from lora_ops.formats import dequantized
from lora_ops.functional import linear
from lora_ops.pool.choice.rows import Rows
from lora_ops.pool.layers.base import Base
from lora_ops.pool.layers.linear import OwnForward


def _fine_grained(module: Any) -> Tensor | None:
    """A static scale for the activations also clamps them, which `linear` would not."""
    scale, blocks = module.weight_scale_inv, tuple(cdiv(size, SCALE_BLOCK) for size in module.weight.shape)
    has_our_blocks = tuple(module.block_size or ()) == (SCALE_BLOCK, SCALE_BLOCK) and scale.shape == blocks
    return scale if module.activation_scale is None and (has_our_blocks or scale.numel() == 1) else None


def _by_channel(module: Any) -> Tensor | None:
    return module.weight_scale.T if module.weight_scale.shape == (1, module.out_features) else None


# By the exact class, since a subclass may compute something else. Each gives the scale as `linear` takes it.
_SCALES: dict[str, Callable[[Any], Tensor | None]] = {
    "transformers.integrations.finegrained_fp8.FP8Linear": _fine_grained,
    "transformers.integrations.compressed_tensors.CompressedTensorsFP8Linear": _by_channel,
}


def _scale_finder(module: Any) -> Callable[[Any], Tensor | None] | None:
    return _SCALES.get(f"{type(module).__module__}.{type(module).__name__}")


class Fp8Linear(OwnForward):
    lacks_gradient = True

    def __init__(self, path: str, module: Any, max_rank: int, dtype: torch.dtype) -> None:
        super().__init__(path, module, max_rank, dtype)
        self._scale_of: Any = _scale_finder(module)
        # On other GPUs `linear` widens the whole weight in each call, and the layer's own kernel is faster.
        self._is_fast = self.device.type != "cuda" or (
            dtype.itemsize == 2
            and not torch.version.hip
            and torch.cuda.get_device_capability(self.device)[0] == 9
        )

    @staticmethod
    def takes(module: Any) -> bool:
        finder = _scale_finder(module)
        scale = finder(module) if finder and module.weight.dtype == torch.float8_e4m3fn else None
        return scale is not None and scale.dtype == torch.float32

    def columns(self, start: int, stop: int) -> Tensor:
        return dequantized(self.module.weight, self._scale_of(self.module), torch.float32)[:, start:stop]

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        module, x = self.module, inputs[0]
        self.check_unmoved(module.weight, torch.float8_e4m3fn)
        # Only `linear` has a gradient for x in all of these layers, so training takes it on any GPU.
        if not (x.requires_grad or (self.needs("rank") and self._is_fast)) or self.has_foreign_forward:
            return super().adapted(rows, base, x)
        # transformers makes the weight and its scale require gradients, and gives them none.
        weight, scale, dtype = module.weight.detach(), self._scale_of(module).detach(), self.lora.dtype
        bias = None if module.bias is None else module.bias.to(dtype)
        y = linear(
            x.to(dtype), weight, self.adapters(self.lora), self.routing(rows), bias, scale, self.dropout()
        )
        return self.affine(rows, y if torch.is_autocast_enabled(x.device.type) else y.to(x.dtype))
