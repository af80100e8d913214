"""PEFT's adapter config: the fields that the pool acts on, and the refusal of all others."""

import math
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from lora_ops._files import printable
from lora_ops.pool.peft.patterns import Budget, Patterns
from lora_ops.pool.peft.targeting import Targets, names

_Number = TypeVar("_Number", int, float)

# They cannot change the result: `init_lora_weights` says whether an initialiser's settings were used.
_INERT = frozenset({
    "auto_mapping", "base_model_name_or_path", "inference_mode", "revision", "task_type",
    "astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config",
    "fan_in_fan_out", "lora_dropout", "megatron_core", "merge_weights", "qalora_group_size",
    "runtime_config", "velora_config",
})  # fmt: skip
# PEFT takes even an empty dict in these for a variant with its default settings.
_VARIANTS = ("arrow_config", "kasa_config", "monteclora_config", "use_bdlora")
# `ensure_weight_tying` acts only where the config names a module so.
_TIED_NAMES = ("embed_tokens", "lm_head")
_UNSLOTH_EXPERTS = "unsloth_fused_expert_lora"
_EXPERT_LAYOUTS = {"lora_A_layout": "grouped_by_expert", "lora_B_layout": "rank_major"}  # PEFT's
_BIASES = ("none", "all", "lora_only")
_PLAIN_INITS = ("eva", "gaussian", "mica", "nora", "orthogonal")
_BASE_ALTERING_INITS = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


@dataclass(frozen=True)
class _PerLayer(Generic[_Number]):
    """A number that the first pattern to match a layer's path, or its tail, overrides."""

    default: _Number
    patterns: Patterns
    overrides: list[_Number]

    def at(self, *spellings: str) -> _Number:
        """Raises PatternError, without the file's name, if the patterns take too long."""
        index = next(
            (position for position in map(self.patterns.first, spellings) if position is not None), None
        )
        return self.default if index is None else self.overrides[index]


@dataclass(frozen=True)
class Config:
    rank: _PerLayer[int]
    alpha: _PerLayer[float]
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    targets: Targets
    modules_to_save: frozenset[str]
    # By the modules' names. None stands for the input embeddings.
    token_indices: Mapping[str | None, list[int]]
    ensure_weight_tying: bool
    peft_version: tuple[int, ...] | None

    @property
    def ties_saved_modules(self) -> bool:
        """Whether modules that are tied to the embeddings share the adapter's copy of them."""
        saved = {name.rpartition(".")[2] for name in self.modules_to_save}
        return self.ensure_weight_tying and not saved.isdisjoint(_TIED_NAMES)

    @property
    def ties_lora(self) -> bool:
        """Whether they share the embeddings' A and B."""
        return (
            self.ensure_weight_tying and not self.ties_saved_modules and self.targets.names_any(_TIED_NAMES)
        )

    def scaling(self, *spellings: str) -> float:
        rank = self.rank.at(*spellings)
        return self.alpha.at(*spellings) / (math.sqrt(rank) if self.use_rslora else rank)


def parse(fields: Mapping[str, Any], source: str) -> Config:
    """Check a config's fields. `source` names it in errors. A missing field has PEFT's default."""
    rest = {field: value for field, value in fields.items() if field not in _INERT}
    try:
        _check_choice("peft_type", rest.pop("peft_type", "LORA"), ("LORA",))
        _check_choice("bias", rest.pop("bias", "none"), _BIASES)
        _check_init(rest.pop("init_lora_weights", True))
        _check_expert_layouts(rest.pop("lora_B_layout", None), rest.pop(_UNSLOTH_EXPERTS, None))
        if isinstance(mapping := fields.get("auto_mapping"), Mapping):  # It may keep its record there.
            _check_expert_layouts(None, mapping.get(_UNSLOTH_EXPERTS))
        budget = Budget()
        config = Config(
            rank=_per_layer(rest, "r", "rank_pattern", _rank, budget),
            alpha=_per_layer(rest, "lora_alpha", "alpha_pattern", _alpha, budget),
            use_rslora=_flag("use_rslora", rest.pop("use_rslora", False)),
            use_dora=_flag("use_dora", rest.pop("use_dora", False)),
            lora_bias=_flag("lora_bias", rest.pop("lora_bias", False)),
            targets=Targets(rest),
            modules_to_save=names("modules_to_save", rest.pop("modules_to_save", None)),
            token_indices=_token_indices(rest.pop("trainable_token_indices", None)),
            ensure_weight_tying=_flag("ensure_weight_tying", rest.pop("ensure_weight_tying", False)),
            peft_version=_version(rest.pop("peft_version", None)),
        )
        if config.use_dora and config.lora_bias:
            raise ValueError("use_dora and lora_bias are both on, which PEFT does not define")
        _check_switched_off(rest)
    except ValueError as error:
        raise ValueError(printable(f"{source}: {error}")) from None
    return config


def _check_choice(field: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{field} = {reprlib.repr(value)} is not supported, only {', '.join(choices)}")


def _check_expert_layouts(layout: object, record: Any) -> None:
    """Unsloth says how it has packed the experts' A and B: once for all, and again for each weight."""
    try:
        entries = [
            {"lora_B_layout": layout},
            record or {},
            *((record or {}).get("parameters") or {}).values(),
        ]
        found = [(field, entry.get(field)) for entry in entries for field in _EXPERT_LAYOUTS]
    except AttributeError:
        raise ValueError(
            f"{_UNSLOTH_EXPERTS} must be a dict of layouts, got {reprlib.repr(record)}"
        ) from None
    for field, value in found:
        if value is not None:
            _check_choice(field, value, (_EXPERT_LAYOUTS[field],))


def _check_switched_off(rest: Mapping[str, Any]) -> None:
    on = [field for field, value in rest.items() if value or (field in _VARIANTS and value == {})]
    if on:
        shown = ", ".join(f"{field!s:.80} = {reprlib.repr(rest[field])}" for field in on[:8])
        raise ValueError(f"{shown} is not supported, and ignoring it could change the results")


def _token_indices(value: object) -> dict[str | None, list[int]]:
    by_name: Any = value if isinstance(value, Mapping) else {} if value is None else {None: value}
    for name, ids in by_name.items():
        are_ids = isinstance(ids, (list, tuple)) and all(type(token) is int and token >= 0 for token in ids)
        if not are_ids or not (name is None or isinstance(name, str)):
            raise ValueError(
                "trainable_token_indices must be a list of token ids, or map modules to such lists, "
                f"got {reprlib.repr(value)}"
            )
    return {name: list(ids) for name, ids in by_name.items() if ids}


def _version(value: object) -> tuple[int, ...] | None:
    """The leading numbers: a build from source writes "0.18.1.dev0@<commit>"."""
    found = re.match(r"\d{1,9}(\.\d{1,9}){1,3}", value) if isinstance(value, str) else None
    return tuple(map(int, found[0].split("."))) if found else None


def alters_base(init: object) -> bool:
    """Whether this `init_lora_weights` changes the base weights as it makes an adapter."""
    return str(init).lower().startswith(_BASE_ALTERING_INITS)


def _check_init(init: object) -> None:
    if init is None or isinstance(init, bool) or str(init).lower() in _PLAIN_INITS:
        return
    if alters_base(init):
        raise ValueError(
            f"init_lora_weights = {reprlib.repr(init)} is not supported, because the adapter was trained "
            "against altered base weights. "
            "PEFT's save_pretrained(path_initial_model_for_weight_conversion=...) converts it"
        )
    raise ValueError(
        f"init_lora_weights = {reprlib.repr(init)} is unknown, and may have altered the base weights"
    )


def _flag(field: str, value: object) -> bool:
    if value not in (None, False, True):
        raise ValueError(f"{field} must be true or false, got {reprlib.repr(value)}")
    return bool(value)


def _rank(field: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value < 2**31:
        raise ValueError(f"{field} must be a positive 32-bit integer, got {reprlib.repr(value)}")
    return value


def _alpha(field: str, value: object) -> float:
    # The bound keeps the scaling finite in float32, and NaN fails it too.
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not abs(value) < 1e38:
        raise ValueError(f"{field} must be a finite number below 1e38, got {reprlib.repr(value)}")
    return value


def _per_layer(
    rest: dict[str, Any],
    field: str,
    pattern_field: str,
    check: Callable[[str, object], _Number],
    budget: Budget,
) -> _PerLayer[_Number]:
    """Take a field and its overrides out of `rest`. PEFT's default for both r and alpha is 8."""
    overrides = rest.pop(pattern_field, None) or {}
    if not isinstance(overrides, Mapping):
        raise ValueError(f"{pattern_field} must map patterns to numbers, got {reprlib.repr(overrides)}")
    patterns = Patterns(pattern_field, overrides, budget)
    values = [check(f"{pattern_field}[{key!r:.200}]", value) for key, value in overrides.items()]
    return _PerLayer(check(field, rest.pop(field, 8)), patterns, values)
