"""PEFT's `trainable_token_indices`: which rows of the embeddings and the head an adapter trains."""

from collections.abc import Collection, Mapping

import torch
from torch import nn

from lora_ops.pool.files.replacements import Ties
from lora_ops.pool.layers import token_rows
from lora_ops.pool.layers.base import AdaptedLayer, Values
from lora_ops.pool.layers.obstacles import Obstacle
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.targeting import is_named


def _named(model: nn.Module, config: Config) -> dict[str, list[int]]:
    """Returns the tokens of each module that the config names, by its path. No name means the embeddings."""
    embeddings = Ties(model).embeddings
    named: dict[str, list[int]] = {}
    for name, tokens in config.token_indices.items():
        paths = [
            path
            for path, module in model.named_modules()
            if (
                module is embeddings
                if name is None and embeddings
                else is_named([path], [name or "embed_tokens"])
            )
        ]
        if not paths:
            raise ValueError(f"trainable_token_indices matches no module {name or 'embed_tokens'}")
        named |= dict.fromkeys(paths, tokens)
    return named


def by_path(model: nn.Module, config: Config) -> dict[str, list[int]]:
    """Returns the tokens of each module that the config changes. A tied head gets those of the embeddings."""
    ties, named = Ties(model), _named(model, config)
    shared = next((named[path] for path in named if model.get_submodule(path) is ties.embeddings), None)
    if shared is None:
        return named
    tied = [found.path for found in ties.of_embeddings()]
    if all(named.get(path, shared) == shared for path in tied):
        return named | dict.fromkeys(tied, shared)
    if config.ensure_weight_tying:
        raise ValueError("ensure_weight_tying needs the same trainable_token_indices in the tied modules")
    return named


def initial_rows(
    adapted: AdaptedModel, config: Config, with_lora: Collection[AdaptedLayer], saved: Collection[str]
) -> dict[AdaptedLayer, Values]:
    """Returns the base's rows for a new adapter's tokens. `saved` are the paths of its modules' copies."""
    named, rows = _named(adapted.model, config), {}
    for path, tokens in by_path(adapted.model, config).items():
        layer = _layer_for_tokens(adapted, path, tokens)
        # PEFT cannot run these, so it could not use what is saved.
        if path in saved or (path in named and layer in with_lora):
            field = "modules_to_save" if path in saved else "the targets"
            raise ValueError(f"trainable_token_indices changes {path}, so leave that out of {field}")
        ids = torch.tensor(tokens, device="cpu")
        rows[layer] = token_rows.values(ids, layer.module.weight.detach()[ids])
    return rows


def _layer_for_tokens(adapted: AdaptedModel, path: str, tokens: list[int]) -> AdaptedLayer:
    try:
        layer = adapted.replaceable(path)
        if not layer.takes_token_rows:
            raise Obstacle("it is neither an embedding nor a plain linear layer")
    except Obstacle as obstacle:
        raise ValueError(f"trainable_token_indices cannot change {path}: {obstacle}") from None
    if len(set(tokens)) != len(tokens):
        raise ValueError(f"trainable_token_indices repeats a token of {path}")
    if max(tokens) >= len(layer.module.weight):
        raise ValueError(
            f"trainable_token_indices has token {max(tokens)}, but {path} has {len(layer.module.weight)}: "
            "call resize_token_embeddings before attach"
        )
    return layer


def owners(adapted: AdaptedModel, adapter: Mapping[AdaptedLayer, Values]) -> dict[AdaptedLayer, AdaptedLayer]:
    """Maps each layer with token rows to the one whose parameter they are: itself or the embeddings."""
    ties = Ties(adapted.model)
    ids = {
        layer: values[token_rows.TOKEN_IDS] for layer, values in adapter.items() if token_rows.ROWS in values
    }
    embeddings = next((layer for layer in ids if layer.module is ties.embeddings), None)
    tied = {found.module for found in ties.of_embeddings()}
    return {
        layer: embeddings if embeddings and layer.module in tied and tokens.equal(ids[embeddings]) else layer
        for layer, tokens in ids.items()
    }
