"""Finds the module that a file's path means, though another class or release may have saved the file."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import nn

from lora_ops.pool.peft import keys

# The steps by which the classes of one checkpoint hold the same layers.
_OUTER_STEPS = ("base_model", "model", "module")
_TEXT_STEPS = ("language_model", "text_model")
# The parts of a checkpoint that only some of its classes have.
_HEAD = re.compile(r"lm_head|embed_out|proj_out|cls|score|classifier|qa_outputs")
_MEDIA = re.compile(r"vision|visual|image|video|audio|speech|multi_modal|connector")
_TEXT = re.compile(r"text_|language_")
_KEYS_AND_VALUES = ("k_proj", "v_proj", "k_norm", "v_norm")


class Found(NamedTuple):
    path: str  # in the model
    module: nn.Module


class Paths:
    """The model's modules, by the paths of one file. A path for one expert leads to its experts' module."""

    def __init__(self, model: nn.Module, paths: Collection[str]) -> None:
        self._model: Any = model
        self._modules = {
            keys.unwrapped(path): Found(path, module)
            for path, module in reversed([*model.named_modules(remove_duplicate=False)])
        }
        self._reads_text = getattr(model, "main_input_name", "input_ids") == "input_ids"
        self._outer_steps = {*_OUTER_STEPS, getattr(model, "base_model_prefix", "")}
        # A file that fits as it is needs no renaming, and PEFT's result for it is the only right one.
        fits = all(self._exactly(path) for path in paths)
        self._renamed = {} if fits else _renamed(model, paths)

    def find(self, path: str) -> Found | None:
        spellings = (self._renamed.get(path, path), path)
        for lookup in (self._exactly, self._in_another_class):
            for spelling in spellings:
                if found := lookup(spelling):
                    return found
        return None

    def why_unused(self, path: str) -> str | None:
        """For a path that `find` does not know: why it can have no part in this model's results."""
        path = self._renamed.get(path, path)
        parent, _, name = path.rpartition(".")
        attention = self.find(parent) if name in _KEYS_AND_VALUES else None
        if attention and getattr(attention.module, "is_kv_shared_layer", False):
            return "the layer shares an earlier layer's keys and values"
        kinds = [_HEAD.fullmatch] if getattr(self._model, "base_model", None) is self._model else []
        if hasattr(self._model, "main_input_name"):
            kinds.append(_MEDIA.search if self._reads_text else _TEXT.search)
        part = [*self._tails(path)][-1].partition(".")[0]
        steps = {step for known in self._modules for step in known.split(".")}
        if any(is_kind(part) and not any(map(is_kind, steps)) for is_kind in kinds):
            return f"{type(self._model).__name__} has no {part}"
        return None

    def _exactly(self, path: str) -> Found | None:
        if path not in self._modules and (one := keys.ONE_EXPERT.fullmatch(path)):
            found = self._modules.get(one["experts"])
            return found if found and hasattr(found.module, "down_proj") else None
        return self._modules.get(path)

    def _in_another_class(self, path: str) -> Found | None:
        for tail in self._tails(path):
            # A tower's own class has no outer step, so a path with one is not the tower's.
            options = [*self._by_tail.get(tail, ())]
            if not options or tail == path:
                options += self._by_tail_in_towers.get(tail, ())
            found = list({option.module: option for option in reversed(options)}.values())
            if len(found) > 1:
                first, second, *_ = sorted(option.path for option in found)
                raise ValueError(
                    f"{path} is ambiguous: it could be {first} or {second}. "
                    "Give the keys the model's own paths, or attach to the part that the adapter is for"
                )
            if found:
                return found[0]
        one = keys.ONE_EXPERT.fullmatch(path)
        experts = self._in_another_class(one["experts"]) if one else None
        return experts if experts and hasattr(experts.module, "down_proj") else None

    def _tails(self, path: str, text_steps: Collection[str] = _TEXT_STEPS) -> Iterator[str]:
        """The path, and what is left of it after each of its outer steps."""
        yield path
        step, _, rest = path.partition(".")
        if rest and (step in self._outer_steps or (self._reads_text and step in text_steps)):
            yield from self._tails(rest, text_steps)

    @functools.cached_property
    def _by_tail(self) -> dict[str, list[Found]]:
        # CLIP's `text_model` is one of two equal towers, where a `language_model` is the model's main part.
        return self._index([""], ("language_model",))

    @functools.cached_property
    def _by_tail_in_towers(self) -> dict[str, list[Found]]:
        """A tower is a model within the model that has a config of its own, or any within an embedder."""
        config = getattr(self._model, "config", None) if hasattr(self._model, "main_input_name") else None
        towers = [
            f"{path}."
            for path, (_, module) in self._modules.items()
            if path and hasattr(module, "main_input_name") and module.config is not config
        ]
        return self._index(towers, ())

    def _index(self, starts: Collection[str], text_steps: Collection[str]) -> dict[str, list[Found]]:
        index: dict[str, list[Found]] = defaultdict(list)
        for path, found in self._modules.items():
            for start in filter(path.startswith, starts):
                index[[*self._tails(path.removeprefix(start), text_steps)][-1]].append(found)
        return index


def _renamed(model: nn.Module, paths: Collection[str]) -> dict[str, str]:
    """The paths as transformers would rename them in a checkpoint for this model."""
    if not hasattr(model, "main_input_name"):
        return {}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if not isinstance(transform, WeightRenaming)]
    renamed = {}
    for path in sorted(paths):  # Some renamings apply only once they have seen an earlier key.
        key = f"{path}.weight"
        for renaming in renamings:
            key, _ = renaming.rename_source_key(key)
        # A converter splits or permutes the weight, so that A and B would no longer fit it.
        if keys.ONE_EXPERT.fullmatch(path) or not any(
            converter.rename_source_key(key)[1] for converter in converters
        ):
            renamed[path] = key.removesuffix(".weight")
    return renamed
