"""Takes a module's 4-bit weights away while they are packed, so that there is one copy of each."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lora_ops.pool import patches, torch_internals
from lora_ops.pool.layers.four_bit.layout import Layout, Weights

_HOST = torch.device("cpu")
_ADVICE = "is packed for lora-ops while the pool is attached: take it from state_dict(), or detach first"


class HiddenWeight:
    """Stands where a weight was. It tells its shape, dtype and device, and refuses to give or take values."""

    requires_grad = False

    def __init__(self, owner: "PackedModule", name: str, shape: torch.Size, dtype: torch.dtype) -> None:
        self._owner, self._name, self.shape, self.dtype = owner, name, shape, dtype

    @property
    def device(self) -> torch.device:
        return self._owner.device

    def __repr__(self) -> str:
        return f"<{self._name}, which {_ADVICE}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as `copy` asks, before there is any state
            raise AttributeError(name)
        # transformers saves an MXFP4 weight from this attribute of its kernels' own tensor class.
        if name == "storage" and not isinstance(self.dtype, torch.dtype):
            return self._owner.originals(_HOST)[self._name].storage
        raise AttributeError(f"{self._owner.path}.{self._name} {_ADVICE}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise AttributeError(f"{self._owner.path}.{self._name} {_ADVICE}")
        super().__setattr__(name, value)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"this 4-bit weight {_ADVICE}")


class PackedModule:
    """The packed weights of one module, which saves and moves as if it still had its own."""

    def __init__(self, model: nn.Module, path: str, layout: Layout) -> None:
        self._model, self.path, self._layout = model, path, layout
        self._module: Any = model.get_submodule(path)
        self.weights: Weights = {}  # empty while the module has its own
        self._parameter_names = list(torch_internals.parameters_of(self._module))
        self._stand_ins: dict[str, HiddenWeight] = {}
        self._cast_to: torch.dtype | None = None  # of the model's last cast, which the originals have missed
        self._load_hook: RemovableHandle | None = None

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values()) + self._layout.host_bytes

    @torch.no_grad()
    @torch.inference_mode(False)
    def take(self) -> None:
        """Packs the weights, unless the layout finds that it cannot. `give_back` undoes any part of this."""
        module, layout = self._module, self._layout
        self.weights = layout.pack(module) or {}
        if not self.weights:
            return
        for name in layout.hidden:
            weight = getattr(module, name)
            vars(module)[name] = self._stand_ins[name] = HiddenWeight(self, name, weight.shape, weight.dtype)
            torch_internals.parameters_of(module).pop(name, None)
        vars(module).update(layout.on_host)
        patches.patch(module, "_save_to_state_dict", self._save)
        patches.patch(module, "_load_from_state_dict", self._load)
        patches.patch(module, "_apply", self._apply)
        self._load_hook = self._model.register_load_state_dict_pre_hook(self._before_model_loads)

    def hide(self, name: str, shape: torch.Size, dtype: torch.dtype) -> None:
        """Gives the module a `HiddenWeight` under a name that it lacks."""
        self._stand_ins[name] = HiddenWeight(self, name, shape, dtype)
        patches.patch(self._module, name, self._stand_ins[name])

    def give_back(self) -> None:
        """It is safe to repeat."""
        if self._load_hook is not None:
            self._load_hook.remove()
        if self.weights:
            self._put_into(self._module, self.device)
            self.weights = {}

    def check_unreplaced(self) -> None:
        """Raises if a tensor was assigned to the module that the packed weights would ignore."""
        for name in self._stand_ins:
            if not isinstance(getattr(self._module, name, None), HiddenWeight):
                raise ValueError(
                    f"the {name} of {self.path} was replaced after attach: detach, and attach again"
                )

    @torch.no_grad()
    @torch.inference_mode(False)
    def originals(self, device: torch.device) -> dict[str, Any]:
        """The module's hidden attributes, as they would be without the pool."""
        originals = self._layout.originals(self.weights, device)
        for value in originals.values():
            if self._cast_to is not None and isinstance(value, nn.Parameter) and value.is_floating_point():
                value.data = value.data.to(self._cast_to)
        return originals

    def _put_into(self, module: Any, device: torch.device) -> None:
        parameters = torch_internals.parameters_of(module)
        for name, value in self.originals(device).items():
            if name in self._parameter_names:
                parameters.setdefault(name, value)
                vars(module).pop(name, None)
            elif name not in self._stand_ins or vars(module).get(name) is self._stand_ins[name]:
                vars(module)[name] = value
        for name in filter(parameters.__contains__, self._parameter_names):  # in their first order
            parameters[name] = parameters.pop(name)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        """The originals go to the host, since the device may have no room for a second model."""
        twin = copy.copy(self._module)
        twin._parameters = dict(torch_internals.parameters_of(self._module))
        self._put_into(twin, _HOST)
        type(twin)._save_to_state_dict(twin, *args, **kwargs)

    def _before_model_loads(self, _: nn.Module, state_dict: dict[str, Any], prefix: str, *__: Any) -> None:
        """Refuses before the first module has loaded anything."""
        self._check_unchanged(state_dict, f"{prefix}{self.path}.")

    def _load(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Loads the module's other tensors, if the packed ones are to stay as they are."""
        self._check_unchanged(state_dict, prefix)
        keys = [prefix + name for name in self._layout.hidden if name in self._parameter_names]
        missing_keys.extend(key for key in keys if key not in state_dict)
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        load = type(self._module)._load_from_state_dict
        load(self._module, rest, prefix, local_metadata, strict, missing_keys, *args, **kwargs)

    def _check_unchanged(self, state_dict: dict[str, Any], prefix: str) -> None:
        given = {prefix + name: name for name in self._layout.hidden if prefix + name in state_dict}
        originals = self.originals(_HOST) if given else {}
        for key, name in given.items():
            if not torch.equal(_bytes(state_dict[key]), _bytes(originals[name])):
                raise ValueError(f"{key} is packed for lora-ops: detach the pool before loading other values")

    def _apply(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """The packed weights follow `model.to(device)`, and the originals `model.to(dtype)`."""
        floats = (torch.empty(0, dtype=dtype, device=self.device) for dtype in (torch.float16, torch.float32))
        if len(dtypes := {convert(probe).dtype for probe in floats}) == 1:
            self._cast_to = dtypes.pop()
        device = convert(torch.empty(0, dtype=torch.uint8, device=self.device)).device
        self.weights = {name: weight.to(device) for name, weight in self.weights.items()}
        return type(self._module)._apply(self._module, convert, *args, **kwargs)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.data.cpu().reshape(-1).view(torch.uint8)
