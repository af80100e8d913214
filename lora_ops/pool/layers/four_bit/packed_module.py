"""Takes a module's 4-bit weights away while they are packed, so that there is one copy of each."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from lora_ops.pool import patches, torch_internals
from lora_ops.pool.layers.four_bit.layout import Layout, Weights

_HOST = torch.device("cpu")
_ADVICE = "is packed for lora-ops while the pool is attached: take it from state_dict(), or detach first"


class HiddenWeight:
    """Stands where a weight was. It tells its shape, dtype and device, and refuses to give any value."""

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

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"this 4-bit weight {_ADVICE}")


class PackedModule:
    """The packed weights of one module, which saves and moves as if it still had its own."""

    def __init__(self, path: str, module: Any, layout: Layout) -> None:
        self.path, self._module, self._layout = path, module, layout
        self.weights: Weights = {}  # empty while the module has its own
        self._parameter_names = list(torch_internals.parameters_of(module))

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
            vars(module)[name] = HiddenWeight(self, name, weight.shape, weight.dtype)
            torch_internals.parameters_of(module).pop(name, None)
        vars(module).update(layout.on_host)
        patches.patch(module, "_save_to_state_dict", self._save)
        patches.patch(module, "_load_from_state_dict", self._load)
        patches.patch(module, "_apply", self._apply)

    def give_back(self) -> None:
        """It is safe to repeat."""
        if self.weights:
            self._put_into(self._module, self.device)
            self.weights = {}

    def check_unreplaced(self) -> None:
        """Assigning a parameter takes away the `HiddenWeight` of that name."""
        if self._layout.hidden[0] in torch_internals.parameters_of(self._module):
            raise ValueError(f"the weight of {self.path} was replaced after attach: detach, and attach again")

    @torch.no_grad()
    @torch.inference_mode(False)
    def originals(self, device: torch.device) -> dict[str, Any]:
        return self._layout.originals(self.weights, device)

    def _put_into(self, module: Any, device: torch.device) -> None:
        parameters = torch_internals.parameters_of(module)
        for name, value in self.originals(device).items():
            if name in self._parameter_names:
                parameters.setdefault(name, value)
                vars(module).pop(name, None)
            else:
                vars(module)[name] = value
        for name in filter(parameters.__contains__, self._parameter_names):  # in their first order
            parameters[name] = parameters.pop(name)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        """The originals go to the host, since the device may have no room for a second model."""
        twin = copy.copy(self._module)
        twin._parameters = dict(torch_internals.parameters_of(self._module))
        self._put_into(twin, _HOST)
        type(twin)._save_to_state_dict(twin, *args, **kwargs)

    def _load(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Loads the module's other tensors, if the packed ones are to stay as they are."""
        given = {prefix + name: name for name in self._layout.hidden if prefix + name in state_dict}
        originals = self.originals(_HOST) if given else {}
        for key, name in given.items():
            if not torch.equal(_bytes(state_dict[key]), _bytes(originals[name])):
                raise ValueError(f"{key} is packed for lora-ops: detach the pool before loading other values")
        rest = {key: value for key, value in state_dict.items() if key not in given}
        type(self._module)._load_from_state_dict(self._module, rest, prefix, *args, **kwargs)

    def _apply(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """The packed weights follow `model.to(device)`."""
        device = convert(torch.empty(0, dtype=torch.uint8, device=self.device)).device
        self.weights = {name: weight.to(device) for name, weight in self.weights.items()}
        return type(self._module)._apply(self._module, convert, *args, **kwargs)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.data.cpu().reshape(-1).view(torch.uint8)
