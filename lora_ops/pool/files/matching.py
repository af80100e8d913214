"""Matches PEFT's tensors to the model's layers.

Every tensor is used, equals the base's, is refused, or is reported as having no part in the result.
"""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from lora_ops._files import printable
from lora_ops.pool.files import replacements
from lora_ops.pool.files.paths import Found, Paths
from lora_ops.pool.files.replacements import Located, Replacements, Ties
from lora_ops.pool.layers import parents, targets
from lora_ops.pool.layers.base import AdaptedLayer, Values
from lora_ops.pool.layers.kinds import layer_at
from lora_ops.pool.layers.obstacles import Obstacle
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.keys import Entry, Parts
from lora_ops.pool.peft.patterns import PatternError

# VeLoRA compresses activations with this in training. It has no part in the result.
_TRAINING_ONLY = "lora_velora_embed"
_UNSELECTED = "the config's target_modules, exclude_modules and layers_to_transform do not select the module"
_NEVER_CALLED = "the model never calls the module, so its B is still zero"

_Ignored = dict[str, list[str]]  # keys, by the reason


def match(
    tensors: Mapping[str, Any], config: Config, adapted: AdaptedModel, trained: Collection[str] = ()
) -> dict[AdaptedLayer, Values]:
    """The checked values for each layer that the adapter touches. Nothing is written.

    Tensors that equal the base's are left out, except in the modules whose paths are among `trained`.
    """
    ignored: _Ignored = defaultdict(list)
    try:
        adapter = _match(tensors, config, adapted, ignored, trained)
    except ValueError as error:
        raise (PatternError if isinstance(error, PatternError) else ValueError)(printable(error)) from None
    if ignored:
        warnings.warn(printable(f"load ignored {_listing(ignored)}"), stacklevel=3)
    return adapter


def _listing(ignored: _Ignored) -> str:
    return "; ".join(
        f"{ignored_keys[0]}{f' and {len(ignored_keys) - 1} more' * (len(ignored_keys) > 1)}, since {reason}"
        for reason, ignored_keys in ignored.items()
    )


def _match(
    tensors: Mapping[str, Any],
    config: Config,
    adapted: AdaptedModel,
    ignored: _Ignored,
    trained: Collection[str],
) -> dict[AdaptedLayer, Values]:
    ties = Ties(adapted.model)
    located = _locate(tensors, adapted.model, ties, ignored)
    lora = _lora_parts([item for item in located if item.key.is_lora], config, adapted, ties, ignored)
    replaced = replacements.match(
        [item for item in located if not item.key.is_lora], config, adapted, ties, trained, lora
    )
    if not lora:
        raise ValueError("there are no LoRA tensors" + f" but {_listing(ignored)}" * bool(ignored))
    if config.ties_lora:
        _tie_to_embeddings(lora, adapted, ties)

    adapter: dict[AdaptedLayer, Values] = {}
    for layer in dict.fromkeys([*lora, *replaced]):
        found, others = lora.get(layer, []), replaced.get(layer, Replacements({}, {}))
        adapter[layer] = layer.read(found, others.tensors, config, adapted.max_rank) | others.token_rows
        for parts in found:
            parts.check_taken()
    return adapter


def _locate(tensors: Mapping[str, Any], model: nn.Module, ties: Ties, ignored: _Ignored) -> list[Located]:
    entries = [keys.entry_of(key, tensor) for key, tensor in tensors.items()]
    parsed = keys.parse([entry.key for entry in entries])
    paths = Paths(model, {key.path for key in parsed})
    located = []
    for key, entry in zip(parsed, entries, strict=True):
        if found := paths.find(key.path):
            located.append(Located(key, entry, found))
        elif not (reason := paths.why_unused(key.path)):
            raise ValueError(f"{entry.key} matches nothing: the model has no {key.path or key.part}")
        elif (key.path, key.part, key.is_copy) == ("lm_head", "weight", False) and _is_tied(model):
            # The head is absent, but this is the embeddings' weight too.
            located += [Located(key, entry, found) for found in ties.of_embeddings()]
        else:
            ignored[reason].append(entry.key)
    return located


def _is_tied(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "tie_word_embeddings", False)


def _lora_parts(
    located: list[Located], config: Config, adapted: AdaptedModel, ties: Ties, ignored: _Ignored
) -> dict[AdaptedLayer, list[Parts]]:
    by_path: dict[tuple[str, int], list[Located]] = defaultdict(list)
    for item in located:
        by_path[item.key.path, item.key.depth].append(item)
    lora: dict[AdaptedLayer, list[Parts]] = defaultdict(list)
    for (path, depth), group in by_path.items():
        first = group[0]
        if not _is_selected(first, config, adapted, ties):
            ignored[_UNSELECTED] += [item.entry.key for item in group]
            continue
        if first.found.module not in adapted.targets and _has_no_effect(group, adapted):
            ignored[_NEVER_CALLED] += [item.entry.key for item in group]
            continue
        parts = Parts(path + ".base_layer" * depth, first.spellings)
        for item in group:
            if item.key.part != _TRAINING_ONLY:
                parts.add(item.key.part, item.entry)
        lora[_layer_of(first.entry, first.found, adapted)].append(parts)
    return dict(lora)


def _is_selected(item: Located, config: Config, adapted: AdaptedModel, ties: Ties) -> bool:
    """Only their shapes tell the experts' weights apart, so `expert_tensors` checks those."""
    module, model = item.found.module, adapted.model
    # Whether or not they are adapted, and in whatever form they hold their weights.
    holds_experts = hasattr(module, "down_proj") and not isinstance(module.down_proj, nn.Module)
    if holds_experts or config.targets.has_parameter_of(item.spellings, module):
        return True
    if config.ties_lora and any(found.module is module for found in ties.of_embeddings()):
        return True
    return config.targets.has_module(item.spellings, targets.is_inner_linear(model, module))


def _has_no_effect(group: list[Located], adapted: AdaptedModel) -> bool:
    """PEFT's "all-linear" also wraps layers whose weight the model only reads. They get no gradient."""
    tensors = {located.key.part: located.entry.tensor for located in group}
    is_zero = tensors.keys() == {keys.A, keys.B} and not tensors[keys.B].any()
    return is_zero and parents.only_reader(adapted.model, group[0].found.path) is not None


def _layer_of(entry: Entry, found: Found, adapted: AdaptedModel) -> AdaptedLayer:
    if found.module in adapted.targets:
        return adapted.targets[found.module]
    reason = "it is not among the targets given to attach"
    try:
        if found.module not in adapted.layers or not adapted.layers[found.module].takes_weights:
            layer_at(adapted.model, found.path, adapted.max_rank)
    except Obstacle as obstacle:
        reason = str(obstacle)
    raise ValueError(f"{entry.key} is for {found.path}, which is not adapted: {reason}")


def _tie_to_embeddings(lora: dict[AdaptedLayer, list[Parts]], adapted: AdaptedModel, ties: Ties) -> None:
    """A file may hold shared tensors once. The head's A and B are the embeddings' B and A, transposed."""
    tied = [found.module for found in ties.of_embeddings()]
    if not (source := next((found[0] for layer, found in lora.items() if layer.module in tied), None)):
        return
    a, b = source.get(keys.EMBEDDING_A), source.get(keys.EMBEDDING_B)
    if not a and not b:
        a, b = _transposed(source.get(keys.B)), _transposed(source.get(keys.A))
    if not a or not b:
        return
    for found in ties.of_embeddings():
        layer = _layer_of(a, found, adapted)
        shared = {keys.EMBEDDING_A: a, keys.EMBEDDING_B: b}
        if not layer.loras()[0].is_table:
            shared = {keys.A: _transposed(b), keys.B: _transposed(a)}
        parts = lora.setdefault(layer, [Parts(found.path, [found.path])])[0]
        for part, entry in shared.items():
            if not (stored := parts.get(part)):
                parts.add(part, entry)
            elif not replacements.are_equal(stored, entry.tensor):
                raise ValueError(f"{stored.key} and {entry.key} differ, but ensure_weight_tying ties them")


def _transposed(entry: Any) -> Any:
    return entry and Entry(entry.key, entry.tensor.transpose(0, -1))
