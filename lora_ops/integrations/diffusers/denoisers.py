"""Stand-ins for the `forward` of a denoiser, and of the blocks that diffusers compiles one by one."""

import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lora_ops.integrations.diffusers import pipelines
from lora_ops.pool import calls, torch_internals
from lora_ops.pool.choice.inputs import Input, PassInputs
from lora_ops.pool.choice.rows import RowMap
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.model import AdaptedModel

# The arguments whose dict may hold a "scale" for the adapters.
_ATTENTION_OPTIONS = ("cross_attention_kwargs", "joint_attention_kwargs", "attention_kwargs")


class DenoiserForward(calls.Forward):
    """The latents show the batch's size, and so that a modulation layer has a row for each sample."""

    def batch(self, outer: PassInputs, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PassInputs:
        rows = _batch_size(args, kwargs)
        inputs = outer.inputs if rows is None else (*outer.inputs, Input(rows, None))
        return PassInputs(inputs, outer.prompts, None, outer.is_in_model)


def _batch_size(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    latents = args[0] if args else kwargs.get("hidden_states", kwargs.get("sample"))
    return latents.shape[0] if isinstance(latents, Tensor) and latents.dim() > 1 else None


def install(adapted: AdaptedModel, denoiser: Any) -> None:
    adapted.start_passes_at(denoiser, DenoiserForward())
    adapted.wrap(denoiser, "forward", _forward, denoiser)
    torch_internals.skip_frames(_forward, _run)
    repeated = getattr(denoiser, "_repeated_blocks", None) or ()
    for module in denoiser.modules():
        if type(module).__name__ in repeated:
            adapted.wrap(module, "forward", _block_forward_of(type(module).__name__), None)


def _forward(selection: Selection, method: calls.Method, denoiser: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It stays plain Python in a compiled denoiser, whose graph sees neither the names nor the scale."""
    if torch_internals.is_tracing():
        if any((kwargs.get(name) or {}).get("scale", 1) != 1 for name in _ATTENTION_OPTIONS):
            raise ValueError(
                "a compiled function around the denoiser cannot apply scale: compile the denoiser"
            )
        return method(*args, **kwargs)
    scale, kwargs = _without_scale(denoiser, kwargs)
    if scale == 1 and pipelines.LAYOUT.get() is None:
        return method(*args, **kwargs)
    named = calls.request_of(kwargs.pop("adapter_names", None))
    return selection.run(functools.partial(_run, selection, scale, method, args, kwargs), named)


def _run(selection: Selection, scale: float, method: calls.Method, args: Any, kwargs: Any) -> Any:
    _follow_rows(selection, scale, _batch_size(args, kwargs))
    return method(*args, **kwargs)


@torch_internals.never_traced
def _follow_rows(selection: Selection, scale: float, rows: int | None) -> None:
    request = selection.request()
    if (layout := pipelines.LAYOUT.get()) is not None and not request.is_single:
        request = request.take(layout.prompt_of_each(rows or 0))
    selection.follow(request if scale == 1 else request.scaled(scale))


@torch_internals.never_traced
def _without_scale(denoiser: Any, kwargs: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """Returns the scale, and the arguments for the denoiser, which needs it only for adapters of its own."""
    for name in _ATTENTION_OPTIONS:
        if (options := kwargs.get(name)) is not None:
            rest = dict(options)
            scale = rest.get("scale", 1) if vars(denoiser).get("peft_config") else rest.pop("scale", 1)
            return scale, kwargs | {name: rest or None}
    return 1, kwargs


def _block_forward(selection: Selection, method: calls.Method, _: None, /, *args: Any, **kwargs: Any) -> Any:
    """A block that is compiled alone builds its own routings, so that one graph serves all blocks.

    Those of the pass depend on which of the layers before the block have run with adapters.
    """
    state = selection.local.state
    outer = state.row_map
    if not torch_internals.is_tracing() or outer is None or outer.is_traced:
        return method(*args, **kwargs)
    state.row_map = RowMap(state.table, state.batch, selection.memory.num_slots)
    try:
        return method(*args, **kwargs)
    finally:
        state.row_map = outer


@functools.cache
def _block_forward_of(class_name: str) -> calls.Method:
    """Returns a copy of `_block_forward` for one class of blocks.

    The compiler counts recompilations, and notes which sizes vary, for each code object. With one for all
    classes, Flux would exceed `recompile_limit` at its third shape of batch.
    """
    return types.FunctionType(_block_forward.__code__.replace(co_name=f"{class_name}_forward"), globals())
