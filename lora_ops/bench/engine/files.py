"""Writes a checkpoint and adapters with random weights, which an engine loads like any others."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from lora_ops.bench.model.setups import RANK
from lora_ops.bench.model.weights import ADAPTER_GAIN, normal

Config = Mapping[str, Any]

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
_INT4_DEVIATION = 4.32  # of codes that are drawn evenly from -7 to 7


def head_size(config: Config) -> int:
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def _linear_layers(config: Config) -> Iterator[tuple[str, int, int]]:
    """Yields the name, outputs and inputs of each projection of one block."""
    hidden, inner = config["hidden_size"], config.get("moe_intermediate_size") or config["intermediate_size"]
    query, key = (
        config[heads] * head_size(config) for heads in ("num_attention_heads", "num_key_value_heads")
    )
    for name, shape in dict(q=(query, hidden), k=(key, hidden), v=(key, hidden), o=(hidden, query)).items():
        yield f"self_attn.{name}_proj", *shape
    for mlp in [f"mlp.experts.{expert}" for expert in range(config.get("num_experts", 0))] or ["mlp"]:
        for name, shape in dict(gate=(inner, hidden), up=(inner, hidden), down=(hidden, inner)).items():
            yield f"{mlp}.{name}_proj", *shape


def targets(config: Config) -> list[str]:
    return sorted({name.rpartition(".")[2] for name, _, _ in _linear_layers(config)})


def _int4_group(config: Config) -> int:
    """Returns 128, or the largest smaller group that divides the inputs of every layer."""
    sizes = {inputs for _, _, inputs in _linear_layers(config)}
    return next(group for group in (128, 64, 32) if all(size % group == 0 for size in sizes))


def _int4_weight(outputs: int, inputs: int, group: int, like: Tensor) -> dict[str, Tensor]:
    """Returns a layer's tensors in the packed format of compressed-tensors."""
    codes = torch.randint(1, 16, (outputs, inputs), dtype=torch.uint8, device=like.device)
    scales = like.new_empty(outputs, inputs // group).uniform_(0.5, 1.5) * inputs**-0.5 / _INT4_DEVIATION
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    return dict(weight_packed=words, weight_scale=scales, weight_shape=torch.tensor(codes.shape))


def _block(config: Config, is_int4: bool, like: Tensor) -> dict[str, Tensor]:
    hidden, group = config["hidden_size"], _int4_group(config) if is_int4 else None
    tensors = {f"{name}_layernorm.weight": like.new_ones(hidden) for name in ("input", "post_attention")}
    if "num_experts" in config:
        tensors["mlp.gate.weight"] = normal((config["num_experts"], hidden), hidden**-0.5, like)
        tensors |= {f"self_attn.{name}_norm.weight": like.new_ones(head_size(config)) for name in "qk"}
    for name, outputs, inputs in _linear_layers(config):
        if group is None:
            tensors[f"{name}.weight"] = normal((outputs, inputs), inputs**-0.5, like)
        else:
            parts = _int4_weight(outputs, inputs, group, like)
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return tensors


def write_checkpoint(folder: Path, config: Config, is_int4: bool, like: Tensor) -> None:
    """Its layers keep their input's size, so that tokens stay distinct and spread over the experts."""
    folder.mkdir()
    fields = dict(config, architectures=[_ARCHITECTURES[config["model_type"]]], tie_word_embeddings=False)
    if is_int4:
        scheme = dict(
            num_bits=4, type="int", symmetric=True, strategy="group", group_size=_int4_group(config)
        )
        fields["quantization_config"] = dict(
            quant_method="compressed-tensors", format="pack-quantized", ignore=["lm_head", r"re:.*\.gate$"],
            config_groups=dict(all=dict(targets=["Linear"], weights=scheme)),
        )  # fmt: skip
    (folder / "config.json").write_text(json.dumps(fields))
    shape = config["vocab_size"], config["hidden_size"]
    ends = {
        "model.embed_tokens.weight": normal(shape, 1.0, like),
        "model.norm.weight": like.new_ones(shape[1]),
        "lm_head.weight": normal(shape, shape[1] ** -0.5, like),
    }
    save_file(ends, folder / "model-ends.safetensors")
    for block in range(config["num_hidden_layers"]):
        tensors = {f"model.layers.{block}.{name}": one for name, one in _block(config, is_int4, like).items()}
        save_file(tensors, folder / f"model-{block}.safetensors")


def write_adapter(folder: Path, config: Config, like: Tensor) -> None:
    """Writes an adapter on every projection, as PEFT would."""
    folder.mkdir()
    tensors = {}
    for block in range(config["num_hidden_layers"]):
        for name, outputs, inputs in _linear_layers(config):
            key = f"base_model.model.model.layers.{block}.{name}"
            tensors[f"{key}.lora_A.weight"] = normal((RANK, inputs), inputs**-0.5, like)
            tensors[f"{key}.lora_B.weight"] = normal((outputs, RANK), ADAPTER_GAIN * RANK**-0.5, like)
    save_file(tensors, folder / "adapter_model.safetensors")
    fields = dict(peft_type="LORA", r=RANK, lora_alpha=RANK, target_modules=targets(config))
    (folder / "adapter_config.json").write_text(json.dumps(fields))
