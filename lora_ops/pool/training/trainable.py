"""New adapters, and which loaded ones can be trained, resumed and saved."""

from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from torch import nn

from lora_ops.pool.layers.base import Layer, Values
from lora_ops.pool.layers.targets import matching
from lora_ops.pool.model import AdaptedModel
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.writer import can_peft_wrap
from lora_ops.pool.slots.adapter import PackedAdapter

_DROPOUT = "lora_dropout"
_OWN_TENSORS = "replaced tensors (modules_to_save, bias or trainable_token_indices)"


def initial(
    adapted: AdaptedModel, rank: int, alpha: float, targets: str | Collection[str] | None
) -> dict[Layer, Values]:
    if isinstance(alpha, bool) or not isinstance(alpha, Real):
        raise TypeError(f"alpha must be a number, got {type(alpha).__name__}")
    if not abs(alpha) < 1e38:
        raise ValueError(f"alpha must be finite, and below 1e38 to fit float32, got {alpha}")
    layers = {layer.path: layer for layer in adapted.targets.values()}
    paths: Collection[str] = [path for path, layer in layers.items() if can_peft_wrap(adapted.model, layer)]
    if targets is not None:
        paths = matching(layers, targets, "layer that attach has adapted")
    return {layers[path]: layers[path].initial(rank, float(alpha) / rank) for path in paths}


def named_parameters(adapted: AdaptedModel, packed: PackedAdapter) -> list[tuple[str, nn.Parameter]]:
    names = {
        layer.buffers[name]: f"{keys.PREFIX}{layer.path}.{lora.prefix}{part}"
        for layer in adapted.targets.values()
        for lora in layer.loras()
        for name, part in zip(
            lora.weight_names,
            (keys.EMBEDDING_A, keys.EMBEDDING_B) if lora.is_table else (keys.A, keys.B),
            strict=True,
        )
    }
    return [(names[buffer], parameter) for buffer, parameter in packed.parameters.items()]


def features_of(fields: Mapping[str, Any], adapter: Mapping[Layer, Values]) -> list[str]:
    """What a loaded adapter has beyond plain LoRA."""
    features = [field for field in ("use_dora", "lora_bias") if fields.get(field)]
    if not features and any(
        values.keys() - {name for lora in layer.loras() for name in lora.specs()}
        for layer, values in adapter.items()
    ):
        features.append(_OWN_TENSORS)
    return features + [_DROPOUT] * bool(fields.get(_DROPOUT))


def check_trainable(name: str, packed: PackedAdapter) -> None:
    if packed.features:
        remedy = (
            f": load it with a config whose {_DROPOUT} is 0" if list(packed.features) == [_DROPOUT] else ""
        )
        raise ValueError(f"{name!r} cannot be trained, since it has {' and '.join(packed.features)}{remedy}")


def check_resumable(name: str, old: PackedAdapter, new: PackedAdapter) -> None:
    """A load into a trainable adapter keeps its parameters, or its optimiser would silently train nothing."""
    check_trainable(name, new)
    was, now = ({buffer: value.shape for buffer, value in own.values().items()} for own in (old, new))
    if was != now:
        difference = "ranks" if was.keys() == now.keys() else "targets"
        raise ValueError(
            f"{name!r} is being trained, and this adapter has other {difference}: unload it first"
        )
