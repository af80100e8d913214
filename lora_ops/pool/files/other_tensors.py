"""Turns what the slots hold besides A and B back into PEFT's tensors and config fields."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.pool import torch_internals
from lora_ops.pool.files.replacements import Ties
from lora_ops.pool.layers import token_rows
from lora_ops.pool.layers.base import REPLACED, AdaptedLayer, Values
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config


def of(
    model: nn.Module, layers: Mapping[AdaptedLayer, Values], source: Config
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors by their keys, without the prefix, and the fields that make PEFT load them."""
    tensors: Values = {}
    saved, tokens, bias = [], {}, "none"
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    embeddings = Ties(model).embeddings
    for layer, values in layers.items():
        path = layer.path
        lora, replaced = layer.saved_others(values, source)
        tensors |= {f"{path}.{part}": tensor for part, tensor in lora.items()}
        # A name in `modules_to_save` would also take the modules whose paths end in it.
        if (
            REPLACED in values
            and "rank" not in values
            and not any(other.endswith(f".{path}") for other in paths)
        ):
            saved.append(path)
            replaced = torch_internals.state_of(layer.module) | replaced
        elif "bias" in replaced:
            bias = "all"
        has_tokens = token_rows.TOKEN_IDS in values and not _follows_embeddings(layer, layers, embeddings)
        if has_tokens:
            tokens[path] = values[token_rows.TOKEN_IDS].tolist()
            path += ".token_adapter"
            tensors[f"{path}.{keys.TOKEN_ROWS}"] = values[token_rows.ROWS]
        path += ".base_layer" * ("rank" in values or has_tokens)
        tensors |= {f"{path}.{name}": tensor for name, tensor in replaced.items()}
    return tensors, {
        "use_dora": source.use_dora,
        "lora_bias": source.lora_bias,
        "bias": bias,
        "modules_to_save": saved or None,
        "trainable_token_indices": tokens or None,
    }


def _follows_embeddings(layer: AdaptedLayer, layers: Mapping[AdaptedLayer, Values], embeddings: Any) -> bool:
    """PEFT gives a tied head the embeddings' rows by itself, and refuses to be told if the head has LoRA."""
    if layer.module is embeddings or layer.module.weight is not getattr(embeddings, "weight", None):
        return False
    ids = next(
        (values.get(token_rows.TOKEN_IDS) for other, values in layers.items() if other.module is embeddings),
        None,
    )
    return ids is not None and torch.equal(ids, layers[layer][token_rows.TOKEN_IDS])
