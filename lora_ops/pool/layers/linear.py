"""Layers that multiply their input by one matrix: nn.Linear, GPT-2's Conv1D, quantised layers, routers."""

import functools
from collections.abc import Callable, Iterator, Set
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fake_impls import checks
from lora_ops.core import invariance
from lora_ops.core.arithmetic import cdiv
from lora_ops.functional import Adapters, add_lora_, linear, route_moe, shrink, with_lora
from lora_ops.ops.fixed_adapters import FixedAdapters
from lora_ops.packed_weight import PackedWeight, as_arguments
from lora_ops.pool import torch_internals
from lora_ops.pool.choice.rows import Rows
from lora_ops.pool.layers import token_rows
from lora_ops.pool.layers.base import (
    REPLACED,
    AdaptedLayer,
    Base,
    Update,
    Values,
    can_add_in_place,
    plus_expanded,
)
from lora_ops.pool.layers.lora_weights import LoraSlots
from lora_ops.pool.layers.matrix import MatrixLayer
from lora_ops.pool.layers.obstacles import (
    Obstacle,
    activations_dtype,
    check_called,
    check_present,
    check_weight,
    is_plain,
)
from lora_ops.pool.store.memory import SlotBuffer, Spec


class FusedLinear(MatrixLayer):
    """A layer whose forward is known, so that the base GEMM and the adapters are one op."""

    def __init__(self, path: str, module: nn.Module, lora: LoraSlots) -> None:
        super().__init__(path, module, lora)
        # For the buffers that the pool's adapters use: the layer's LoRA, if that is all that it has to apply.
        self._served: tuple[object, FixedAdapters | None] = None, None

    def operands(self) -> tuple[Tensor | PackedWeight, Tensor | None]:
        """The weight, as [N, K], and the bias. Raises if they have been moved."""
        raise NotImplementedError

    def fused(self, rows: Rows, x: Tensor) -> Tensor:
        weight, bias = self.operands()
        return linear(x, weight, self.adapters(self.lora), self.routing(rows), bias, dropout=self.dropout())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A step of `generate` or of training calls hundreds of these, and is bound by the host. So plain
        LoRA looks up what earlier calls have worked out, and all else takes the general path."""
        if torch_internals.is_tracing() or len(args) != 1:
            return super().forward(*args, **kwargs)
        if may_train := not torch_internals.is_only_serving():
            self.selection.restore()
        state, module, x = self.selection.local.state, self.module, args[0]
        row_map, table, (used, adapters) = state.row_map, state.table, self._served
        if used is not table.choice.used:
            self._served = _, adapters = table.choice.used, self._plain_lora(table.choice.used)
        if adapters is None or row_map is None or table.is_shared or self.is_watched or invariance.is_on:
            return super().forward(x, **kwargs)
        gathered = None
        if may_train:
            self.selection.note_pass()
            self.selection.note_adapters(table.choice)
            gathered = self._gathered()
        if (routing := row_map.routings.get((x.shape, self.device, gathered))) is None:
            if (rows := row_map.rows(x.shape[:-1], self.device)) is None:
                return super().forward(x, **kwargs)
            routing = row_map.routings[x.shape, self.device, gathered] = self.routing(rows)
        (weight, bias), dropout = self.operands(), self.dropout() if module.training else None
        if dropout is None and gathered is None:
            y, operands = None, (x, *as_arguments("weight", weight, None), bias, routing)
            if not torch.is_grad_enabled():
                y = adapters.linear(*operands)
            elif (links := table.choice.links) is not None:
                aliases, (a, b) = links.aliases(), self.lora.weight_names
                if (linked_a := aliases.get(self.buffers[a])) is not None:
                    y = adapters.trained_linear(*operands, linked_a, aliases[self.buffers[b]])
            if y is not None:
                return y
        return linear(x, weight, self.adapters(self.lora), routing, bias, None, dropout)

    def _plain_lora(self, used: Set[SlotBuffer]) -> FixedAdapters | None:
        names = {name for name, buffer in self.buffers.items() if buffer in used}
        is_special = self._is_hooked or self.is_head or self.is_parameter
        if is_special or self.is_time_first or self.may_be_time_first or names != set(self.lora.buffer_names):
            return None
        a, b, scaling, ranks = (self.buffers[name].tensor for name in self.lora.buffer_names)
        return FixedAdapters([a], [b], scaling, ranks)


class Linear(FusedLinear):
    """`nn.Linear`."""

    takes_token_rows = may_be_only_read = True

    def __init__(self, path: str, module: Any, max_rank: int) -> None:
        weight = module.weight
        out_features, in_features = self.as_matrix(weight).shape
        super().__init__(path, module, LoraSlots(out_features, in_features, max_rank, weight.dtype))
        # A replaced weight is cut into pieces of this many rows. Each is then the A of one "expert", so
        # that `shrink` multiplies every row by its own slot's weight, and reads no other slot's.
        self._piece = min(out_features, checks.MAX_RANK)
        self._pieces = cdiv(out_features, self._piece)

    @classmethod
    def of(cls, model: nn.Module, path: str, max_rank: int) -> "Linear | None":
        if not cls.takes(module := model.get_submodule(path)):
            return None
        check_called(model, path)
        check_weight(module.weight)
        return cls(path, module, max_rank)

    @staticmethod
    def takes(module: Any) -> bool:
        # compressed-tensors keeps the class, and quantises in a forward that it puts on the instance.
        is_compressed = hasattr(module, "quantization_scheme")
        return type(module).forward is nn.Linear.forward and is_plain(module.weight) and not is_compressed

    def specs(self) -> dict[str, Spec]:
        weight = Spec((self._pieces * self._piece, self.lora.in_features), self.lora.dtype)
        copies = {"weight": weight, "bias": Spec((self.lora.out_features,), self.lora.dtype)}
        return super().specs() | copies | token_rows.specs(self.lora.in_features, self.lora.dtype)

    def replacement(self, weight: Tensor) -> Values:
        values = {"weight": self.as_matrix(weight), REPLACED: torch.tensor(self._piece, device="cpu")}
        bias = getattr(self.module, "bias", None)
        return values if bias is None else values | {"bias": bias.detach()}

    def operands(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = torch_internals.weight_and_bias(self.module)
        self.check_unmoved(weight, self.lora.dtype)
        return self.as_matrix(weight), bias

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        return self.linear(rows, base, inputs[0], is_product=not self._is_hooked)

    def linear(self, rows: Rows, base: Base, x: Tensor, is_product: bool) -> Tensor:
        """`is_product` says that `base` is the product of x with the module's weight and bias as they are."""
        self.check_unmoved(self.module.weight, self.lora.dtype)
        has_lora, has_copies, has_tokens = map(self.needs, ("rank", REPLACED, token_rows.TOKEN_IDS))
        if has_lora and is_product and not (has_copies or has_tokens):
            return self.affine(rows, self.fused(rows, x))
        y = self.where_replaced(rows, self._replaced_linear(rows, x), base()) if has_copies else base()
        if has_tokens:
            y = token_rows.in_logits(self, rows, y, x)
        if has_lora:
            y = plus_lora(self, rows, y, x)
        if has_lora and is_product and invariance.is_on:
            # What one adapter replaces must not change the bits of the others' rows.
            counts = [self.buffers[name] for name in (REPLACED, token_rows.COUNT) if name in self.buffers]
            is_replaced = torch.stack([count.of(rows.slots) != 0 for count in counts]).any(0)
            y = torch.where(
                is_replaced[:, None, None], rows.by_slot(y), rows.by_slot(self.fused(rows, x))
            ).view(y.shape)
        return self.affine(rows, y)

    def _replaced_linear(self, rows: Rows, x: Tensor) -> Tensor:
        rows = self.trained_rows(rows)
        slots, weights = rows.row_slots(), self.tensor("weight")
        pieces = torch.arange(self._pieces, device=x.device).expand(slots.shape[0], self._pieces)
        a = weights.unflatten(1, (self._pieces, self._piece))
        y = shrink(
            x.reshape(slots.shape[0], x.shape[-1]).to(a.dtype),
            Adapters([a], [], ranks=self.tensor(REPLACED)),
            route_moe(slots, pieces, rows.num_slots, self._pieces),
        )
        y = y[0].flatten(1)[:, : self.lora.out_features]
        if "bias" not in self.buffers:
            return y
        return (rows.by_slot(y) + self.tensor("bias")[rows.slots, None]).view(y.shape)


class Conv1D(Linear):
    """GPT-2's linear layer."""

    is_transposed, takes_token_rows = True, False

    @staticmethod
    def takes(module: Any) -> bool:
        return type(module).__name__ == "Conv1D" and _is_bare_matrix(module)


class Router(Linear):
    """Each model's router treats its logits in its own way. It keeps its forward, and we step in for
    the product."""

    is_parameter, takes_token_rows = True, False

    @staticmethod
    def takes(module: Any) -> bool:
        name = type(module).__name__
        if isinstance(module, nn.Linear):
            return name.endswith("Router") and is_plain(module.weight)
        return name.endswith(("Router", "Gate")) and _is_bare_matrix(module)

    def rehearse(self, rows: Rows, x: Tensor) -> Tensor | None:
        return self.linear(rows, functools.partial(self.sample_output, rows), x, is_product=True)

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        redirect = _Redirect(self, rows)
        with redirect:
            result = base()
        if not redirect.has_run and self.is_used():
            raise ValueError(f"{self.path} cannot be adapted: it does not pass its weight to F.linear")
        return result


def _is_bare_matrix(module: nn.Module) -> bool:
    """Whether it has a matrix of its own, and does not describe itself as a linear layer."""
    weight = getattr(module, "weight", None)
    return not _has_features(module) and isinstance(weight, Tensor) and weight.dim() == 2


def _has_features(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and hasattr(module, "out_features")


class _Redirect(TorchFunctionMode):
    def __init__(self, layer: Router, rows: Rows) -> None:
        super().__init__()
        self.layer, self.rows, self.has_run = layer, rows, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        module = self.layer.module
        if func is not F.linear or len(args) < 2 or args[1].shape != module.weight.shape:
            return func(*args, **(kwargs or {}))
        self.has_run = True
        bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
        is_product = args[1] is module.weight and bias is getattr(module, "bias", None)
        return self.layer.linear(
            self.rows, functools.partial(func, *args, **(kwargs or {})), args[0], is_product
        )


class OwnForward(MatrixLayer):
    """A quantised layer, or another linear one with a forward of its own: the adapters are added onto it."""

    # Large enough that a weight is not lost in the rounding of the bias that is added to it.
    _PROBE = 256
    may_be_only_read = True

    def __init__(self, path: str, module: Any, max_rank: int, dtype: torch.dtype) -> None:
        super().__init__(path, module, LoraSlots(module.out_features, module.in_features, max_rank, dtype))
        # `with_lora` may read x while the forward runs, and an unknown forward may write it.
        self._keeps_input = type(module).__module__.startswith("bitsandbytes.")

    @classmethod
    def of(cls, model: nn.Module, path: str, max_rank: int) -> "OwnForward | None":
        if not cls.takes(module := model.get_submodule(path)):
            return None
        check_called(model, path)
        if type(module).__name__.endswith("GroupedLinear") or getattr(
            module, "out_additional_features", False
        ):
            raise Obstacle(f"{type(module).__name__} is not one product with its weight")
        check_present(*module.parameters(), *module.buffers())
        return cls(path, module, max_rank, activations_dtype(module, model))

    @staticmethod
    def takes(module: Any) -> bool:
        return isinstance(module, nn.Linear) or (_has_features(module) and not any(module.children()))

    def updates(self, values: Values) -> Iterator[Update]:
        return AdaptedLayer.updates(self, values)

    def columns(self, start: int, stop: int) -> Tensor:
        """Only the forward knows the weight: it is given unit vectors, and then zeros for the bias."""
        x = torch.zeros(stop - start + 1, self.lora.in_features, dtype=self.lora.dtype, device=self.device)
        x[:-1].diagonal(start).fill_(self._PROBE)
        y = self.original(x).float()
        return (y[:-1] - y[-1]).T / self._PROBE

    def replacement(self, weight: Tensor) -> Values:
        raise ValueError(f"{self.path} has a forward of its own, so its weight cannot be replaced")

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        x, has_lora = inputs[0], self.needs("rank")
        shape, results = (*x.shape[:-1], self.lora.out_features), []

        def fits(y: Any) -> bool:
            return isinstance(y, Tensor) and y.shape == shape and y.dtype == x.dtype

        def checked(_: Tensor) -> Tensor:
            """A result that `with_lora` cannot add onto is kept from it."""
            results.append(y := base())
            return y if fits(y) else x.new_zeros(shape)

        if (
            has_lora
            and self._keeps_input
            and (x.shape[-1], x.dtype) == (self.lora.in_features, self.lora.dtype)
        ):
            total = with_lora(checked, x, self.adapters(self.lora), self.routing(rows), self.dropout())
            y = results[0]
            if fits(y):
                return self.affine(rows, total)
        else:
            y = base()
        if isinstance(y, Tensor) and y.shape == shape:
            return self.affine(rows, plus_lora(self, rows, y, x) if has_lora else y)
        if self.is_used():
            raise ValueError(f"{self.path} cannot be adapted: it returns more than a linear layer's product")
        return y


def plus_lora(layer: MatrixLayer, rows: Rows, y: Tensor, x: Tensor) -> Tensor:
    adapters, x = layer.adapters(layer.lora), x.to(layer.lora.dtype)
    routing, dropout = layer.routing(rows), layer.dropout()
    if dropout is not None or not can_add_in_place(y, adapters, x):
        return plus_expanded(y, shrink(x, adapters, routing, dropout), adapters, routing)
    add_lora_(y, x, adapters, routing)
    return y
