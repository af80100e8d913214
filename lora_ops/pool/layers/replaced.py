"""A small module, such as a norm, of which adapters bring their own copy."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.pool import patches, torch_internals
from lora_ops.pool.choice.rows import Rows
from lora_ops.pool.layers.base import REPLACED, AdaptedLayer, Base, Update, Values
from lora_ops.pool.layers.obstacles import Obstacle, check_present
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.keys import Parts
from lora_ops.pool.store.memory import Spec


def _shallow_copy(module: nn.Module) -> nn.Module:
    """It shares the module's tensors, but neither its hooks nor the dicts that hold the tensors."""
    twin = copy.copy(module)
    vars(twin).update({name: table.copy() for name, table in vars(module).items() if isinstance(table, dict)})
    torch_internals.drop_forward_hooks(twin)
    return twin


class Replaced(AdaptedLayer):
    def __init__(self, path: str, module: nn.Module) -> None:
        super().__init__(path, module)
        # It runs with the slots' tensors in place of its own, and the model's module stays untouched.
        self._twin = _shallow_copy(module).eval()
        vars(self._twin).pop("forward", None)  # a hook's or a kernel's, bound to the original
        self._names = list(torch_internals.state_of(module))

    def specs(self) -> dict[str, Spec]:
        tensors = torch_internals.state_of(self._twin)
        specs = {name: Spec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        return super().specs() | specs

    @classmethod
    def of(cls, model: nn.Module, path: str, max_rank: int) -> "Replaced | None":
        module = model.get_submodule(path)
        # One that holds others would be run as a whole, without their adapters.
        is_matrix = isinstance(module, (nn.Linear, nn.Embedding)) or "experts" in path.split(".")
        if is_matrix or any(module.children()):
            return None
        if patches.has_foreign_forward(module) or len(inspect.signature(module.forward).parameters) != 1:
            raise Obstacle(f"{type(module).__name__} is not a plain function of one tensor")
        check_present(*module.parameters(), *module.buffers())
        return cls(path, module)

    def read(self, found: list[Parts], replaced: Values, config: Config, max_rank: int) -> Values:
        return self.with_copy({}) | replaced

    def with_copy(self, values: Values) -> Values:
        return {**torch_internals.state_of(self.module), REPLACED: torch.tensor(1, device="cpu")}

    def saved_others(self, values: Values, config: Config) -> tuple[Values, Values]:
        return {}, {name: values[name] for name in self._names if name in values}

    def updates(self, values: Values) -> Iterator[Update]:
        for name in self._names:
            yield Update(self, self.stored(name), values[name].detach)

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        x, slots = inputs[0], self.trained_rows(rows).slots
        tensors = {name: self.tensor(name)[slots] for name in self._names}
        if torch.is_grad_enabled():
            # The other rows read any slot. No NaN may pass between them and its adapter.
            is_replaced = self.buffers[REPLACED].of(rows.slots) != 0
            x = self.where_replaced(rows, x, x.detach())
            tensors = {
                name: torch.where(is_replaced.view(-1, *[1] * (tensor.dim() - 1)), tensor, tensor.detach())
                for name, tensor in tensors.items()
            }
        if rows.is_by_token:
            sequences = rows.by_slot(x)[:, None]
        else:
            sequences = x[None] if rows.sequences == 1 else x.unflatten(0, (rows.sequences, -1))
        return self.where_replaced(rows, torch.vmap(self._run)(tensors, sequences), base())

    def _run(self, tensors: dict[str, Tensor], x: Tensor) -> Tensor:
        # The call swaps the module's tensors while it runs, so threads cannot share one.
        twin = self._twin if torch_internals.is_tracing() else _shallow_copy(self._twin)
        return torch.func.functional_call(twin, tensors, (x,))
