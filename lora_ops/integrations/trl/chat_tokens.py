"""Trains the tokens that `chat_template_path` adds, for which TRL resizes the embeddings under the pool."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lora_ops.integrations.transformers.training.attributes import temporarily
from lora_ops.integrations.transformers.training.trainer import AdapterTrainerMixin
from lora_ops.pool.layers.token_rows import MAX_TOKENS
from lora_ops.pool.peft import keys
from lora_ops.pool.pool import Pool, adapted_model, reattached

_Exported = tuple[dict[str, Tensor], dict[str, Any]]  # an adapter's tensors and config


class ChatTokensMixin(AdapterTrainerMixin):
    """Gives every adapter the new tokens of a TRL trainer's chat template."""

    _trl_module: Any  # the trainer's, which calls `clone_chat_template`

    def __init__(self, *args: Any, pool: Pool, **kwargs: Any) -> None:
        self._new_tokens: list[int] = []
        clone = self._trl_module.clone_chat_template

        def clone_for_pool(*given: Any) -> Any:
            result = _cloned(clone, pool, *given)
            self._new_tokens = result[2]
            return result

        with temporarily(self._trl_module, clone_chat_template=clone_for_pool):
            super().__init__(*args, pool=pool, **kwargs)

    def _find_adapters(self) -> None:
        super()._find_adapters()
        if not self._new_tokens:
            return
        embeddings, _ = _paths_of(self._adapted.model)
        for name in self._trainable():
            if _missing(self._new_tokens, self.pool.config(name), embeddings):
                raise ValueError(
                    f"{name!r} would not train or save the new tokens of chat_template_path: create or load "
                    "it before making the trainer"
                )


def _paths_of(model: Any) -> tuple[str, str | None]:
    """Returns the paths of the embeddings and the head."""
    paths = {module: path for path, module in model.named_modules()}
    return paths[model.get_input_embeddings()], paths.get(model.get_output_embeddings())


def _missing(tokens: list[int], config: dict[str, Any], embeddings: str) -> list[int]:
    """Returns those of the tokens for which an adapter has no row of its own."""
    if embeddings in _copies(config):
        return []
    held = (config["trainable_token_indices"] or {}).get(embeddings, [])
    return [token for token in tokens if token not in held]


def _cloned(clone: Callable[..., Any], pool: Pool, model: Any, *args: Any) -> Any:
    """Runs TRL's `clone_chat_template` with the pool detached, and loads the adapters again afterwards."""
    embeddings, head = _paths_of(model)
    is_tied = head is not None and model.get_output_embeddings().weight is model.get_input_embeddings().weight
    adapters = {name: (pool.state_dict(name), pool.config(name)) for name in pool.names()}
    trainable = set(adapted_model(pool).registry.adapters)
    for name, adapter in adapters.items():
        _check_resizable(name, adapter, embeddings, head, is_tied)
    new_tokens: list[int] = []
    try:
        with reattached(pool):
            result = clone(model, *args)
        new_tokens = result[2]
    finally:
        for name, adapter in adapters.items():
            tensors, config = _resized(adapter, model, embeddings, head)
            if 0 < len(new_tokens) <= MAX_TOKENS:
                _add_tokens((tensors, config), model, new_tokens, embeddings, head, is_tied)
            pool.load(name, tensors, config=config)
            if name in trainable:
                pool.parameters(name)
                # The first load has rounded the values to the model's dtype.
                pool.load(name, tensors, config=config)
    if len(new_tokens) > MAX_TOKENS and any(
        embeddings not in _copies(config) for _, config in adapters.values()
    ):
        raise ValueError(
            f"chat_template_path added {len(new_tokens)} tokens, and the limit is {MAX_TOKENS}: "
            f"give the adapters modules_to_save={[path for path in (embeddings, head) if path]}"
        )
    return result


def _copies(config: dict[str, Any]) -> list[str]:
    return config["modules_to_save"] or []


def _check_resizable(name: str, adapter: _Exported, embeddings: str, head: str | None, is_tied: bool) -> None:
    """Refuses an adapter to which PEFT could not add trainable tokens."""
    for path in filter(None, (embeddings, head)):
        if path in adapter[1]["target_modules"]:
            raise ValueError(
                f"chat_template_path resizes {path}, in which {name!r} has LoRA: use targets='all-linear'"
            )
    copies = _copies(adapter[1])
    if is_tied and head in copies and embeddings not in copies:
        raise ValueError(
            f"the new tokens of chat_template_path change the tied {head} too, so leave it out of the "
            f"modules_to_save of {name!r}"
        )


def _resized(adapter: _Exported, model: Any, embeddings: str, head: str | None) -> _Exported:
    """Returns an adapter whose copies of the embeddings and the head have the base's new size and rows."""
    tensors = dict(adapter[0])
    for path in {embeddings, head}.intersection(_copies(adapter[1])):
        for key, base in _tensors_of(model, path).items():
            tensors[key] = torch.cat([tensors[key][: len(base)], base[len(tensors[key]) :]])
    return tensors, dict(adapter[1])


def _add_tokens(
    adapter: _Exported, model: Any, tokens: list[int], embeddings: str, head: str | None, is_tied: bool
) -> None:
    """Gives an adapter the rows that it lacks, and as TRL does a copy of the head, unless that is tied."""
    (tensors, config), copies = adapter, _copies(adapter[1])
    if tokens := _missing(tokens, config, embeddings):
        indices = dict(config["trainable_token_indices"] or {})
        indices[embeddings] = indices.get(embeddings, []) + tokens
        key = f"{keys.PREFIX}{embeddings}.token_adapter.{keys.TOKEN_ROWS}"
        rows = model.get_input_embeddings().weight.detach()[tokens].cpu()
        tensors[key] = torch.cat([tensors[key], rows]) if key in tensors else rows
        config["trainable_token_indices"] = indices
    if head is not None and head not in copies and (not is_tied or embeddings in copies):
        tensors |= _tensors_of(model, head)
        config["modules_to_save"] = [*copies, head]


def _tensors_of(model: Any, path: Any) -> dict[str, Tensor]:
    state = model.get_submodule(path).state_dict()
    return {f"{keys.PREFIX}{path}.{name}": tensor.cpu() for name, tensor in state.items()}
