"""bitsandbytes' NF4 and FP4 layers, with or without double quantisation."""

import copy
from typing import Any

import torch

from lora_ops.packed_weight import pack_weight
from lora_ops.pool.layers import parents
from lora_ops.pool.layers.four_bit import layout
from lora_ops.pool.layers.four_bit.layout import Layout, Weights

_CLASSES = [f"bitsandbytes.nn.modules.{name}" for name in ("Linear4bit", "LinearNF4", "LinearFP4")]
_FORMATS = {"nf4": "nf4", "fp4": "bnb_fp4"}


class Bitsandbytes(Layout):
    """Two codes to a byte, the first in the high bits, and a scale for each block of the flattened weight."""

    hidden = ("weight",)

    @staticmethod
    def takes(module: Any) -> bool:
        if not layout.is_class(module, *_CLASSES) or parents.forward_of(module) is not type(module).forward:
            return False
        state = getattr(module.weight, "quant_state", None)
        return (
            state is not None
            and state.quant_type in _FORMATS
            and tuple(state.shape) == (module.out_features, module.in_features)
            and layout.has_known_groups(module.in_features, state.blocksize)
            and not getattr(state, "packing_format_for_cpu", False)
            # Any other storage is chosen so that FSDP can shard the weight, which it could not if packed.
            and module.weight.dtype == torch.uint8
        )

    def pack(self, module: Any) -> Weights:
        from bitsandbytes.functional import dequantize_blockwise

        weight, state = module.weight, module.weight.quant_state
        if state.nested:
            scales = (dequantize_blockwise(state.absmax, state.state2) + state.offset).float()
            if state.dtype.itemsize == 2:
                scales = _in_float16_if_close(scales)
        else:
            scales = state.absmax.float()
        scales = layout.in_known_groups(scales.view(module.out_features, -1), module.in_features)
        codes = layout.nibbles_of(weight.data.flatten(), is_high_first=True).view(state.shape)
        self._class, self._shape = type(weight), weight.shape
        self._fields = vars(weight) | {"quant_state": None}
        self.on_host = {"quant_state": _state_on(state, torch.device("cpu"))}
        self.host_bytes = state.absmax.nbytes
        return {"weight": pack_weight(codes, scales, format=_FORMATS[state.quant_type])}

    def originals(self, weights: Weights, device: torch.device) -> dict[str, Any]:
        data = layout.bytes_of(weights["weight"].unpack()[0].flatten(), is_high_first=True)
        weight = self._class(data.view(self._shape).to(device), requires_grad=False)
        vars(weight).update(self._fields, quant_state=_state_on(self.on_host["quant_state"], device))
        return {"weight": weight, "quant_state": weight.quant_state}


def _in_float16_if_close(scales: torch.Tensor) -> torch.Tensor:
    """Returns the scales in float16, unless one would overflow or keep fewer than 11 significant bits."""
    rounded = scales.half()
    return rounded if torch.allclose(rounded.float(), scales, rtol=2**-11, atol=0) else scales


def _state_on(state: Any, device: torch.device) -> Any:
    """A `QuantState` moves in place, and others may hold this one."""
    state = copy.copy(state)
    state.state2 = copy.copy(state.state2)
    state.to(device)
    return state
