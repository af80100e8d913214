"""Tiny 4-bit checkpoints. bitsandbytes and compressed-tensors write their own."""

import copy
import dataclasses
import json
import re
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.integrations import mxfp4
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from tests.pool.models import tiny

SIZES = dict(hidden_size=128, intermediate_size=256, head_dim=32, num_hidden_layers=1, initializer_range=0.06)


def load(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # It would round the scales to bfloat16.
            module.support_avx512bf16_for_cpu = False
    return model


def write_bitsandbytes(folder, **options):
    tiny("llama", **SIZES, attention_bias=True).save_pretrained(folder / "wide")
    options = {f"bnb_4bit_{name}": value for name, value in options.items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    load(folder / "wide", quantization_config=config).save_pretrained(folder)
    return folder


def _compress(model, scheme):
    """Rounds each linear layer but the head to the nearest values of one of the library's schemes."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = (
        {scheme: ["Linear"]}
        if isinstance(scheme, str)
        else {"custom": dict(targets=["Linear"], weights=scheme)}
    )
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            weight, overall = module.weight.data, None
            if hasattr(module, "weight_global_scale"):
                overall = module.weight_global_scale.data = generate_gparam(*weight.aminmax())
            limits = weight.view(*module.weight_scale.shape, -1).aminmax(dim=-1)
            scale, zero = calculate_qparams(*limits, module.quantization_scheme.weights, overall)
            module.weight_scale.data = scale.to(module.weight_scale.dtype)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def write_compressed(folder, scheme, dtype=torch.float32):
    compressor = _compress(model := tiny("llama", **SIZES, attention_bias=True).to(dtype), scheme)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def write_compressed_experts(folder, scheme, dtype=torch.bfloat16):
    """As in published checkpoints, each expert's projections are linear layers."""
    # Each token takes all experts, so that rounding cannot change its choice.
    model = tiny("qwen3_moe", **SIZES, moe_intermediate_size=128, num_experts_per_tok=4)
    model.to(dtype).save_pretrained(folder)
    tensors = copy.deepcopy(safetensors.torch.load_file(folder / "model.safetensors"))
    paths = [key.removesuffix(".weight") for key in tensors if re.search(r"_proj\.weight$", key)]
    layers = nn.ModuleList()
    for path in paths:
        weight = tensors.pop(f"{path}.weight")
        layers.append(nn.Linear(*weight.shape[::-1], bias=False, dtype=dtype))
        layers[-1].weight.data = weight
    compressor = _compress(layers, scheme)
    for path, layer in zip(paths, layers, strict=True):
        tensors |= {f"{path}.{name}": tensor for name, tensor in layer.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    compressor.quantization_config.ignore = ["lm_head"]
    compressor.update_config(folder)
    return folder


def write_mxfp4(folder):
    """Random codes and scales, under the keys of GPT-OSS's checkpoints."""
    tiny("gpt_oss", **SIZES | {"intermediate_size": 64}).save_pretrained(folder)
    tensors = copy.deepcopy(safetensors.torch.load_file(folder / "model.safetensors"))
    for key in [key for key in tensors if re.search(r"experts\.\w+_proj$", key)]:
        experts, in_features, out_features = tensors.pop(key).shape
        groups = experts, out_features, in_features // 32
        tensors[f"{key}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 123, groups, dtype=torch.uint8)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    return folder


class Shuffled:
    """A layout of the MXFP4 kernels."""

    def swizzle_data(self, data):
        return data.roll(1, -1)

    def unswizzle_data(self, data):
        return data.roll(-1, -1)


class Strided:
    swizzle_data = unswizzle_data = staticmethod(lambda data: data)


@dataclasses.dataclass
class KernelTensor:
    storage: SimpleNamespace
    dtype: object
    shape: torch.Size


@contextmanager
def mxfp4_kernels():
    """Stands in for as much of the Hub's kernels as transformers needs to load and save MXFP4 weights."""

    def wrap(data, dtype=None):
        return KernelTensor(SimpleNamespace(data=data, layout=Strided()), dtype or data.dtype, data.shape)

    def convert(tensor, kind):
        storage = SimpleNamespace(data=kind().swizzle_data(tensor.storage.data), layout=kind())
        return dataclasses.replace(tensor, storage=storage)

    def prepare(self, model, **_):
        mxfp4.replace_with_mxfp4_linear(model, self.quantization_config, [])

    layouts = SimpleNamespace(
        StridedLayout=Strided, make_default_matmul_mxfp4_w_layout=lambda **_: (Shuffled, {})
    )
    kernels = SimpleNamespace(
        tensor=SimpleNamespace(FP4="FP4", wrap_torch_tensor=wrap, convert_layout=convert),
        tensor_details=SimpleNamespace(layout=layouts),
        matmul_ogs=SimpleNamespace(
            **dict.fromkeys(["PrecisionConfig", "FlexCtx", "InFlexData"], SimpleNamespace)
        ),
    )
    with (
        mock.patch("transformers.integrations.hub_kernels.get_kernel", return_value=kernels),
        mock.patch.object(Mxfp4HfQuantizer, "validate_environment"),
        # Older releases would widen the experts on a CPU.
        mock.patch.object(Mxfp4HfQuantizer, "_process_model_before_weight_loading", prepare),
    ):
        yield
