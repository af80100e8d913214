"""A small module, such as a norm, of which adapters bring their own copy."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops import _compat
from lora_ops.pool.layers.base import REPLACED, Base, Layer, Values
from lora_ops.pool.slots.memory import Spec
from lora_ops.pool.slots.rows import Rows


def _shallow_copy(module: nn.Module) -> nn.Module:
    """It shares the module's tensors, but neither its hooks nor the dicts that hold the tensors."""
    twin = copy.copy(module)
    vars(twin).update({name: own.copy() for name, own in vars(module).items() if isinstance(own, dict)})
    _compat.drop_forward_hooks(twin)
    return twin


class Replaced(Layer):
    def __init__(self, path: str, module: nn.Module) -> None:
        super().__init__(path, module)
        # It runs with the slots' tensors in place of its own, and the model's module stays untouched.
        self._twin = _shallow_copy(module).eval()
        vars(self._twin).pop("forward", None)  # accelerate's, which would call the original
        self._names = list(_compat.state_of(module))

    def specs(self) -> dict[str, Spec]:
        tensors = _compat.state_of(self._twin)
        specs = {name: Spec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        return super().specs() | specs

    def values(self, replaced: Values) -> Values:
        return {**_compat.state_of(self.module), **replaced, REPLACED: torch.tensor(1, device="cpu")}

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        x, slots = inputs[0], self.trained_rows(rows).slots
        tensors = {name: self.tensor(name)[slots] for name in self._names}
        if torch.is_grad_enabled():
            # The other rows read any slot. No NaN may pass between them and its adapter.
            is_replaced = self.buffers[REPLACED].of(rows.slots) != 0
            x = self.where_replaced(rows, x, x.detach())
            tensors = {
                name: torch.where(is_replaced.view(-1, *[1] * (own.dim() - 1)), own, own.detach())
                for name, own in tensors.items()
            }
        if rows.is_by_token:
            sequences = rows.by_slot(x)[:, None]
        else:
            sequences = x[None] if rows.sequences == 1 else x.unflatten(0, (rows.sequences, -1))
        return self.where_replaced(rows, torch.vmap(self._run)(tensors, sequences), base())

    def _run(self, tensors: dict[str, Tensor], x: Tensor) -> Tensor:
        # The call swaps the module's tensors while it runs, so threads cannot share one.
        twin = self._twin if _compat.is_tracing() else _shallow_copy(self._twin)
        return torch.func.functional_call(twin, tensors, (x,))
