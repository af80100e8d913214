"""compressed-tensors' INT4, MXFP4 and NVFP4 weights, as transformers loads them."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops import formats
from lora_ops.packed_weight import PackedWeight, pack_weight
from lora_ops.pool import torch_internals
from lora_ops.pool.layers import parents
from lora_ops.pool.layers.four_bit import layout
from lora_ops.pool.layers.four_bit.layout import Layout, Weights

_CODES, _SCALE, _ZEROS, _GLOBAL_SCALE = (
    f"weight_{name}" for name in ("packed", "scale", "zero_point", "global_scale")
)
_KNOWN_TENSORS = {_CODES, _SCALE, _ZEROS, _GLOBAL_SCALE, "weight_shape", "bias"}
_FORMATS = {"pack-quantized": "int4", "mxfp4-pack-quantized": "fp4", "nvfp4-pack-quantized": "fp4"}
_LINEAR = "torch.nn.modules.linear.Linear"
_INTEGERS = {2: torch.int16, 4: torch.int32}


def _text(option: Any) -> str:
    """The library holds an option as a string in some places, and as an enum in others."""
    return getattr(option, "value", option)


def is_compressed(module: Any) -> bool:
    return _text(getattr(module, "quantization_status", None)) == "compressed"


def _has_plain_parameters(module: nn.Module) -> bool:
    """Once the library has widened a model, it keeps the parameters in tables of its own."""
    return isinstance(torch_internals.parameters_of(module), dict)


def awaits_widening(module: nn.Module) -> bool:
    """Whether the library will widen it, and rebind every `forward`, in the first call of its model."""
    return layout.is_class(module, _LINEAR) and is_compressed(module) and _has_plain_parameters(module)


class CompressedLinear(Layout):
    """Codes from the low bits up along the inputs. Zero points are packed alike, but along the outputs."""

    @staticmethod
    def takes(module: Any) -> bool:
        if not awaits_widening(module):
            return False
        scheme, tensors = module.quantization_scheme, module.state_dict()
        if (
            _text(scheme.format) not in _FORMATS
            or scheme.weights.num_bits != 4
            # The library's forward rounds these, and `linear` would not.
            or scheme.input_activations is not None
            or scheme.output_activations is not None
            or not {_CODES, _SCALE} <= tensors.keys() <= _KNOWN_TENSORS
            or getattr(parents.forward_of(module), "__wrapped__", None) is not nn.Linear.forward
        ):
            return False
        codes, scales, group_size = tensors[_CODES], tensors[_SCALE], scheme.weights.group_size or -1
        group_size = module.in_features if group_size < 0 else group_size
        return (
            2 * codes.nbytes == module.out_features * module.in_features
            and layout.has_known_groups(module.in_features, group_size)
            and scales.shape == (module.out_features, module.in_features // group_size)
            and (_ZEROS not in tensors or tensors[_ZEROS].dtype == torch.int32)
        )

    def pack(self, module: Any) -> Weights:
        tensors = module.state_dict()
        scales, zeros = tensors[_SCALE], tensors.get(_ZEROS)
        name = _text(module.quantization_scheme.format)
        if name.startswith("mxfp4"):
            scales = scales.to(torch.uint8).view(torch.float8_e8m0fnu)
        if _GLOBAL_SCALE in tensors:
            scales = scales.float() / tensors[_GLOBAL_SCALE].float()
        if zeros is not None:
            zeros = layout.nibbles_of(zeros.T.clone(memory_format=torch.contiguous_format))
            zeros = layout.in_known_groups(zeros.T[: module.out_features], module.in_features)
        self._dtype = tensors[_CODES].dtype
        self._others = {key: tensors[key].cpu() for key in (_SCALE, _ZEROS, _GLOBAL_SCALE) if key in tensors}
        self.hidden, self.on_host = (_CODES, *self._others), {}
        self.host_bytes = sum(tensor.nbytes for tensor in self._others.values())
        codes, scales = layout.nibbles_of(tensors[_CODES]), layout.in_known_groups(scales, module.in_features)
        return {"weight": pack_weight(codes, scales, zeros, format=_FORMATS[name])}

    def originals(self, weights: Weights, device: torch.device) -> dict[str, Any]:
        tensors = {_CODES: layout.bytes_of(weights["weight"].unpack()[0]).view(self._dtype), **self._others}
        return {name: nn.Parameter(data.to(device, copy=True), False) for name, data in tensors.items()}


def four_bit_schemes(model: nn.Module, path: str) -> list[tuple[str, int | None]]:
    """The format and the group size of each 4-bit scheme in the checkpoint that a module came from."""
    for ancestor, _ in parents.ancestors(model, path):
        quantizer: Any = getattr(ancestor, "hf_quantizer", None)
        if type(quantizer).__name__ != "CompressedTensorsHfQuantizer":
            continue
        config = quantizer.compressor.quantization_config
        if config is None or quantizer.quantization_config.to_dict().get("dequantize"):
            return []
        schemes = [group.weights for group in config.config_groups.values() if group.weights is not None]
        return [
            ("int4" if _text(scheme.type) == "int" else "fp4", scheme.group_size)
            for scheme in schemes
            if scheme.num_bits == 4
        ]
    return []


class WidenedExperts(Layout):
    """transformers widens a checkpoint's experts as it loads them, and keeps neither codes nor scales.

    So this finds codes and scales that give every bit of the wide weights again.
    """

    def __init__(self, names: tuple[str, ...], schemes: list[tuple[str, int | None]]) -> None:
        self.hidden, self.on_host, self._schemes = names, {}, schemes

    def pack(self, module: Any) -> Weights | None:
        if not _has_plain_parameters(module):
            return None
        self._is_transposed, weights = module.is_transposed, {}
        self._dtype, self._requires_grad = module.down_proj.dtype, module.down_proj.requires_grad
        for name in self.hidden:
            found = (_packed(self._oriented(getattr(module, name)), *scheme) for scheme in self._schemes)
            if (packed := next(filter(None, found), None)) is None:
                return None
            weights[name] = packed
        return weights

    def originals(self, weights: Weights, device: torch.device) -> dict[str, Any]:
        return {
            name: nn.Parameter(
                self._oriented(weight.dequantize(self._dtype)).contiguous().to(device), self._requires_grad
            )
            for name, weight in weights.items()
        }

    def _oriented(self, weight: Tensor) -> Tensor:
        return weight.mT if self._is_transposed else weight


def _packed(weight: Tensor, format_name: str, group_size: int | None) -> PackedWeight | None:
    """Packs `[E, N, K]` without loss, if it has such groups."""
    in_features = weight.shape[-1]
    group_size = group_size if group_size and group_size > 0 else in_features
    if not layout.has_known_groups(in_features, group_size):
        return None
    codes = torch.empty(weight.shape, dtype=torch.uint8, device=weight.device)
    scales = weight.new_empty((*weight.shape[:-1], in_features // group_size))
    for matrix, its_codes, its_scales in zip(weight, codes, scales, strict=True):
        groups = matrix.reshape(-1, group_size)
        if not _factor(groups, format_name, its_codes.view(groups.shape), its_scales.view(-1)):
            return None
    return pack_weight(codes, layout.in_known_groups(scales, in_features), format=format_name)


def _factor(groups: Tensor, format_name: str, codes: Tensor, scales: Tensor) -> bool:
    """Writes each row of `groups` as a scale times the values of codes. Returns whether all rows are such.

    A row's largest element is some value times the scale, rounded. So the scale is that quotient, or one of
    its two neighbours. Most rows are settled by the first few guesses.
    """
    weight_format, bits = formats.four_bit(format_name), _INTEGERS[groups.itemsize]
    table = torch.tensor(weight_format.values, device=groups.device) - (weight_format.default_zero or 0)
    levels, order = table.sort()
    middles, unsettled = (levels[1:] + levels[:-1]) / 2, torch.arange(len(groups), device=groups.device)
    for largest, step in itertools.product(table.abs().unique().flip(0).tolist()[:-1], (0, 1, -1)):
        rows = groups[unsettled]
        guess = ((rows.abs().amax(1).float() / largest).to(rows.dtype).view(bits) + step).view(rows.dtype)
        nearest = order[torch.bucketize((rows / guess.float()[:, None]).nan_to_num(), middles)]
        if weight_format.default_zero is None:  # The top bit is the sign, of a zero too.
            nearest = nearest & 7 | rows.signbit() * 8
        codes[unsettled], scales[unsettled] = nearest.to(torch.uint8), guess
        values = (table[nearest] * guess.float()[:, None]).to(rows.dtype)
        unsettled = unsettled[(values.view(bits) != rows.view(bits)).any(1)]
        if not len(unsettled):
            return True
    return False
