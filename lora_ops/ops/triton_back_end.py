"""The Triton back end.

It looks up a call's plan, and has the plan's strategy add its launches to a launcher.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from lora_ops import _compat, formats, torch_backend
from lora_ops.core import invariance
from lora_ops.core.back_end import BackEnd
from lora_ops.core.configs import Config
from lora_ops.core.expert_layer import ExpertLayer
from lora_ops.core.operands import Operands
from lora_ops.core.shapes import Call, Op
from lora_ops.kernels import compiler
from lora_ops.kernels.backward import hidden_gradient, input_gradient, linear_input_gradient, weight_gradient
from lora_ops.kernels.backward.activation_gradient import prepare_activation_gradient
from lora_ops.kernels.experts.layer import prepare_expert_gemm, prepare_layer, shape_as_read
from lora_ops.kernels.gemm.dequantize import prepare_dequantize, prepare_unpack
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.launcher_source import Launcher
from lora_ops.kernels.lora import shrink
from lora_ops.kernels.lora.embedding import prepare_embedding
from lora_ops.kernels.routing import dense, experts
from lora_ops.kernels.strategy import Plan, prepare_plan
from lora_ops.tuning import lookup
from lora_ops.tuning.folders import Source
from lora_ops.tuning.lookup import Query

_MISFITS = _compat.resource_errors()
_UNPACK: dict[str, Any] = {"kernel": "unpack", "tiles": {}, "source": "rules", "file": None, "key": None}
_Result = TypeVar("_Result")


def prepare(
    implementation: Callable[..., Any], arguments: Sequence[Any], scalars: Mapping[str, int], overlaps: bool
) -> Launcher | None:
    """Prepares `implementation(back_end, *arguments, **scalars)` for all tensors that are like these.

    Returns None inside `compiler.ahead_of_use`, where the kernels are only being compiled.
    """
    back_end = TritonBackEnd(arguments[0].device, overlaps)
    result = implementation(back_end, *_compat.map_tensors(back_end.placeholder, list(arguments)), **scalars)
    back_end.compile()
    return None if compiler.is_ahead_of_use() else back_end.finish(result)


class TritonBackEnd(LauncherBuilder, BackEnd):
    """Serves one call, on placeholders."""

    route = dense.prepare_route
    route_moe = experts.prepare_route_moe
    expert_gemm = prepare_expert_gemm
    shrink_embedding = prepare_embedding
    dequantize = prepare_dequantize
    new_hidden = shrink.new_hidden
    hidden_gradient = hidden_gradient.prepare_hidden_gradient
    weight_gradient = weight_gradient.prepare_weight_gradient
    input_gradient = input_gradient.prepare_input_gradient
    activation_gradient = prepare_activation_gradient
    linear_input_gradient = linear_input_gradient.prepare_linear_input_gradient

    def __init__(self, where: torch.device, y_overlaps_x: bool = False) -> None:
        super().__init__(where)
        self._y_overlaps_x = y_overlaps_x

    def run(self, operands: Operands, scalars: Mapping[str, int]) -> Tensor | None:
        operands = self._as_read(operands, scalars)
        query, plan = self.choose(operands, scalars)
        try:
            with self.attempt():
                hidden = prepare_plan(self, plan, operands)
        except _MISFITS as error:
            return _fall_back(error, [(query, plan)], scalars, lambda: self.run(operands, scalars))
        self._compile_neighbours(query, plan, operands)
        return hidden

    def moe(self, layer: ExpertLayer, scalars: Mapping[str, int]) -> Tensor:
        queries = self._queries_of(layer, scalars)
        plans = [lookup.plan(query) for query in queries]
        try:
            with self.attempt():
                return prepare_layer(self, plans, layer)
        except _MISFITS as error:
            failed = list(zip(queries, plans, strict=True))
            return _fall_back(error, failed, scalars, lambda: self.moe(layer, scalars))

    def explain(self, operands: Operands, scalars: Mapping[str, int]) -> list[dict[str, Any]]:
        unpacking, operands = self._explain_unpacking(operands, scalars)
        plan, sources = lookup.choose(self.choose(operands, scalars)[0])
        leaves_base_gemm = operands.op is Op.LINEAR and not plan.strategy.has_base_gemm
        return unpacking + [torch_backend.explained()] * leaves_base_gemm + _described(plan, sources)

    def explain_moe(self, layer: ExpertLayer, scalars: Mapping[str, int]) -> list[dict[str, Any]]:
        return [
            kernel | {"projection": name}
            for name, query in zip(("w13", "w2"), self._queries_of(layer, scalars), strict=True)
            for kernel in _described(*lookup.choose(query))
        ]

    def _is_unpacked_first(self, operands: Operands, scalars: Mapping[str, int]) -> bool:
        """Tells whether a 4-bit weight goes through scratch, as it does unless the plan reads its codes."""
        if operands.weight is None or not operands.weight.format.is_packed:
            return False
        return invariance.is_on or not self.choose(operands, scalars)[1].strategy.has_base_gemm

    def _as_read(self, operands: Operands, scalars: Mapping[str, int]) -> Operands:
        """Unpacks the weight if need be. The call then goes on as that of a plain layer."""
        if not self._is_unpacked_first(operands, scalars):
            return operands
        scratch = self.empty(operands.x, operands.weight.shape)
        return operands._replace(weight=prepare_unpack(self, operands.weight, scratch))

    def _explain_unpacking(
        self, operands: Operands, scalars: Mapping[str, int]
    ) -> tuple[list[dict[str, Any]], Operands]:
        if not self._is_unpacked_first(operands, scalars):
            return [], operands
        plain = formats.weight_of(self.empty(operands.x, operands.weight.shape), None)
        return [_UNPACK], operands._replace(weight=plain)

    def choose(self, operands: Operands, scalars: Mapping[str, int]) -> tuple[Query, Plan]:
        """Finds a call's plan, and the query that gave it."""
        if invariance.is_on and operands.batch.dropout is not None:
            raise ValueError(invariance.refusal("dropout"))
        return self._accepted(self._query(operands.call(), scalars), operands)

    def _query(self, call: Call, scalars: Mapping[str, int]) -> Query:
        query = Query(call, self.target, is_invariant=invariance.is_on)
        if not any(scalars.values()):
            return query
        if query.is_invariant:
            raise ValueError(invariance.refusal(f"the tuning scalars {_named(scalars)}"))
        shrink, expand = (
            Config(*(scalars.get(f"{kernel}_{field}", 0) for field in Config._fields))
            for kernel in ("shrink", "expand")
        )
        return query._replace(shrink=shrink, expand=expand)

    def _queries_of(self, layer: ExpertLayer, scalars: Mapping[str, int]) -> list[Query]:
        shapes = [
            shape_as_read(gemm, layer.assignment, layer.x.itemsize) for gemm in (layer.gate_up, layer.down)
        ]
        return [self._query(Call(Op.MOE, shape, 0), scalars) for shape in shapes]

    def _accepted(self, query: Query, operands: Operands) -> tuple[Query, Plan]:
        """Passes over the strategies that do not accept these tensors."""
        operands = operands._replace(y_overlaps_x=operands.y_overlaps_x or self._y_overlaps_x)
        while not (plan := lookup.plan(query)).strategy.accepts(operands):
            query = query.without(plan.strategy)
        return query, plan

    def _compile_neighbours(self, query: Query, plan: Plan, operands: Operands) -> None:
        """At a power of two, compiles the plans of the smaller sizes that round to it.

        So a server that warms up on the powers of two compiles nothing later.
        """
        is_served = query.call.op is Op.LINEAR and not operands.keeps_hidden
        if is_served and query.call.shape == query.call.shape.rounded():
            for other in {self._accepted(near, operands)[1] for near in lookup.neighbours(query)} - {plan}:
                with suppress(*_MISFITS), self.attempt(keep=False):
                    other.strategy.prepare(self, other, operands)


def _fall_back(
    error: Exception,
    failed: Sequence[tuple[Query, Plan]],
    scalars: Mapping[str, int],
    again: Callable[[], _Result],
) -> _Result:
    """Repeats a call that did not fit the GPU without its tables' entries, if it had any."""
    entries = [entry for query, plan in failed for entry in lookup.refuse(plan, query)]
    # Triton's message does not know the names of our scalars.
    given, reason = _named(scalars), _reason(error)
    # Another thread may have refused the same plan first.
    if not entries and all(lookup.plan(query) == plan for query, plan in failed):
        if given:
            raise ValueError(f"the tiles of {given} do not fit this GPU: {reason}") from error
        raise error
    if not given:
        lookup.warn_of(entries, reason)
    result = again()
    # With scalars, only now is it known that they alone were not to blame.
    lookup.warn_of(entries, f"with {given}, {reason}")
    return result


def _named(scalars: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in scalars.items() if value)


def _reason(error: Any) -> str:
    if hasattr(error, "required"):
        return f"they need {error.required} of {error.name}, and it has {error.limit}"
    return str(error)


def _described(plan: Plan, sources: Mapping[str, Source]) -> list[dict[str, Any]]:
    return [
        {
            "kernel": kernel,
            "tiles": {field: value for field, value in config._asdict().items() if value},
            "source": source.kind,
            "file": str(source.path) if source.path else None,
            "key": source.key or None,
        }
        for kernel, config in plan.strategy.kernels(plan).items()
        if (source := sources.get(kernel))
    ]
