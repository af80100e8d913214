"""Stand-ins for a pipeline's call, which tell the denoiser whose prompt each row of its batch is.

They are on the classes, so they also serve a pipeline that shares an adapted denoiser, as after `from_pipe`.
"""

import functools
import inspect
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import diffusers
from torch import nn

from lora_ops.integrations import callers
from lora_ops.pool.calls import Method, request_of
from lora_ops.pool.choice.selection import Selection

# The most copies of the images that one batch holds: 2 for [negatives; positives] under guidance, and 1 where
# guidance makes two calls. In all of these, a prompt's images are adjacent.
_COPIES = {
    "StableDiffusionPipeline": 2,
    "StableDiffusionImg2ImgPipeline": 2,
    "StableDiffusionInpaintPipeline": 2,
    "StableDiffusionXLPipeline": 2,
    "StableDiffusionXLImg2ImgPipeline": 2,
    "StableDiffusionXLInpaintPipeline": 2,
    "FluxPipeline": 1,
    "QwenImagePipeline": 1,
    "WanPipeline": 1,
}


class Layout(NamedTuple):
    """The batch of one call of a pipeline."""

    prompts: int
    images: int  # for each prompt
    most_copies: int

    def prompt_of_each(self, rows: int) -> list[int]:
        prompts = [prompt for prompt in range(self.prompts) for _ in range(self.images)]
        if rows not in (len(prompts), self.most_copies * len(prompts)):
            raise ValueError(
                f"the denoiser got a batch of {rows} for {self.prompts} prompts of {self.images} images, "
                "so the pool cannot tell their adapters: use a single name or dict"
            )
        return prompts * (rows // len(prompts))


# While a pipeline runs with a list of names.
LAYOUT: ContextVar[Layout | None] = ContextVar("lora_ops_layout", default=None)


def install() -> None:
    """diffusers imports a pipeline's class only when it is named, so later classes get the stand-ins too."""
    base: Any = diffusers.DiffusionPipeline
    if "__init_subclass__" not in vars(base):
        base.__init_subclass__ = classmethod(_init_subclass)
    _install_below(base)


def _init_subclass(kind: Any, /, **options: Any) -> None:
    super(diffusers.DiffusionPipeline, kind).__init_subclass__(**options)
    _install_below(kind)


def _install_below(kind: Any) -> None:
    for name, around in (("__call__", _call), ("encode_prompt", _encode_prompt)):
        if inspect.isfunction(vars(kind).get(name)):
            callers.stand_in(kind, name, around)
    for subclass in kind.__subclasses__():
        _install_below(subclass)


def _selections(pipeline: Any) -> list[Selection]:
    modules = [module for module in vars(pipeline).values() if isinstance(module, nn.Module)]
    return callers.selections_in(nn.ModuleList(modules))


def _arguments(method: Method, *args: Any, **kwargs: Any) -> Mapping[str, Any]:
    return inspect.signature(method).bind(*args, **kwargs).arguments


def _call(method: Method, pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    """All steps are one call of the pool, so a `load` meanwhile changes none of them."""
    if not (selections := _selections(pipeline)):
        return method(pipeline, *args, **kwargs)
    named = request_of(kwargs.pop("adapter_names", None))
    requests, layout = {selection: named or selection.request() for selection in selections}, None
    for selection, request in requests.items():
        if not request.is_single:
            layout = _layout(method, pipeline, _arguments(method, pipeline, *args, **kwargs))
            request.check_inputs(layout.prompts, type(pipeline).__name__)
            requests[selection] = request.simplified()
    token = LAYOUT.set(layout)
    try:
        return callers.run(functools.partial(method, pipeline, *args, **kwargs), requests)
    finally:
        LAYOUT.reset(token)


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
    if (scale := _arguments(method, pipeline, *args, **kwargs).get("lora_scale")) not in (None, 1):
        for selection in _selections(pipeline):
            call = functools.partial(selection.run, functools.partial(_scaled, selection, scale, call))
    return call()


def _scaled(selection: Selection, scale: float, function: Method) -> Any:
    selection.follow(selection.request().scaled(scale))
    return function()
