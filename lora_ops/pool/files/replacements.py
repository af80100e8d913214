"""A file's tensors that take the place of the model's own: whole ones, and trained rows of an embedding."""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lora_ops.pool import torch_internals
from lora_ops.pool.files.paths import Found
from lora_ops.pool.layers import token_rows
from lora_ops.pool.layers.base import AdaptedLayer, Values
from lora_ops.pool.layers.obstacles import Obstacle
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.keys import Entry, Key
from lora_ops.pool.peft.targeting import is_named


class Located(NamedTuple):
    """A file's tensor, and the module that its key leads to."""

    key: Key
    entry: Entry
    found: Found

    @property
    def spellings(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.key.wrapped_path, self.key.path, keys.unwrapped(self.found.path))))


class Replacements(NamedTuple):
    tensors: Values  # by their names in the module
    token_rows: Values


class Ties:
    """The modules that share a parameter."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @functools.cached_property
    def embeddings(self) -> nn.Module | None:
        """The input embeddings, if the model says which they are."""
        try:
            return self._model.get_input_embeddings()
        except (AttributeError, NotImplementedError):
            return None

    def of(self, tensor: Tensor) -> list[tuple[Found, str]]:
        return self._owners.get(tensor, [])

    def of_embeddings(self) -> list[Found]:
        """The input embeddings among them."""
        weight = getattr(self.embeddings, "weight", None)
        return [] if weight is None else [found for found, _ in self.of(weight)]

    @functools.cached_property
    def _owners(self) -> dict[Tensor, list[tuple[Found, str]]]:
        """Only the innermost modules: BERT's head holds its decoder's bias too."""
        owners: dict[Tensor, list[tuple[Found, str]]] = defaultdict(list)
        for path, module in self._model.named_modules():
            if not any(module.children()):
                for name, parameter in module.named_parameters(recurse=False):
                    owners[parameter].append((Found(path, module), name))
        return owners


_Place = tuple[nn.Module, str]  # a module, and the name of a tensor in it


def match(
    located: Sequence[Located],
    config: Config,
    adapted: AdaptedModel,
    ties: Ties,
    trained: Collection[str],
    with_lora: Collection[AdaptedLayer],
) -> dict[AdaptedLayer, Replacements]:
    """Tensors that equal the model's are left out, unless their module's path is among `trained`."""
    whole = _whole_tensors([item for item in located if item.key.part != keys.TOKEN_ROWS], config, ties)
    _check_saved_modules({module for module, _ in whole}, config, adapted.model)
    tokens = _token_rows([item for item in located if item.key.part == keys.TOKEN_ROWS], config, ties)
    replaced: dict[nn.Module, tuple[AdaptedLayer, Replacements]] = {}

    def at(found: Found, name: str, entry: Entry) -> tuple[AdaptedLayer, Replacements]:
        try:
            if found.module not in replaced:
                replaced[found.module] = adapted.replaceable(found.path), Replacements({}, {})
            replaced[found.module][0].check_replaceable(name)
        except Obstacle as obstacle:
            raise ValueError(
                f"{entry.key} differs from the model's, and {found.path} cannot be replaced: {obstacle}"
            ) from None
        return replaced[found.module]

    for (module, name), (found, entry) in whole.items():
        if found.path in trained:
            entry.checked(getattr(module, name).shape, getattr(module, name).dtype)
        if found.path in trained or not are_equal(entry, getattr(module, name)):
            at(found, name, entry)[1].tensors[name] = entry.tensor.detach()
    for found, entry, indices in tokens:
        layer, replacements = at(found, "weight", entry)
        weight = replacements.tensors.get("weight", layer.module.weight)
        ids, rows = _distinct_rows(entry, indices, layer.module.weight)
        # DoRA's norms are those of the weight with its new rows.
        is_sparse = (
            layer.takes_token_rows
            and not replacements.tensors
            and not (config.use_dora and layer in with_lora)
        )
        if is_sparse and len(ids) <= token_rows.MAX_TOKENS:
            replacements.token_rows.update(token_rows.values(ids, rows))
        else:
            replacements.tensors["weight"] = (
                weight.detach().cpu().index_copy(0, ids, rows.to("cpu", weight.dtype))
            )
    return dict(replaced.values())


def are_equal(entry: Entry, other: Tensor) -> bool:
    """In the other's dtype. A NaN is refused as such, since it would only look like a difference."""
    # Another process holds a part of a sharded tensor, so that counts as different.
    is_readable = not other.is_meta and not hasattr(other, "device_mesh")
    if is_readable and torch.equal(entry.tensor.to(other.device, other.dtype), other):
        return True
    entry.checked(other.shape, other.dtype)
    return False


def _whole_tensors(
    located: Sequence[Located], config: Config, ties: Ties
) -> dict[_Place, tuple[Found, Entry]]:
    """PEFT gives a module in `modules_to_save` a copy of its own. Any other tensor it loads into the model,
    and so into all the modules that share it."""
    loaded: dict[_Place, tuple[Found, Entry]] = {}
    copies: dict[_Place, tuple[Found, Entry]] = {}
    for item in located:
        key, entry, found = item
        base, is_copy = _base_tensor(item), _is_copy(item, config)
        is_shared = not is_copy or (config.ties_saved_modules and found.module is ties.embeddings)
        for owner, name in (ties.of(base) if is_shared else None) or [(found, key.part)]:
            _, first = (copies if is_copy else loaded).setdefault((owner.module, name), (owner, entry))
            if first is not entry and not are_equal(entry, first.tensor):
                raise ValueError(f"{first.key} and {entry.key} differ, but are one tensor in this model")
    for (module, name), (_, entry) in list(copies.items()):
        # A file may hold a tied weight once, though the config saves both of its modules.
        for owner, tied_name in ties.of(getattr(module, name)):
            if _is_within([keys.unwrapped(owner.path)], config.modules_to_save):
                copies.setdefault((owner.module, tied_name), (owner, entry))
    return loaded | copies


def _check_saved_modules(filled: Collection[nn.Module], config: Config, model: nn.Module) -> None:
    """The base's head in place of the trained one would go unnoticed."""
    for name in sorted(config.modules_to_save):
        named = [module for path, module in model.named_modules() if is_named([keys.unwrapped(path)], [name])]
        inner = [descendant for module in named for descendant in module.modules()]
        if any(map(torch_internals.state_of, named)) and not any(
            descendant in filled for descendant in inner
        ):
            raise ValueError(f"the config's modules_to_save has {name}, but no tensor is for that module")


def _is_copy(item: Located, config: Config) -> bool:
    return (
        _is_within(item.spellings, config.modules_to_save) if item.key.is_copy is None else item.key.is_copy
    )


def _is_within(paths: Sequence[str], names: Collection[str]) -> bool:
    return is_named([path.rsplit(".", n)[0] for path in paths for n in range(path.count(".") + 1)], names)


def _base_tensor(item: Located) -> Tensor:
    (key, tensor), module = item.entry, item.found.module
    base = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]).get(
        item.key.part
    )
    if base is None:
        raise ValueError(f"{key} matches nothing in the model")
    if tensor.shape != base.shape:
        raise ValueError(
            f"{key} is {list(tensor.shape)}, but the model's is {list(base.shape)}: "
            "the adapter is for another model, another number of labels, or a resized vocabulary"
        )
    return base


def _token_rows(
    located: Sequence[Located], config: Config, ties: Ties
) -> list[tuple[Found, Entry, Sequence[int]]]:
    """The embeddings' rows go to the modules tied to them too, unless the config gives those other tokens."""
    rows: dict[nn.Module, tuple[Found, Entry, Sequence[int]]] = {}
    unnamed = []
    for item in located:
        names = (name for name in config.token_indices if _is_for_tokens(item, name, ties))
        if indices := next((config.token_indices[name] for name in names), None):
            rows[item.found.module] = item.found, item.entry, indices
        else:
            unnamed.append(item)
    if ties.embeddings in rows:
        _, entry, shared = rows[ties.embeddings]
        tied = ties.of_embeddings()
        if all(rows[found.module][2] == shared for found in tied if found.module in rows):
            rows |= {found.module: (found, entry, shared) for found in tied}
    for item in unnamed:
        # With saved embeddings, the file repeats the rows under a tied module's path.
        if item.found.module not in rows or not are_equal(item.entry, rows[item.found.module][1].tensor):
            raise ValueError(f"{item.entry.key} matches nothing in the config's trainable_token_indices")
    if config.token_indices and not rows:
        raise ValueError(f"the config has trainable_token_indices, but no key ends in {keys.TOKEN_ROWS}")
    return list(rows.values())


def _is_for_tokens(item: Located, name: str | None, ties: Ties) -> bool:
    if name is None and ties.embeddings is not None:
        return item.found.module is ties.embeddings
    return is_named(item.spellings, [name or "embed_tokens"])


def _distinct_rows(entry: Entry, indices: Sequence[int], weight: Tensor) -> tuple[Tensor, Tensor]:
    if max(indices) >= len(weight):
        raise ValueError(
            f"{entry.key} is for token {max(indices)}, but the model has {len(weight)} tokens: "
            "call resize_token_embeddings before attach"
        )
    reason = f"this model and the config's {len(indices)} trainable_token_indices"
    rows = entry.checked([len(indices), *weight.shape[1:]], weight.dtype, reason)
    positions = {token: position for position, token in enumerate(indices)}
    return torch.tensor(list(positions), device="cpu"), rows[list(positions.values())]
