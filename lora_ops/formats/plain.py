"""A weight that is stored in the dtype of x."""

import torch
from torch import Tensor

from lora_ops.core.weights import Format, Weight


class Plain(Format):
    name = ""

    def pack(self, values: Tensor) -> Weight:
        return Weight(self, values)

    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return weight.codes.to(dtype)


FORMAT = Plain()
