"""GPT-OSS's MXFP4 experts, which transformers holds in the tensor class of OpenAI's Triton kernels."""

import copy
from typing import Any

import torch
from torch import Tensor

from lora_ops.packed_weight import pack_weight
from lora_ops.pool.layers.expert_tensors import DOWN, GATE_UP
from lora_ops.pool.layers.four_bit import layout
from lora_ops.pool.layers.four_bit.layout import Layout, Weights

_GROUP_SIZE = 32


class Mxfp4(Layout):
    """Each tensor's `storage` has its bytes, and the `layout` that shuffled them for this GPU.

    Unshuffled, the codes are `[E, K / 2, N]`, from the low bits up, and the E8M0 scales `[E, K / 32, N]`.
    """

    hidden = (GATE_UP, DOWN)

    @classmethod
    def takes(cls, module: Any) -> bool:
        """The layouts differ by GPU and by release. One is known if it can be undone and redone exactly."""
        for name in cls.hidden:
            try:
                weight, scales = getattr(module, name), _config(module, name).weight_scale
                experts, in_features, out_features = weight.shape
                codes = _unshuffled(weight)
                if not (
                    codes.shape == (experts, out_features, in_features // 2)
                    and _unshuffled(scales).shape == (experts, out_features, in_features / _GROUP_SIZE)
                    and torch.equal(_shuffled(weight, codes.contiguous()), weight.storage.data)
                ):
                    return False
            except (AttributeError, NotImplementedError):
                return False
        return True

    def pack(self, module: Any) -> Weights:
        weights, self.on_host, self._templates, self.host_bytes = {}, {}, {}, 0
        for name in self.hidden:
            weight, config = getattr(module, name), _config(module, name)
            scales = _unshuffled(config.weight_scale).view(torch.float8_e8m0fnu)
            weights[name] = pack_weight(layout.nibbles_of(_unshuffled(weight)), scales, format="fp4")
            data = weight.storage.data
            self._templates[name] = _with_data(weight, None), data.shape, data.stride()
            self.on_host[f"{name}_precision_config"] = _config_on(config, torch.device("cpu"))
            self.host_bytes += scales.nbytes
        return weights

    def originals(self, weights: Weights, device: torch.device) -> dict[str, Any]:
        originals = {name: _config_on(config, device) for name, config in self.on_host.items()}
        for name, (template, shape, strides) in self._templates.items():
            data = torch.empty_strided(shape, strides, dtype=torch.uint8, device=device)
            data.copy_(_shuffled(template, layout.bytes_of(weights[name].unpack()[0])))
            originals[name] = _with_data(template, data)
        return originals


def _config(module: Any, name: str) -> Any:
    return getattr(module, f"{name}_precision_config")


def _unshuffled(tensor: Any) -> Tensor:
    return tensor.storage.layout.unswizzle_data(tensor.storage.data).mT


def _shuffled(like: Any, data: Tensor) -> Tensor:
    return like.storage.layout.swizzle_data(data.mT)


def _with_data(tensor: Any, data: Tensor | None) -> Any:
    twin = copy.copy(tensor)
    vars(twin)["storage"] = copy.copy(tensor.storage)
    vars(twin.storage)["data"] = data
    return twin


def _config_on(config: Any, device: torch.device) -> Any:
    twin, scales = copy.copy(config), config.weight_scale
    vars(twin)["weight_scale"] = _with_data(scales, scales.storage.data.to(device))
    return twin
