"""A prefill and a decode step of one model on a static cache. The base and the pool run the same code."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lora_ops import _compat
from lora_ops.bench.model.setups import NEW_TOKENS
from lora_ops.measure import timing


class _LayerCache:
    """One layer's part of a cache. Indexing the whole one would compile each layer for its own number."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:
        return self._layer.update(keys, values)


def _cache_keyword(model: Any) -> str:
    """Returns the name of the argument that takes the cache, which depends on transformers' version."""
    parameters = inspect.signature(model.get_decoder().forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def _call_layer(forward: Callable[..., Any], keyword: str, index: int, /, *args: Any, **kwargs: Any) -> Any:
    kwargs[keyword] = _LayerCache(kwargs[keyword].layers[index])
    return forward(*args, **kwargs)


def _compiled(module: torch.nn.Module) -> Callable[..., Any]:
    return torch.compile(module.forward, fullgraph=True, dynamic=False)


def compile_regions(model: Any) -> None:
    """Compiles the embedding, the head and the decoder layers. The first layer's graph serves them all."""
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        module.forward = _compiled(module)
    for index, layer in enumerate(model.model.layers):
        layer.forward = functools.partial(_call_layer, _compiled(layer), _cache_keyword(model), index)


class ForwardPass:
    """One forward pass, which can be repeated: it always writes the same places of the cache."""

    logits: Tensor  # [sequences, vocabulary], from the last run

    def __init__(self, model: Any, cache: Any, tokens: Tensor, start: int, options: dict[str, Any]) -> None:
        places = torch.arange(cache.layers[0].max_cache_len, device=tokens.device)
        positions = places[None, start : start + tokens.shape[1]]
        # As `generate` does for a static cache, the mask is made outside the forward pass.
        mask = (places <= positions[..., None]).repeat(len(tokens), 1, 1, 1)
        self._lengths, self._start = [layer.cumulative_length for layer in cache.layers], start
        self._forward = functools.partial(
            model,
            input_ids=tokens.contiguous(),
            attention_mask=mask,
            position_ids=positions.clone(),
            use_cache=True,
            logits_to_keep=1,
            **{_cache_keyword(model): cache},
            **options,
        )

    def __call__(self) -> None:
        _compat.fill_all(self._lengths, self._start)
        self.logits = self._forward().logits[:, 0]

    def capture(self) -> torch.cuda.CUDAGraph:
        """Captures the pass and replays it once, so that the logits that are checked are the graph's."""
        self()
        graph = timing.capture(self)
        graph.replay()
        return graph


def steps_of(model: Any, tokens: Tensor, **options: Any) -> dict[str, ForwardPass]:
    """Returns the prefill, which must run first, and the decode step of the last column of `tokens`."""
    from transformers import StaticCache

    config, (sequences, length) = model.config, tokens.shape
    cache = StaticCache(config=config, max_cache_len=length - 1 + NEW_TOKENS)
    heads = config.num_key_value_heads
    cache.early_initialization(sequences, heads, config.head_dim, model.dtype, tokens.device)
    return {
        "prefill": ForwardPass(model, cache, tokens[:, :-1], 0, options),
        "decode": ForwardPass(model, cache, tokens[:, -1:], length - 1, options),
    }
