"""Which of an adapter's values are trained, and which loads can resume it."""

from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.pool.files.replacements import Ties
from lora_ops.pool.layers import token_rows
from lora_ops.pool.layers.base import REPLACED, AdaptedLayer, Values
from lora_ops.pool.layers.lora_weights import LoraSlots
from lora_ops.pool.layers.matrix import MAGNITUDE
from lora_ops.pool.layers.obstacles import Obstacle
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.targeting import is_named
from lora_ops.pool.store.adapter import PackedAdapter, Source
from lora_ops.pool.store.memory import SlotBuffer
from lora_ops.pool.training import dora, tokens

Adapter = dict[AdaptedLayer, Values]

_TOKEN_PART = f"token_adapter.{keys.TOKEN_ROWS}"
# The ends of the keys that are not those of a module's copy.
_LORA_PARTS = (keys.A, keys.B, keys.EMBEDDING_A, keys.EMBEDDING_B, keys.MAGNITUDE, _TOKEN_PART)
_UNTRAINABLE = ("lora_bias", "bias")


def check_trainable(name: str, fields: Mapping[str, Any]) -> None:
    """Refuses a config with a field that the pool cannot train."""
    if found := [field for field in _UNTRAINABLE if fields.get(field) and fields[field] != "none"]:
        raise ValueError(f"{name!r} cannot be trained, since it has {' and '.join(found)}")
    dropout_of(fields)


def check_tokens(name: str, adapted: AdaptedModel, config: Config, adapter: Adapter) -> None:
    """Refuses trainable tokens that the slots would hold as a copy of the whole weight."""
    if (most := max(map(len, config.token_indices.values()), default=0)) > token_rows.MAX_TOKENS:
        raise ValueError(
            f"{name!r} cannot be trained, since it has {most} trainable_token_indices, and the limit is "
            f"{token_rows.MAX_TOKENS}: use modules_to_save"
        )
    changed = tokens.by_path(adapted.model, config)
    for layer, values in adapter.items():
        if layer.path in changed and (REPLACED in values or MAGNITUDE in values):
            raise ValueError(
                f"{name!r} cannot be trained, since it has trainable_token_indices in {layer.path} "
                "together with DoRA or a copy of that weight"
            )


def dropout_of(fields: Mapping[str, Any]) -> float:
    """Returns a config's checked `lora_dropout`."""
    p = fields.get("lora_dropout")
    if p is not None and (isinstance(p, bool) or not isinstance(p, Real) or not 0 <= float(p) <= 1):
        raise ValueError(f"dropout must be a number from 0 to 1, got {p!r:.80}")
    return float(p or 0)


def saved_modules(model: nn.Module, names: Collection[str]) -> dict[str, nn.Module]:
    """Returns the modules that `modules_to_save` names, and all within them, by their paths."""
    named = [module for path, module in model.named_modules() if path and is_named([path], names)]
    within = {inner for module in named for inner in module.modules()}
    return {path: module for path, module in model.named_modules() if module in within}


def _copied_layers(adapted: AdaptedModel, config: Config) -> Iterator[AdaptedLayer]:
    """Yields the layers of which the adapter trains a copy."""
    modules = saved_modules(adapted.model, config.modules_to_save)
    if config.ties_saved_modules:
        modules |= dict(Ties(adapted.model).of_embeddings())
    for path, module in modules.items():
        if any(True for _ in module.parameters(recurse=False)):
            try:
                layer = adapted.replaceable(path)
                layer.check_replaceable("weight")
            except Obstacle as obstacle:
                raise ValueError(
                    f"modules_to_save has {path}, which cannot be replaced: {obstacle}"
                ) from None
            yield layer


def with_copies(adapted: AdaptedModel, adapter: Adapter, config: Config) -> Adapter:
    """Each module in `modules_to_save` gets the base's tensors, where the adapter has none of its own."""
    complete = dict(adapter)
    for layer in _copied_layers(adapted, config):
        if REPLACED not in (values := adapter.get(layer, {})):
            complete[layer] = layer.with_copy(values)
    return complete


def _key_parts(lora: LoraSlots) -> Iterator[tuple[str, str]]:
    return zip(lora.weight_names, (lora.prefix + part for part in lora.key_parts), strict=True)


@torch.inference_mode(False)
def new_sources(adapted: AdaptedModel, adapter: Adapter, config: Config) -> dict[SlotBuffer, Source]:
    """A parameter, yet to be filled, for each trained value. They are in the model's order."""
    copied, sources = set(_copied_layers(adapted, config)), {}
    token_owners = tokens.owners(adapted, adapter)
    for layer in dict.fromkeys([*adapted.targets.values(), *adapter]):
        parts = dict(pair for lora in layer.loras() for pair in _key_parts(lora))
        parts[MAGNITUDE] = keys.MAGNITUDE
        if token_owners.get(layer) is layer:
            parts[token_rows.ROWS] = _TOKEN_PART
        if layer in copied:
            parts |= {name: name for name, _ in layer.module.named_parameters(recurse=False)}
        for name, part in parts.items():
            if (value := adapter.get(layer, {}).get(name)) is not None:
                is_transposed = name == "weight" and layer.is_transposed and not layer.loras()[0].is_table
                shape = value.mT.shape if is_transposed else value.shape
                parameter = nn.Parameter(torch.empty(shape, dtype=torch.float32, device=layer.device))
                key = f"{keys.PREFIX}{layer.path}.{part}"
                sources[layer.buffers[name]] = Source(key, parameter, is_transposed)
    for layer, owner in token_owners.items():
        sources[layer.buffers[token_rows.ROWS]] = sources[owner.buffers[token_rows.ROWS]]
    for layer in dora.layers_of(adapter):
        sources |= dora.derived_sources(layer, sources[layer.buffers[MAGNITUDE]])
    return sources | dict(_tied(adapted, config, sources))


def _tied(
    adapted: AdaptedModel, config: Config, sources: Mapping[SlotBuffer, Source]
) -> Iterator[tuple[SlotBuffer, Source]]:
    """Under `ensure_weight_tying`, the head's A and B are the embeddings' B and A, transposed."""
    if not (config.ties_lora or config.ties_saved_modules):
        return
    ties = Ties(adapted.model)
    if ties.embeddings is None or (owner := adapted.layers.get(ties.embeddings)) is None:
        return
    for _, module in ties.of_embeddings():
        if (layer := adapted.layers.get(module)) is None or layer is owner:
            continue
        # An embedding's A is kept transposed already.
        pairs = [("a", "a", False), ("b", "b", False)]
        if not layer.loras()[0].is_table:
            pairs = [("a", "b", True), ("b", "a", False)]
        for name, shared, is_transposed in pairs if config.ties_lora else [("weight", "weight", False)]:
            if layer.buffers.get(name) in sources and owner.buffers.get(shared) in sources:
                yield (
                    layer.buffers[name],
                    sources[owner.buffers[shared]]._replace(is_transposed=is_transposed),
                )


def copied_paths(packed: PackedAdapter | None) -> set[str]:
    """Returns the paths of the modules whose copies an adapter is training."""
    sources = {} if packed is None else packed.sources
    return {buffer.path for buffer, source in sources.items() if not source.key.endswith(_LORA_PARTS)}


def check_resumable(
    name: str, old: PackedAdapter, fields: Mapping[str, Any], values: Mapping[SlotBuffer, Tensor]
) -> None:
    """Refuses a load that does not fit a trainable adapter's parameters, which its optimiser holds."""
    check_trainable(name, fields)
    held = old.values()
    was, now = (
        {buffer: held[buffer].shape for buffer in old.buffers},
        {buffer: value.shape for buffer, value in values.items()},
    )
    if was != now:
        difference = "ranks" if was.keys() == now.keys() else "targets"
        raise ValueError(
            f"{name!r} is being trained, and this adapter has other {difference}: unload it first"
        )
    first: dict[nn.Parameter, Tensor] = {}
    for buffer, source in old.sources.items():
        if source.derived is not None:
            continue
        value = source.oriented(values[buffer])
        if first.setdefault(source.parameter, value) is not value and not torch.equal(
            first[source.parameter], value
        ):
            raise ValueError(
                f"{name!r} is being trained with tied weights, which differ in this adapter: unload it first"
            )
