"""What every adapted module has: its buffers, and the choice between its own forward and ours."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lora_ops.core import invariance
from lora_ops.core.grad_mode import is_trained
from lora_ops.functional import Adapters, expand
from lora_ops.pool import patches, torch_internals
from lora_ops.pool.choice.choice import Gathered
from lora_ops.pool.choice.rows import Rows
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.choice.table import SlotTable, link_for_graphs
from lora_ops.pool.layers.lora_weights import LoraSlots
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.keys import Parts
from lora_ops.pool.store.memory import SlotBuffer, Spec

Base = Callable[[], Any]  # the module's own forward, on the arguments of this call
Values = dict[str, Tensor]  # what one adapter puts in a layer's buffers, by their names

REPLACED = "replaced"  # the buffer that is not 0 where the slot has its own copy of the module's weights


class Creation(NamedTuple):
    """What `create` tells each layer about a new adapter's config."""

    config: Config
    init: bool | str  # PEFT's `init_lora_weights`
    max_rank: int
    # The names of the linear layers that the experts once were, if PEFT lets them and their routers answer.
    expert_modules: Collection[str]
    linear_paths: Collection[str]  # the layers that "all-linear" takes
    tied_paths: Collection[str]  # those that `ensure_weight_tying` adds


class SavedLora(NamedTuple):
    """One pair of A and B, as PEFT's files and config have it."""

    name: str  # of the module or the parameter
    is_parameter: bool
    rank: int
    scaling: float
    tensors: dict[str, Tensor]  # by their keys, without the prefix


class Update(NamedTuple):
    """What `merge` writes into one of the model's tensors."""

    layer: "AdaptedLayer"
    target: Tensor
    # Computed when it is needed, since all of them together would be a second model.
    value: Callable[[], Tensor]


class AdaptedLayer:
    """Stands in for the forward of one module. Each subclass is a kind of layer, and owns how its modules are
    recognised (`of`), run (`adapted`), loaded (`read`), created, saved and merged.
    """

    holds_experts = False
    is_transposed = False  # the module stores its weight with in_features first
    takes_token_rows = False  # it can replace a few rows of its weight, without a copy of the whole
    may_be_only_read = False  # its parent could use its weight and never call it
    is_time_first = False  # its input is [tokens, batch, features]
    may_be_time_first = False  # other modules of its model take such inputs
    is_head = False  # its input may be only the tokens that `logits_to_keep` picks
    is_watched = False  # its parent checks that it was called
    takes_weights = False  # `install` takes its module's weights, so it serves with or without adapters
    has_dora_dropout = False  # an adapter that has both is trained in it
    lacks_gradient = False  # its own forward has none for the input, which the layers before it need

    def __init__(self, path: str, module: nn.Module) -> None:
        self.path = path
        self.module: Any = module
        self.buffers: dict[str, SlotBuffer] = {}
        self.selection: Selection
        self._note_forward()
        self.device = next(iter((*module.parameters(), *module.buffers()))).device

    def _note_forward(self) -> None:
        self.original = self.module.forward
        self._parameter_names = list(inspect.signature(self.original).parameters)
        self._is_hooked = "forward" in vars(self.module)  # as by accelerate
        self.has_foreign_forward = patches.has_foreign_forward(self.module)

    def stand_in(self) -> None:
        """Makes the layer its module's forward."""
        patches.patch(self.module, "forward", self.forward, again=self._stand_in_again)

    def _stand_in_again(self) -> None:
        self._note_forward()
        self.stand_in()

    @classmethod
    def of(cls, model: nn.Module, path: str, max_rank: int) -> "AdaptedLayer | None":
        """A layer for the module at this path, or None if the module is not of this kind.

        Raises:
            Obstacle: The module is of this kind, and cannot be adapted.
        """
        raise NotImplementedError

    def install(self) -> None:
        """Changes the module in any way other than its forward. `uninstall` undoes any part of that."""

    def uninstall(self) -> None:
        """It is safe to repeat."""

    @property
    def base_bytes(self) -> int:
        """Of what it holds in the place of the module's weights."""
        return 0

    def loras(self) -> list[LoraSlots]:
        """One for each weight that takes LoRA."""
        return []

    def specs(self) -> dict[str, Spec]:
        """Every buffer that the layer may come to have."""
        specs = {name: spec for lora in self.loras() for name, spec in lora.specs().items()}
        return specs | {REPLACED: Spec((), torch.int32, neutral=0)}

    def initial(self, rank: int, scaling: float) -> Values:
        """For a new adapter."""
        return {
            name: value
            for lora in self.loras()
            for name, value in lora.values(lora.initial(rank, scaling)).items()
        }

    def created(self, creation: Creation) -> Values:
        """A new adapter's first values, or none if its config does not select the layer."""
        raise NotImplementedError

    def with_dora(self, values: Values) -> Values:
        """A new adapter's values with DoRA's magnitudes added, which start as the norms."""
        raise ValueError(f"PEFT cannot run use_dora on {self.path}: leave it out of the targets")

    def read(self, found: list[Parts], replaced: Values, config: Config, max_rank: int) -> Values:
        """The checked values from a file's LoRA tensors, and from the module's tensors that it replaces."""
        raise NotImplementedError

    def check_replaceable(self, name: str) -> None:
        """Raises `Obstacle` unless an adapter may bring its own copy of the module's tensor of this name."""

    def with_copy(self, values: Values) -> Values:
        """An adapter's values, with a copy of the module's tensors added, for `modules_to_save`."""
        raise NotImplementedError

    def saved_loras(self, values: Values) -> Iterator[SavedLora]:
        """An adapter's A and B in PEFT's form."""
        return iter(())

    def saved_others(self, values: Values, config: Config) -> tuple[Values, Values]:
        """An adapter's other LoRA tensors by the ends of their keys, and the module's tensors it replaces."""
        return {}, {}

    def folded(self, values: Values) -> Values:
        """The same adapter as a copy of the weight with BA added, for a layer that PEFT cannot wrap."""
        raise ValueError(f"PEFT cannot run LoRA on {self.path}: leave it out of the targets")

    def updates(self, values: Values) -> Iterator[Update]:
        """What `merge` writes. Raises `ValueError` if the module's tensors cannot hold the adapter."""
        raise ValueError(f"{self.path} is quantised or has a forward of its own: merge into the plain model")

    def stored(self, name: str) -> Tensor:
        """One of the module's tensors, for `merge` to write into."""
        if self.has_foreign_forward:
            raise ValueError(f"{self.path} has a forward of its own: merge into the plain model")
        if (tensor := torch_internals.state_of(self.module).get(name)) is None:
            raise ValueError(f"the {name} of {self.path} is computed from others")
        return tensor

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        """The module's result with each row's adapter. `base` computes it with none."""
        raise NotImplementedError

    def with_dora_dropout(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        """`adapted`, for a layer that `has_dora_dropout`."""
        raise NotImplementedError

    def sample_input(self, shape: Sequence[int]) -> Tensor:
        """Zeros like the module's input, for a batch of `[sequences, tokens]`."""
        if not (loras := self.loras()):
            return torch.zeros(0)
        return torch.zeros(*shape, loras[0].in_features, dtype=loras[0].dtype, device=self.device)

    def rehearse(self, rows: Rows, x: Tensor) -> Tensor | None:
        """Makes the calls of ops that `adapted` would for this input, and runs nothing of the module's."""
        return None

    def shape_of_rows(self, x: Tensor) -> Sequence[int]:
        return x.shape[:-1]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        selection = self.selection
        if torch_internals.is_tracing():
            if torch.is_grad_enabled() and torch.compiler.is_dynamo_compiling():
                link_for_graphs()
            return self._forward(args, kwargs)
        selection.restore()
        selection.note_pass()
        state = selection.local.state
        if state.choice is None:
            return selection.run(functools.partial(self.forward, *args, **kwargs), is_whole=False)
        choice = state.table.choice
        if self.is_watched:
            state.called.add(self)
        is_idle = choice.used.isdisjoint(self.buffers.values()) and not _runs_idle_layers(state.table)
        if is_idle and not (self.lacks_gradient and torch.is_grad_enabled() and choice.links):
            return self.original(*args, **kwargs)
        selection.note_adapters(choice)
        return self._forward(args, kwargs)

    def inputs_of(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        """The arguments of the module's forward, in order, on its device."""
        inputs = (*args, *[kwargs[name] for name in self._parameter_names[len(args) :] if name in kwargs])
        if self._is_hooked:
            # accelerate's hook moves them, but only for the module's own forward.
            inputs = tuple(
                argument.to(self.device) if isinstance(argument, Tensor) else argument for argument in inputs
            )
        return inputs

    def _forward(self, args: Any, kwargs: Any) -> Any:
        inputs = self.inputs_of(args, kwargs)
        shape, row_map = self.shape_of_rows(inputs[0]), self.selection.row_map()
        rows_of = row_map.head_rows if self.is_head else row_map.rows
        # Only with as many tokens as sequences would the wrong dimension fit the names.
        is_unknown = self.is_time_first or (
            self.may_be_time_first and len(shape) > 1 and shape[0] == shape[1]
        )
        rows = (row_map.uniform_rows if is_unknown else rows_of)(shape, self.device)
        if rows is None and invariance.is_on and not self.is_used():
            rows = row_map.bare_rows(shape, self.device)
        if rows is not None:
            if (
                row_map.table.is_shared
                and not (torch_internals.is_tracing() or rows.is_by_token)
                and rows.length > 1
            ):
                self.selection.scheduler.is_captured_by_sequence = True
            run = self.with_dora_dropout if self.has_dora_dropout else self.adapted
            return run(rows, functools.partial(self.original, *args, **kwargs), *inputs)
        if self.is_used():
            if is_unknown and not self.is_time_first:
                raise ValueError(
                    f"{self.path} got as many tokens as sequences, in a model with modules that lack "
                    "batch_first, so it cannot tell which come first. Pad the sequences by a token, or use "
                    "one name for the whole batch"
                )
            raise row_map.refusal(() if self.is_time_first else shape, self.path)
        return self.original(*args, **kwargs)

    def is_used(self) -> bool:
        """By an adapter of this call. A graph that asks this is compiled again when the answer changes."""
        return self.path in self.selection.local.state.table.choice.paths

    def needs(self, name: str) -> bool:
        """Whether this call has to apply a buffer. A graph must also serve the adapters loaded after it."""
        if name not in self.buffers:
            return False
        if torch_internals.is_tracing():
            return True
        table = self.selection.local.state.table
        return _runs_idle_layers(table) or self.buffers[name] in table.choice.used

    def _gathered(self) -> Gathered | None:
        if torch_internals.is_tracing() or not torch.is_grad_enabled():
            return None
        table = self.selection.local.state.table
        links = table.choice.links
        return None if table.is_shared or links is None else links.gathered

    def tensor(self, name: str) -> Tensor:
        """A buffer that may be trained. Its first dimension goes with the slots of `trained_rows`."""
        return self._tensors_of([self.buffers[name]])[0]

    def _tensors_of(self, buffers: Sequence[SlotBuffer]) -> list[Tensor]:
        if not torch.is_grad_enabled():
            return [buffer.tensor for buffer in buffers]
        table = self.selection.local.state.table
        if torch_internals.is_tracing():
            return [buffer.for_graph(table.is_shared) for buffer in buffers]
        if (gathered := self._gathered()) is not None:
            return [gathered.of(buffer) for buffer in buffers]
        aliases = {} if table.choice.links is None else table.choice.links.aliases()
        return [aliases.get(buffer, buffer.tensor) for buffer in buffers]

    def trained_rows(self, rows: Rows) -> Rows:
        """The rows that go with `tensor`, `adapters` and `dropout`."""
        gathered = self._gathered()
        return rows if gathered is None else rows.among(gathered)

    def routing(self, rows: Rows) -> Tensor:
        return self.trained_rows(rows).routing()

    def adapters(self, lora: LoraSlots) -> Adapters:
        return lora.adapters(self._tensors_of([self.buffers[name] for name in lora.buffer_names]))

    def dropout(self) -> Tensor | None:
        memory = self.selection.memory
        if not self.module.training or (buffer := memory.dropout) is None or not memory.is_dropout_on:
            return None
        if invariance.is_on:
            table = self.selection.local.state.table
            if (name := table.choice.name_with_dropout) is not None:
                raise ValueError(invariance.refusal(f"the dropout that {name!r} has in training mode"))
            # A capture must also serve the adapters that are chosen after it.
            if not table.is_shared:
                return None
        return self._tensors_of([buffer])[0].to(self.device)

    def check_unmoved(self, weight: Tensor, dtype: torch.dtype) -> None:
        if weight.dtype != dtype or weight.device != self.device:
            raise ValueError(f"{self.path} was moved or cast after attach: detach, and attach again")

    def where_replaced(self, rows: Rows, replaced: Tensor, others: Tensor) -> Tensor:
        """Of two results with the same rows, `replaced` in the rows whose adapter replaces the module."""
        is_replaced = self.buffers[REPLACED].of(rows.slots) != 0
        split = (rows.slots.shape[0] or 1, -1)
        chosen = torch.where(
            is_replaced[:, None], replaced.reshape(split).to(others.dtype), others.reshape(split)
        )
        return chosen.view(others.shape)


def _runs_idle_layers(table: SlotTable) -> bool:
    """Python runs with the shared table only in a capture. A module's own forward is not batch-invariant."""
    return table.is_shared or invariance.is_on


def can_add_in_place(y: Tensor, adapters: Adapters, *others: Tensor) -> bool:
    """The calls that write in place take one dtype, and refuse to lose a gradient."""
    return y.dtype == adapters.b[0].dtype and not is_trained(y, *adapters.a, *adapters.b, *others)


def plus_expanded(y: Tensor, hidden: Tensor, adapters: Adapters, routing: Tensor) -> Tensor:
    return y + expand(hidden, adapters, routing).view(y.shape).to(y.dtype)
