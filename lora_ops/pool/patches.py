"""Puts our methods in the place of a model's own, and takes them away again."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from lora_ops import _compat
from lora_ops.pool import calls, continuous_batching, media, whisper
from lora_ops.pool.layers import parents
from lora_ops.pool.layers.base import Layer
from lora_ops.pool.layers.linear import Linear, OwnForward
from lora_ops.pool.slots.selection import Selection

# Set on every module with attributes that a pool stands in for: their earlier values, or None.
_PATCHED = "_lora_ops_patched"

_GENERATION: dict[str, Callable[..., Any]] = {
    "generate": calls.generate,
    "generate_batch": continuous_batching.generate_batch,
    "init_continuous_batching": continuous_batching.init_continuous_batching,
    "generate_with_fallback": whisper.generate_with_fallback,
    "_need_fallback": whisper.need_fallback,
}


def has_pool(model: nn.Module) -> bool:
    return any(_PATCHED in vars(module) for module in model.modules())


def decompress(model: nn.Module) -> None:
    """compressed-tensors would do it in the first call, and rebind every `forward`, ours included."""
    for module in list(model.modules()):
        if handle := vars(module).get("ct_decompress_hook"):
            _compat.hook_of(handle)(module, ())


def patch(module: nn.Module, name: str, value: object) -> None:
    vars(module).setdefault(_PATCHED, {}).setdefault(name, vars(module).get(name))
    vars(module)[name] = value


def restore(module: nn.Module) -> None:
    for name, earlier in vars(module).pop(_PATCHED, {}).items():
        vars(module).pop(name, None)
        if earlier is not None:
            vars(module)[name] = earlier


def wrap_calls(model: nn.Module, selection: Selection, layers: Collection[Layer]) -> None:
    # Compiled as a frame of its own, `is_tracing` would answer for itself and not for its caller.
    _compat.skip_frames(calls.forward, _compat.is_tracing)
    _wrap_parents(model, selection, layers)
    placeholders: dict[nn.Module, Mapping[str, int]] = {}
    towers: dict[nn.Module, media.Encoder] = {}
    for module in model.modules():
        main_input = getattr(module, "main_input_name", None)
        config: Any = getattr(module, "config", None)
        outer, own = placeholders.get(module, {}), media.placeholders(config) if main_input else {}
        placeholders |= dict.fromkeys(module.children(), own or outer)
        for name, value in parents.without_fused_paths(module).items():
            patch(module, name, value)
        # `generate` calls an encoder without the model around it.
        if module is model or main_input:
            kind: Any = calls.Forward(main_input, not getattr(config, "is_encoder_decoder", False))
            if outer and main_input != "input_ids" and not hasattr(module, "get_image_features"):
                is_sound = main_input in ("input_features", "input_values")
                unknown = media.Encoder(outer.get("audio" if is_sound else "image"))
                kind = calls.Encoding(towers.get(module, unknown), tower=kind)
            _wrap(module, "forward", calls.forward, selection, kind)
        for owner, name, encoder in media.encoders(module, config) if main_input else ():
            if name == "forward" and hasattr(owner, "main_input_name"):
                towers[owner] = encoder
            else:
                _wrap(owner, name, calls.forward, selection, calls.Encoding(encoder))
        for name, around in _GENERATION.items() if main_input else ():
            _wrap(module, name, around, selection, module)


def _wrap_parents(model: nn.Module, selection: Selection, layers: Collection[Layer]) -> None:
    read: dict[nn.Module, list[Layer]] = defaultdict(list)
    for layer in layers:
        path, _, name = layer.path.rpartition(".")
        parent = model.get_submodule(path)
        layer.is_time_first = parents.is_time_first(parent)
        if isinstance(layer, (Linear, OwnForward)) and name in parents.mentions_of(parent).read:
            layer.is_watched = True
            read[parent].append(layer)
    for parent, own in read.items():
        _wrap(parent, "forward", parents.forward, selection, own)


def _wrap(
    module: nn.Module, name: str, around: Callable[..., Any], selection: Selection, context: object
) -> None:
    if (method := getattr(module, name, None)) is not None:
        # A partial follows its model into a deep copy. `generate` reads the signature to see what to pass.
        wrapped = functools.partial(around, selection, method, context)
        patch(module, name, functools.update_wrapper(wrapped, method, updated=()))
