"""Turns what the slots hold besides A and B back into PEFT's tensors and config fields."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops import _compat
from lora_ops.pool.layers import token_rows
from lora_ops.pool.layers.base import REPLACED, Layer, Values
from lora_ops.pool.layers.embedding import Embedding
from lora_ops.pool.layers.lora_weights import LoraWeights
from lora_ops.pool.layers.matrix import MatrixLayer
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.replacements import Ties


def of(
    model: nn.Module, layers: Mapping[Layer, Values], source: Config
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors by their keys, without the prefix, and the fields that make PEFT load them."""
    tensors: Values = {}
    saved, tokens, bias = [], {}, "none"
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    embeddings = Ties(model).embeddings
    for layer, own in layers.items():
        path = layer.path
        if isinstance(layer, MatrixLayer):
            lora, replaced = _of_matrix(layer, own, source)
            tensors |= {f"{path}.{part}": tensor for part, tensor in lora.items()}
        else:
            replaced = {name: own[name] for name in _compat.state_of(layer.module) if name in own}
        # A name in `modules_to_save` would also take the modules whose paths end in it.
        if REPLACED in own and "rank" not in own and not any(other.endswith(f".{path}") for other in paths):
            saved.append(path)
            replaced = _compat.state_of(layer.module) | replaced
        elif "bias" in replaced:
            bias = "all"
        has_tokens = token_rows.TOKEN_IDS in own and not _follows_embeddings(layer, layers, embeddings)
        if has_tokens:
            tokens[path] = own[token_rows.TOKEN_IDS].tolist()
            path += ".token_adapter"
            tensors[f"{path}.{keys.TOKEN_ROWS}"] = own[token_rows.ROWS]
        path += ".base_layer" * ("rank" in own or has_tokens)
        tensors |= {f"{path}.{name}": tensor for name, tensor in replaced.items()}
    return tensors, {
        "use_dora": source.use_dora,
        "lora_bias": source.lora_bias,
        "bias": bias,
        "modules_to_save": saved or None,
        "trainable_token_indices": tokens or None,
    }


def _follows_embeddings(layer: Layer, layers: Mapping[Layer, Values], embeddings: Any) -> bool:
    """PEFT gives a tied head the embeddings' rows by itself, and refuses to be told if the head has LoRA."""
    if layer.module is embeddings or layer.module.weight is not getattr(embeddings, "weight", None):
        return False
    ids = next(
        (own.get(token_rows.TOKEN_IDS) for other, own in layers.items() if other.module is embeddings), None
    )
    return ids is not None and torch.equal(ids, layers[layer][token_rows.TOKEN_IDS])


def _of_matrix(layer: MatrixLayer, own: Values, source: Config) -> tuple[Values, Values]:
    """Undoes `MatrixLayer.values`: DoRA's magnitude or `lora_bias`, and the module's replaced tensors."""
    lora: Values = {}
    replaced = {}
    if "weight" in own:
        replaced["weight"] = own["weight"] if isinstance(layer, Embedding) else layer.as_matrix(own["weight"])
    if "bias" in own and "rank" not in own:
        replaced["bias"] = own["bias"]
    if "gain" not in own:
        return lora, replaced
    gain, shift = own["gain"].cpu(), own["shift"].cpu()
    base_bias = getattr(layer.module, "bias", None)
    base_bias = torch.zeros_like(gain) if base_bias is None else base_bias.to(gain)
    change = shift - (base_bias - gain * base_bias)
    if "rank" in own and source.use_dora:
        a, b, scaling = layer.lora.weights(own)
        norms = layer.row_norms(LoraWeights(a, b, scaling / layer.output_scale), replaced.get("weight"))
        lora[keys.MAGNITUDE] = gain * norms.cpu()
    if "rank" in own and source.lora_bias:
        lora[keys.BIAS] = change / (float(own["scaling"]) or 1)
    elif change.any():
        replaced["bias"] = base_bias + change
    return lora, replaced
