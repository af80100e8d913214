"""The Triton back end: looks up a call's plan, runs it, and falls back if it does not fit the GPU."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from lora_ops import _compat, torch_backend
from lora_ops.kernels import device, side_stream
from lora_ops.kernels.backward.hidden_gradient import hidden_gradient
from lora_ops.kernels.backward.input_gradient import input_gradient
from lora_ops.kernels.backward.weight_gradient import weight_gradient
from lora_ops.kernels.embedding import shrink_embedding
from lora_ops.kernels.launch import only_compiling
from lora_ops.kernels.moe.layer import expert_gemm, run_plans
from lora_ops.kernels.persistent_linear import linear_input_gradient
from lora_ops.kernels.replay import replayed
from lora_ops.kernels.route.dense import route
from lora_ops.kernels.route.experts import route_moe
from lora_ops.kernels.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategy import Plan
from lora_ops.ops import invariance
from lora_ops.ops.expert_layer import ExpertLayer
from lora_ops.ops.operands import Operands
from lora_ops.tuning import lookup
from lora_ops.tuning.configs import Call, Config, Op, Target
from lora_ops.tuning.folders import Source
from lora_ops.tuning.lookup import Query

__all__ = [
    "add_beside",
    "expert_gemm",
    "explain",
    "explain_moe",
    "hidden_gradient",
    "input_gradient",
    "linear_input_gradient",
    "moe",
    "replayed",
    "route",
    "route_moe",
    "run",
    "shrink_embedding",
    "weight_gradient",
]

_MISFITS = _compat.resource_errors()
_Result = TypeVar("_Result")
_warmed_up: set[tuple[Any, ...]] = set()


def _query(call: Call, where: torch.device, scalars: Mapping[str, int]) -> Query:
    query = Query(call, device.target_of(where), is_invariant=invariance.is_on)
    if any(scalars.values()):
        if query.is_invariant:
            raise ValueError(invariance.refusal(f"the tuning scalars {_named(scalars)}"))
        shrink, expand = (
            Config(*(scalars.get(f"{kernel}_{field}", 0) for field in Config._fields))
            for kernel in ("shrink", "expand")
        )
        query = query._replace(shrink=shrink, expand=expand)
    return query


def _named(scalars: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in scalars.items() if value)


def _choose(operands: Operands, scalars: Mapping[str, int]) -> tuple[Query, Plan]:
    if invariance.is_on and operands.batch.dropout is not None:
        raise ValueError(invariance.refusal("dropout"))
    return _accepted(_query(operands.call(), operands.batch.routing.device, scalars), operands)


def _accepted(query: Query, operands: Operands) -> tuple[Query, Plan]:
    """Strategies that do not accept the tensors are passed over."""
    while not (plan := lookup.plan(query)).strategy.accepts(operands):
        query = query.without(plan.strategy)
    return query, plan


def _compile_neighbours(query: Query, plan: Plan, operands: Operands) -> None:
    """So that a server which warms up on the powers of two compiles nothing later."""
    shape, batch = query.call.shape, operands.batch
    if query.call.op is not Op.LINEAR or shape != shape.rounded():
        return
    optional = operands.bias, batch.scaling, batch.ranks, batch.capacity, batch.dropout
    constants = operands.x.dtype, operands.b[0].stride(), batch.is_weighted, batch.blend
    x_scales = operands.quantized and operands.quantized[1].dim()
    key = query, lookup.plan, x_scales, *constants, *(own is None for own in optional)
    if key not in _warmed_up:
        _warmed_up.add(key)
        for other in {_accepted(own, operands)[1] for own in lookup.neighbours(query)} - {plan}:
            with only_compiling(), suppress(*_MISFITS):
                other.strategy.launch(other, operands, query.target)


def run_plan(plan: Plan, operands: Operands, target: Target) -> Tensor | None:
    """On the current device."""
    if operands.op is Op.LINEAR and not plan.strategy.has_base_gemm:
        operands.run_base_gemm()
    hidden = plan.strategy.launch(plan, operands, target)
    if hidden is None or not (operands.op is Op.SHRINK or operands.keeps_hidden):
        return None
    if hidden is operands.hidden:
        return hidden
    return hidden[0] if len(hidden) == 1 else torch.sum(hidden, 0, out=operands.hidden)


def run(operands: Operands, scalars: Mapping[str, int]) -> Tensor | None:
    query, plan = _choose(operands, scalars)
    try:
        with torch.cuda.device_of(operands.batch.routing):
            _compile_neighbours(query, plan, operands)
            return run_plan(plan, operands, query.target)
    except _MISFITS as error:
        return _fall_back(error, [(query, plan)], scalars, lambda: run(operands, scalars))


def _queries_of(layer: ExpertLayer, scalars: Mapping[str, int]) -> list[Query]:
    shapes = [own.shape(layer.assignment, layer.x.itemsize) for own in (layer.gate_up, layer.down)]
    return [_query(Call(Op.MOE, shape, 0), layer.x.device, scalars) for shape in shapes]


def moe(layer: ExpertLayer, scalars: Mapping[str, int]) -> Tensor:
    queries = _queries_of(layer, scalars)
    plans = [lookup.plan(query) for query in queries]
    try:
        with torch.cuda.device_of(layer.x):
            return run_plans(plans, layer, queries[0].target)
    except _MISFITS as error:
        return _fall_back(error, list(zip(queries, plans, strict=True)), scalars, lambda: moe(layer, scalars))


def _fall_back(
    error: Exception,
    failed: Sequence[tuple[Query, Plan]],
    scalars: Mapping[str, int],
    again: Callable[[], _Result],
) -> _Result:
    """Repeats a call that did not fit the GPU without its tables' entries, if it had any."""
    entries, reason = (
        [entry for query, plan in failed for entry in lookup.refuse(plan, query)],
        _reason(error),
    )
    # Triton does not know the names of our scalars.
    given = _named(scalars)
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


def add_beside(base: Callable[[], Tensor], operands: Operands) -> None:
    query, plan = _choose(operands, {})
    if plan.strategy is ShrinkThenExpand:
        side_stream.add_beside(base, plan, operands, query.target)
    else:
        run(operands._replace(y=base()), {})


def _reason(error: Any) -> str:
    if hasattr(error, "required"):
        return f"they need {error.required} of {error.name}, and it has {error.limit}"
    return str(error)


def explain(operands: Operands, scalars: Mapping[str, int]) -> list[dict[str, Any]]:
    plan, sources = lookup.choose(_choose(operands, scalars)[0])
    leaves_base_gemm = operands.op is Op.LINEAR and not plan.strategy.has_base_gemm
    return (torch_backend.explain(operands, scalars) if leaves_base_gemm else []) + _described(plan, sources)


def explain_moe(layer: ExpertLayer, scalars: Mapping[str, int]) -> list[dict[str, Any]]:
    return [
        kernel | {"projection": name}
        for name, query in zip(("w13", "w2"), _queries_of(layer, scalars), strict=True)
        for kernel in _described(*lookup.choose(query))
    ]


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
