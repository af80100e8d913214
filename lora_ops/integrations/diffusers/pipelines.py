"""Stand-ins for a pipeline's call, which tell the denoiser whose prompt each row of its batch is.

They are on the classes, so they also serve a pipeline that shares an adapted denoiser, as after `from_pipe`.
"""

import functools
import inspect
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn

from lora_ops.integrations import callers
from lora_ops.pool.calls import Method
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.families import Family
from lora_ops.pool.model import AdaptedModel

_MODULE = "diffusers.pipelines.pipeline_utils"
# The most copies of the images that one batch holds: 2 for [negatives; positives] under guidance, and 1 where
# guidance makes two calls. In all of these, a prompt's images are adjacent.
_COPIES = {
    "StableDiffusionPipeline": 2,
    "StableDiffusionImg2ImgPipeline": 2,
    "StableDiffusionInpaintPipeline": 2,
    "StableDiffusionXLPipeline": 2,
    "StableDiffusionXLImg2ImgPipeline": 2,
    "StableDiffusionXLInpaintPipeline": 2,
    "StableDiffusionControlNetPipeline": 2,
    "StableDiffusionXLControlNetPipeline": 2,
    "FluxPipeline": 1,
    "QwenImagePipeline": 1,
    "WanPipeline": 1,
}


class Layout(NamedTuple):
    """The batch of one call of a pipeline."""

    prompts: int
    images: int  # for each prompt
    most_copies: int  # as in `_COPIES`

    def prompt_of_each(self, rows: int) -> list[int]:
        """Returns the prompt that each row of the denoiser's batch belongs to."""
        prompts = [prompt for prompt in range(self.prompts) for _ in range(self.images)]
        if rows not in (len(prompts), self.most_copies * len(prompts)):
            raise ValueError(
                f"the denoiser got a batch of {rows} for {self.prompts} prompts of {self.images} images, "
                "so the pool cannot tell their adapters: use a single name or dict"
            )
        return prompts * (rows // len(prompts))


# While a pipeline runs with a list of names.
LAYOUT: ContextVar[Layout | None] = ContextVar("lora_ops_layout", default=None)


class Pipelines(Family):
    """Serves a pool on a pipeline, and one on a denoiser or text encoder that a pipeline may come to hold."""

    def install(self, adapted: AdaptedModel) -> None:
        callers.watch_for(adapted, _install)


def _install() -> None:
    if base := getattr(sys.modules.get(_MODULE), "DiffusionPipeline", None):
        callers.stand_in_below(base, {"__call__": _call, "encode_prompt": _encode_prompt})


def _selections(pipeline: Any) -> list[Selection]:
    modules = [module for module in vars(pipeline).values() if isinstance(module, nn.Module)]
    return callers.selections_in(nn.ModuleList(modules))


def _call(method: Method, pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    """All steps are one call of the pool, so a `load` meanwhile changes none of them."""
    if not (requests := callers.take_requests(_selections(pipeline), kwargs)):
        return method(pipeline, *args, **kwargs)
    call, layout = functools.partial(method, pipeline, *args, **kwargs), None
    if any(not request.is_single for request in requests.values()):
        bound = inspect.signature(method).bind(pipeline, *args, **kwargs)
        layout = _layout(method, pipeline, bound.arguments)
        for request in requests.values():
            request.check_inputs(layout.prompts, type(pipeline).__name__)
        bound.arguments.update(_negatives_for_each(layout.prompts, bound.arguments))
        call = functools.partial(method, *bound.args, **bound.kwargs)
    token = LAYOUT.set(layout)
    try:
        return callers.run(call, {selection: request.simplified() for selection, request in requests.items()})
    finally:
        LAYOUT.reset(token)


def _negatives_for_each(prompts: int, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Repeats a negative that all prompts share. Flux and Qwen-Image would run it once, and broadcast it."""
    repeated: dict[str, Any] = {}
    for name, value in arguments.items() if prompts > 1 else ():
        if name.startswith("negative_") and isinstance(value, str):
            repeated[name] = [value] * prompts
        elif name.startswith("negative_") and isinstance(value, Tensor) and len(value) == 1:
            repeated[name] = value.repeat_interleave(prompts, 0)
    return repeated


def _layout(method: Method, pipeline: Any, arguments: Mapping[str, Any]) -> Layout:
    """A subclass has its parent's layout only if it has its parent's `__call__`."""
    copies = _COPIES.get(method.__qualname__.partition(".")[0])
    if copies is None or not method.__module__.startswith("diffusers.pipelines."):
        raise ValueError(
            f"the pool does not know how {type(pipeline).__name__} lays out its batch, so it cannot take a "
            "list: use a single name or dict for all prompts"
        )
    prompts = arguments.get("prompt") or arguments.get("prompt_embeds")
    if prompts is None:
        raise ValueError("a list of names needs prompt or prompt_embeds")
    images = arguments.get("num_images_per_prompt") or arguments.get("num_videos_per_prompt") or 1
    return Layout(1 if isinstance(prompts, str) else len(prompts), images, copies)


def _encode_prompt(method: Method, pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pipeline hands its `scale` to the text encoders as this method's `lora_scale`."""
    call = functools.partial(method, pipeline, *args, **kwargs)
    for selection in _selections(pipeline):
        scale = inspect.signature(method).bind(pipeline, *args, **kwargs).arguments.get("lora_scale")
        if scale not in (None, 1):
            call = functools.partial(
                callers.run_following, selection, selection.request().scaled(scale), call
            )
    return call()
