"""What every adapted module has: its buffers, and the choice between its own forward and ours."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops import _compat
from lora_ops.functional import Adapters, expand
from lora_ops.ops import invariance
from lora_ops.ops.grad_mode import is_trained
from lora_ops.pool.layers.lora_weights import LoraSlots
from lora_ops.pool.slots.memory import SlotBuffer, Spec
from lora_ops.pool.slots.rows import Rows
from lora_ops.pool.slots.selection import Selection
from lora_ops.pool.slots.table import SlotTable, link_for_graphs
from lora_ops.pool.training.gradients import Gathered

Base = Callable[[], Any]  # the module's own forward, on the arguments of this call
Values = dict[str, Tensor]  # what one adapter puts in a layer's buffers, by their names

REPLACED = "replaced"  # the buffer that is not 0 where the slot has its own copy of the module's weights


class Layer:
    is_time_first = False  # its input is [tokens, batch, features]
    is_watched = False  # its parent checks that it was called
    lacks_gradient = False  # its own forward has none for the input, which the layers before it need

    def __init__(self, path: str, module: nn.Module) -> None:
        self.path, self.original = path, module.forward
        self.module: Any = module
        self.buffers: dict[str, SlotBuffer] = {}
        self.selection: Selection
        self._parameter_names = list(inspect.signature(self.original).parameters)
        self._is_hooked = "forward" in vars(module)  # as by accelerate
        # accelerate's only moves tensors, but another may compute anything.
        self.has_foreign_forward = self._is_hooked and not hasattr(module, "_hf_hook")
        self.device = next(iter((*module.parameters(), *module.buffers()))).device

    def loras(self) -> list[LoraSlots]:
        """One for each weight that takes LoRA."""
        return []

    def specs(self) -> dict[str, Spec]:
        """Every buffer that the layer may come to have."""
        specs = {name: spec for own in self.loras() for name, spec in own.specs().items()}
        return specs | {REPLACED: Spec((), torch.int32, neutral=0)}

    def initial(self, rank: int, scaling: float) -> Values:
        """For a new adapter."""
        return {
            name: value
            for own in self.loras()
            for name, value in own.values(own.initial(rank, scaling)).items()
        }

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        raise NotImplementedError

    def shape_of_rows(self, x: Tensor) -> Sequence[int]:
        return x.shape[:-1]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        selection = self.selection
        if _compat.is_tracing():
            if torch.is_grad_enabled() and torch.compiler.is_dynamo_compiling():
                link_for_graphs()
            return self._forward(args, kwargs)
        selection.restore_for_recomputation()
        selection.note_pass()
        state = selection.local.state
        entered = None if state.choice else selection.begin()
        try:
            choice = state.table.choice
            if self.is_watched:
                state.called.add(self)
            is_idle = choice.used.isdisjoint(self.buffers.values()) and not _runs_idle_layers(state.table)
            if is_idle and not (self.lacks_gradient and torch.is_grad_enabled() and choice.links):
                return self.original(*args, **kwargs)
            if torch.is_grad_enabled():
                selection.memory.differentiated.update(choice.pages)
            else:
                state.has_skipped_gradients = True
            return self._forward(args, kwargs)
        finally:
            if entered:
                selection.end(entered)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        inputs = (*args, *[kwargs[name] for name in self._parameter_names[len(args) :] if name in kwargs])
        if self._is_hooked:
            # accelerate's hook moves them, but only for the module's own forward.
            inputs = tuple(own.to(self.device) if isinstance(own, Tensor) else own for own in inputs)
        shape, row_map = self.shape_of_rows(inputs[0]), self.selection.row_map()
        rows = (row_map.uniform_rows if self.is_time_first else row_map.rows)(shape, self.device)
        if rows is None and invariance.is_on and not self.is_used():
            rows = row_map.bare_rows(shape, self.device)
        if rows is not None:
            if row_map.table.is_shared and not (_compat.is_tracing() or rows.is_by_token) and rows.length > 1:
                self.selection.scheduler.is_captured_by_sequence = True
            return self.adapted(rows, functools.partial(self.original, *args, **kwargs), *inputs)
        if self.is_used():
            raise row_map.refusal(() if self.is_time_first else shape, self.path)
        return self.original(*args, **kwargs)

    def is_used(self) -> bool:
        """By an adapter of this call. A graph that asks this is compiled again when the answer changes."""
        return self.path in self.selection.local.state.table.choice.paths

    def needs(self, name: str) -> bool:
        """Whether this call has to apply a buffer. A graph must also serve the adapters loaded after it."""
        if name not in self.buffers:
            return False
        if _compat.is_tracing():
            return True
        table = self.selection.local.state.table
        return _runs_idle_layers(table) or self.buffers[name] in table.choice.used

    def _gathered(self) -> Gathered | None:
        if _compat.is_tracing() or not torch.is_grad_enabled():
            return None
        table = self.selection.local.state.table
        return None if table.is_shared else table.choice.gathered

    def tensor(self, name: str) -> Tensor:
        """A buffer that may be trained. Its first dimension goes with the slots of `trained_rows`."""
        return self._tensor_of(self.buffers[name])

    def _tensor_of(self, buffer: SlotBuffer) -> Tensor:
        if not torch.is_grad_enabled():
            return buffer.tensor
        table = self.selection.local.state.table
        if _compat.is_tracing():
            return buffer.for_graph(table.is_shared)
        if (gathered := self._gathered()) is not None:
            return gathered.of(buffer)
        links = table.choice.links
        return buffer.tensor if links is None else links.aliases().get(buffer, buffer.tensor)

    def trained_rows(self, rows: Rows) -> Rows:
        """The rows that go with `tensor`, `adapters` and `dropout`."""
        gathered = self._gathered()
        return rows if gathered is None else rows.among(gathered)

    def routing(self, rows: Rows) -> Tensor:
        return self.trained_rows(rows).routing()

    def adapters(self, lora: LoraSlots) -> Adapters:
        return lora.adapters([self.tensor(name) for name in lora.buffer_names])

    def dropout(self) -> Tensor | None:
        if not self.module.training or (buffer := self.selection.memory.dropout) is None:
            return None
        if invariance.is_on:
            table = self.selection.local.state.table
            if (name := table.choice.name_with_dropout) is not None:
                raise ValueError(invariance.refusal(f"the dropout that {name!r} has in training mode"))
            # A capture must also serve the adapters that are chosen after it.
            if not table.is_shared:
                return None
        return self._tensor_of(buffer).to(self.device)

    def check_unmoved(self, weight: Tensor, dtype: torch.dtype) -> None:
        if weight.dtype != dtype or weight.device != self.device:
            raise ValueError(f"{self.path} was moved or cast after attach: detach, and attach again")

    def where_replaced(self, rows: Rows, own: Tensor, others: Tensor) -> Tensor:
        """Of two results with the same rows, `own` in the rows whose adapter replaces the module."""
        is_replaced = self.buffers[REPLACED].of(rows.slots) != 0
        split = (rows.slots.shape[0] or 1, -1)
        chosen = torch.where(is_replaced[:, None], own.reshape(split).to(others.dtype), others.reshape(split))
        return chosen.view(others.shape)


def _runs_idle_layers(table: SlotTable) -> bool:
    """Python runs with the shared table only in a capture. A module's own forward is not batch-invariant."""
    return table.is_shared or invariance.is_on


def can_add_in_place(y: Tensor, adapters: Adapters, *others: Tensor) -> bool:
    """The calls that write in place take one dtype, and refuse to lose a gradient."""
    return y.dtype == adapters.b[0].dtype and not is_trained(y, *adapters.a, *adapters.b, *others)


def plus_expanded(y: Tensor, hidden: Tensor, adapters: Adapters, routing: Tensor) -> Tensor:
    return y + expand(hidden, adapters, routing).view(y.shape).to(y.dtype)
