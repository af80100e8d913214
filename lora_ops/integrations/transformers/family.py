"""Tells the pool where transformers' models start a pass, and what their arguments say of the batch."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from lora_ops.integrations.transformers import generation, media, whisper
from lora_ops.pool import calls, patches, torch_internals
from lora_ops.pool.choice.inputs import PassInputs, inputs_of, prompts_of
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.families import Family
from lora_ops.pool.layers import kinds
from lora_ops.pool.layers.four_bit.compressed_tensors import awaits_widening, is_compressed
from lora_ops.pool.model import AdaptedModel

_DECOMPRESS_HOOK = "ct_decompress_hook"


def _kernelize(_: Selection, method: calls.Method, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """For the methods that rebind the forwards of norms and routers. `train` and `eval` call one."""
    with patches.keeping_forwards(model):
        return method(*args, **kwargs)


_STAND_INS: dict[str, calls.Method] = {
    "generate": generation.generate,
    "generate_with_fallback": whisper.generate_with_fallback,
    "_need_fallback": whisper.need_fallback,
    "set_use_kernels": _kernelize,
    "reset_kernels": _kernelize,
}


@dataclass(frozen=True)
class ModelForward(calls.Forward):
    """The `forward` of a `PreTrainedModel`."""

    main_input: str
    has_one_sequence: bool  # it is no encoder-decoder

    def batch(self, outer: PassInputs, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PassInputs:
        if outer.media is not None:
            return outer
        inputs = outer.inputs + inputs_of(self.main_input, args, kwargs)
        if outer.is_in_model:
            return PassInputs(inputs, outer.prompts, None, True)
        prompts = prompts_of(self.main_input, args, kwargs) if self.has_one_sequence else None
        return PassInputs(inputs, prompts, None, True)

    def check(self, selection: Selection, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        state = selection.local.state
        choice, count = state.table.choice, len(state.table.choice.entries)
        if state.batch.is_in_model:
            return
        if type(kwargs.get("cache")).__name__ == "PagedAttentionCache" and choice.request is None:
            raise RuntimeError(
                "this manager does not know of the pool: make it after attach, with init_continuous_batching "
                "of the model that the pool is attached to"
            )
        if choice.repeats > 1 and not choice.is_single:
            # Once the prompts are repeated, a batch of their own number would be one that has shrunk.
            inputs = inputs_of(self.main_input, args, kwargs)
            sizes = [shape.sequences for shape in inputs if shape.tokens is not None]
            if count * choice.repeats in sizes:
                return selection.repeat(1, choice.entries.repeat_interleave(choice.repeats, 0))
        if choice.is_single or choice.has_index or kwargs.get("position_ids") is None:
            return
        prompts = prompts_of(self.main_input, args, kwargs)
        if prompts and count > prompts.sequences and not selection.memory.is_capturing():
            packed = prompts.packed_sequences()
            if packed is not None and (found := int(packed[-1, -1]) + 1) != count:
                raise ValueError(
                    f"the pool got {count} names, but position_ids shows {found} packed sequences in a "
                    f"batch of {prompts.sequences}. Give one entry for each of those sequences"
                )


@dataclass(frozen=True)
class Encoding(calls.Forward):
    """A method that turns images, videos or sounds into features for the prompts' placeholder tokens."""

    encoder: media.Encoder
    tower: ModelForward | None = None  # if it is the `forward` of a model

    def batch(self, outer: PassInputs, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PassInputs:
        # Called on its own, it has a name for each item.
        if outer.media is not None or not (
            outer.is_in_model or (outer.prompts is not None and not outer.inputs)
        ):
            return outer if self.tower is None else self.tower.batch(outer, args, kwargs)
        return PassInputs(outer.inputs, outer.prompts, self.encoder.media(args, kwargs), outer.is_in_model)


class Transformers(Family):
    """Every `PreTrainedModel` in the model starts a pass, since `generate` calls an encoder on its own."""

    def prepare(self, model: nn.Module) -> None:
        if (size := max(getattr(module, "_tp_size", None) or 1 for module in model.modules())) > 1:
            raise ValueError(
                f"the model was loaded with tp_size = {size}, and the pool cannot adapt layers that are "
                "split among processes. Load it whole or with fsdp_size, or use lora_ops.parallel"
            )
        if any(map(awaits_widening, model.modules())) and not any(
            _DECOMPRESS_HOOK in vars(module) for module in model.modules()
        ):
            raise ValueError(
                "this is a part of a compressed-tensors model, whose first call would widen it under the "
                "pool. Attach the whole model, and choose the part by targets"
            )
        # compressed-tensors would decompress in the first call, and rebind every `forward`, ours included.
        for module in list(model.modules()):
            if (handle := vars(module).get(_DECOMPRESS_HOOK)) and not _can_stay_compressed(module):
                torch_internals.hooks_of(handle)[handle.id](module, ())

    def install(self, adapted: AdaptedModel) -> None:
        placeholders: dict[nn.Module, Mapping[str, int]] = {}
        towers: dict[nn.Module, media.Encoder] = {}
        for module in adapted.model.modules():
            if handle := vars(module).get(_DECOMPRESS_HOOK):
                hooks = torch_internals.hooks_of(handle)
                adapted.on_restore.append(
                    functools.partial(operator.setitem, hooks, handle.id, hooks[handle.id])
                )
                hooks[handle.id] = _stay_compressed
            main_input = getattr(module, "main_input_name", None)
            config: Any = getattr(module, "config", None)
            outer, inner = placeholders.get(module, {}), media.placeholders(config) if main_input else {}
            placeholders |= dict.fromkeys(module.children(), inner or outer)
            if not main_input:
                continue
            forward = ModelForward(main_input, not getattr(config, "is_encoder_decoder", False))
            if outer and main_input != "input_ids" and not hasattr(module, "get_image_features"):
                is_sound = main_input in ("input_features", "input_values")
                unknown = media.Encoder(outer.get("audio" if is_sound else "image"))
                adapted.start_passes_at(module, Encoding(towers.get(module, unknown), tower=forward))
            else:
                adapted.start_passes_at(module, forward)
            for owner, name, encoder in media.encoders(module, config):
                if name == "forward" and hasattr(owner, "main_input_name"):
                    towers[owner] = encoder
                else:
                    adapted.start_passes_at(owner, Encoding(encoder), name)
            for name, stand_in in _STAND_INS.items():
                adapted.wrap(module, name, stand_in, module)


def _can_stay_compressed(model: nn.Module) -> bool:
    """Whether the pool runs all of a model's compressed layers. The library widens all of them or none."""
    paths = [path for path, module in model.named_modules() if is_compressed(module)]
    return all(kinds.packed_at(model, path, max_rank=1) is not None for path in paths)


def _stay_compressed(model: nn.Module, args: Sequence[Any]) -> None:
    """Takes the place of the hook that would widen the weights."""
