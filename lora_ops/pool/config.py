"""PEFT's adapter config: the fields that decide ranks and scalings, and the refusal of all others."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

_Number = TypeVar("_Number", int, float)

# Their values cannot change the result: the tensors' keys say which layers are adapted, and
# `init_lora_weights` says whether an initialiser's settings were used.
_INERT = frozenset({
    "auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type",
    "ensure_weight_tying", "exclude_modules", "layers_pattern", "layers_to_transform", "target_modules",
    "astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config",
    "fan_in_fan_out", "lora_dropout", "megatron_core", "merge_weights", "qalora_group_size",
    "runtime_config", "velora_config",
})  # fmt: skip
_PLAIN_INITS = ("eva", "gaussian", "mica", "nora", "orthogonal")
_BASE_ALTERING_INITS = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


@dataclass(frozen=True)
class _PerLayer(Generic[_Number]):
    """A number that the first pattern to match a layer's path, or its tail, overrides."""

    default: _Number
    patterns: list[tuple[re.Pattern[str], _Number]]

    def at(self, path: str) -> _Number:
        return next((value for pattern, value in self.patterns if pattern.fullmatch(path)), self.default)


@dataclass(frozen=True)
class Config:
    rank: _PerLayer[int]
    alpha: _PerLayer[float]
    use_rslora: bool

    def scaling(self, path: str) -> float:
        rank = self.rank.at(path)
        return self.alpha.at(path) / (math.sqrt(rank) if self.use_rslora else rank)


def parse(fields: Mapping[str, Any], source: str) -> Config:
    """Check a config's fields. `source` names it in errors. A missing field has PEFT's default."""
    rest = {field: value for field, value in fields.items() if field not in _INERT}
    try:
        for field, only in (("peft_type", "LORA"), ("bias", "none")):
            if (value := rest.pop(field, only)) != only:
                raise ValueError(f"{field} = {value!r} is not supported, only {only!r}")
        _check_init(rest.pop("init_lora_weights", True))
        config = Config(
            rank=_per_layer(rest, "r", "rank_pattern", _rank),
            alpha=_per_layer(rest, "lora_alpha", "alpha_pattern", _alpha),
            use_rslora=_flag("use_rslora", rest.pop("use_rslora", False)),
        )
        if switched_on := [f"{field} = {value!r}" for field, value in rest.items() if value]:
            raise ValueError(f"{', '.join(switched_on)} is not supported: the pool runs plain LoRA only")
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    return config


def _check_init(init: object) -> None:
    if init is None or isinstance(init, bool) or str(init).lower() in _PLAIN_INITS:
        return
    if str(init).lower().startswith(_BASE_ALTERING_INITS):
        raise ValueError(
            f"init_lora_weights = {init!r} is not supported, because the adapter was trained against altered "
            "base weights. PEFT's save_pretrained(path_initial_model_for_weight_conversion=...) converts it"
        )
    raise ValueError(f"init_lora_weights = {init!r} is unknown, and may have altered the base weights")


def _flag(field: str, value: object) -> bool:
    if value not in (None, False, True):
        raise ValueError(f"{field} must be true or false, got {value!r}")
    return bool(value)


def _rank(field: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{field} must be a positive integer, got {value!r}")
    return value


def _alpha(field: str, value: object) -> float:
    # The bound keeps the scaling finite in float32, and NaN fails it too.
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not abs(value) < 1e38:
        raise ValueError(f"{field} must be a finite number, got {value!r}")
    return value


def _per_layer(
    rest: dict[str, Any], field: str, pattern_field: str, check: Callable[[str, object], _Number]
) -> _PerLayer[_Number]:
    """Take a field and its overrides out of `rest`. PEFT's default for both r and alpha is 8."""
    overrides = rest.pop(pattern_field, None) or {}
    if not isinstance(overrides, Mapping):
        raise ValueError(f"{pattern_field} must map patterns to numbers, got {overrides!r}")
    patterns = []
    for key, value in overrides.items():
        try:
            pattern = re.compile(rf"(?:.*\.)?(?:{key})")
        except re.error as error:
            raise ValueError(f"{pattern_field} key {key!r} is no regular expression: {error.msg}") from None
        patterns.append((pattern, check(f"{pattern_field}[{key!r}]", value)))
    return _PerLayer(check(field, rest.pop(field, 8)), patterns)
