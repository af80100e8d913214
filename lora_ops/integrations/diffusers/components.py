"""The parts of a pipeline that take adapters, as one module."""

import inspect
from typing import Any

import diffusers
from torch import nn

from lora_ops.pool.choice.choice import Choice

SECOND_DENOISER = "transformer_2"  # Wan 2.2's, for low noise
_DENOISERS = ("unet", "transformer")


class Components(nn.Module):
    """Holds the denoisers and text encoders into which diffusers itself loads LoRA, under their names."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__()
        names = [*_DENOISERS, SECOND_DENOISER, *getattr(pipeline, "_lora_loadable_modules", ())]
        for name in dict.fromkeys(names):
            if isinstance(module := _component(pipeline, name), nn.Module):
                self.add_module(name, module)


def _component(pipeline: Any, name: str) -> Any:
    module = vars(pipeline).get(name)
    return getattr(module, "_orig_mod", module)  # under the wrapper from torch.compile


def by_prefix(model: nn.Module) -> dict[str, tuple[str, nn.Module]]:
    """Each component's path in the model and its module, by the first step of its keys in diffusers' files.

    It is empty for a model that is neither a pipeline's components nor a denoiser.
    """
    if isinstance(model, Components):
        return {name: (f"{name}.", module) for name, module in model.named_children()}
    if isinstance(model, diffusers.ModelMixin) and isinstance(model, diffusers.loaders.PeftAdapterMixin):
        return {"unet" if "UNet" in type(model).__name__ else "transformer": ("", model)}
    return {}


def denoiser_prefix(model: nn.Module) -> str:
    return "unet" if "unet" in by_prefix(model) else "transformer"


class Unchanged:
    """Refuses a call with adapters once a component, or its `forward`, is no longer the one with the pool."""

    def __init__(self, pipeline: Any, components: Components) -> None:
        self._pipeline = pipeline
        self._installed = {name: (module, module.forward) for name, module in components.named_children()}

    def __call__(self, choice: Choice) -> None:
        for name, (module, forward) in self._installed.items() if choice.paths else ():
            if _component(self._pipeline, name) is not module or not _calls(module.forward, forward):
                raise ValueError(
                    f"the pipeline's {name} was replaced, or lost a hook from before attach: detach, and "
                    "attach again"
                )


def _calls(function: Any, inner: Any) -> bool:
    return inspect.unwrap(function, stop=lambda wrapper: wrapper is inner) is inner
