"""Models and adapters with random weights, made on their device. Nothing is downloaded."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lora_ops.bench.model.setups import RANK, Setup

Weights = Mapping[str, Tensor]

# An adapter's part of a layer's output, in norm: far above rounding, and well below the base's.
ADAPTER_GAIN = 0.25
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_MLP = ["gate_proj", "up_proj", "down_proj"]
# The parameters that are no linear layer's, and the module under which PEFT saves A and B of each.
_PARAMETERS = {
    "mlp.gate.weight": "mlp.gate",
    "mlp.experts.gate_up_proj": "mlp.experts.base_layer",
    "mlp.experts.down_proj": "mlp.experts",
}


def normal(shape: tuple[int, ...], deviation: float, like: Tensor) -> Tensor:
    return like.new_empty(shape).normal_(std=deviation)


def _skeleton(setup: Setup, dtype: torch.dtype) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    options = {"experts_implementation": "grouped_mm"} if setup.has_experts else {}
    with torch.device("meta"):
        config = AutoConfig.for_model(**setup.config)
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa", **options)


def random_weights(setup: Setup, like: Tensor) -> Weights:
    """Returns a state dict whose layers keep their input's size, so that tokens spread over the experts."""
    skeleton, weights = _skeleton(setup, like.dtype), {}
    is_tied = skeleton.config.tie_word_embeddings
    for name, parameter in skeleton.named_parameters():
        if parameter.dim() == 1:
            weights[name] = like.new_ones(parameter.shape)
        else:
            deviation = 1.0 if "embed_tokens" in name else parameter.shape[-1] ** -0.5
            weights[name] = normal(parameter.shape, deviation, like)
    if is_tied:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    return weights


def model_on(weights: Weights, setup: Setup) -> Any:
    """A model with modules of its own. It holds these weights, not copies."""
    like = weights["lm_head.weight"]
    model = _skeleton(setup, like.dtype)
    model.load_state_dict(weights, assign=True)
    # Its frequencies are the only buffers, and are in no state dict.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(like.device)
    return model.eval().requires_grad_(False)


def adapter_config(setup: Setup) -> dict[str, Any]:
    """The fields of PEFT's `LoraConfig`."""
    fields: dict[str, Any] = {"r": RANK, "lora_alpha": RANK}
    if setup.has_experts:
        return fields | {"target_modules": _ATTENTION, "target_parameters": list(_PARAMETERS)}
    return fields | {"target_modules": _ATTENTION + _MLP}


def _adapted(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Every matrix in the decoder layers, by its path in an adapter's keys."""
    for name, weight in weights.items():
        if ".layers." in name and weight.dim() > 1:
            for parameter, module in _PARAMETERS.items():
                name = name.replace(parameter, module)
            yield name.removesuffix(".weight"), weight


def random_adapter(weights: Weights) -> Weights:
    """Returns an adapter's tensors, with PEFT's keys and shapes."""
    adapter = {}
    for path, weight in _adapted(weights):
        out_features, in_features = weight.shape[-2:]
        ranks = RANK * (len(weight) if weight.dim() == 3 else 1)
        key = f"base_model.model.{path}"
        adapter[f"{key}.lora_A.weight"] = normal((ranks, in_features), in_features**-0.5, weight)
        adapter[f"{key}.lora_B.weight"] = normal((out_features, ranks), ADAPTER_GAIN * RANK**-0.5, weight)
    return adapter


def with_peft(model: Any, adapters: Mapping[str, Weights], setup: Setup) -> Any:
    """Wraps the model in PEFT, with adapters in the model's dtype, which is faster than its float32."""
    import peft

    options: dict[str, Any] = {"autocast_adapter_dtype": False, "low_cpu_mem_usage": True}
    for name, adapter in adapters.items():
        config = peft.LoraConfig(**adapter_config(setup))
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config, **options)
        else:
            model = peft.get_peft_model(model, config, name, **options)
        peft.set_peft_model_state_dict(model, dict(adapter), name, low_cpu_mem_usage=True)
    return model.eval()
