"""The plans that a search starts from, and the steps that it may take."""

from collections.abc import Iterator, Sequence

from lora_ops import formats
from lora_ops.core.configs import Config
from lora_ops.core.shapes import Op, Shape
from lora_ops.core.target import Target
from lora_ops.kernels.experts.strategy import ExpertGemm
from lora_ops.kernels.lora import heuristics
from lora_ops.kernels.strategies import STRATEGIES
from lora_ops.kernels.strategy import Plan, Strategy
from lora_ops.tuning import lookup
from lora_ops.tuning.search.trial import Problem


def strategies_for(problem: Problem, target: Target) -> list[type[Strategy]]:
    """Lists the strategies that can serve a problem and are worth timing on it."""
    if problem.op is Op.MOE:
        return [ExpertGemm]
    return [
        strategy
        for strategy in STRATEGIES
        if strategy.applies(*problem, target) and strategy.is_worth_trying(*problem)
    ]


def seeds(problem: Problem, target: Target) -> list[Plan]:
    """Lists the heuristics' plan first, then one of each strategy that could win."""
    others = (
        strategy.completed(Plan(strategy), problem.shape, target)
        for strategy in strategies_for(problem, target)
    )
    return [lookup.default_plan(*problem, target), *others]


def _adjacent(values: Sequence[int], value: int) -> list[int]:
    """Returns the values just before and just after this one."""
    ordered = list(values) if value in values else sorted([*values, value])
    place = ordered.index(value)
    return ordered[max(0, place - 1) : place] + ordered[place + 1 : place + 2]


def neighbours(plan: Plan, shape: Shape, target: Target, origin: Plan | None = None) -> Iterator[Plan]:
    """Yields the plans that differ from this one in one field, by one step.

    Given an `origin`, it varies only the fields in which the plan differs from that.
    """
    for kernel, space in plan.strategy.search_space(shape, target).items():
        config = getattr(plan, kernel)
        for field, values in space.items():
            now = getattr(config, field)
            if origin and origin.strategy is plan.strategy and now == getattr(getattr(origin, kernel), field):
                continue
            # A limit on registers changes nothing until it binds, so one step would not show its worth.
            for value in values if field == "registers" else _adjacent(values, now):
                yield _with_config(plan, kernel, config._replace(**{field: value}))


def _with_config(plan: Plan, kernel: str, config: Config) -> Plan:
    return Plan._make(config if name == kernel else old for name, old in plan._asdict().items())


def merged(origin: Plan, steps: Sequence[Plan]) -> Iterator[Plan]:
    """Combines the changes that `steps` make to `origin`: of the first two, then of three, and so on."""
    plan = steps[0]
    for step in steps[1:]:
        if step.strategy is plan.strategy is origin.strategy:
            for kernel in Plan._fields[1:]:
                fields = zip(
                    getattr(origin, kernel), getattr(plan, kernel), getattr(step, kernel), strict=True
                )
                plan = _with_config(
                    plan, kernel, Config(*(new if now == old else now for old, now, new in fields))
                )
            yield plan


def _holds_its_sums(config: Config) -> bool:
    """Tells whether a tile's sums fit the registers. Spilling them is slow to compile and to run."""
    sums = config.block_size_m * config.block_size_n // (32 * config.num_warps)
    return 2 * sums <= (config.registers or 256)


def is_sound(plan: Plan, shape: Shape, target: Target) -> bool:
    """Tells whether a plan keeps to the limit on scratch, and is worth compiling."""
    # A 4-bit layout allows only some steps and splits, to which the lookup would round any others.
    if (
        formats.named(shape.quantization).is_packed
        and plan.strategy.completed(plan, shape, target).main != plan.main
    ):
        return False
    if plan.strategy is ExpertGemm:
        return _holds_its_sums(plan.main) and _holds_its_sums(plan.shrink)
    kernels = [
        getattr(plan, kernel)
        for kernel in plan.strategy.search_space(shape, target)
        if kernel != "main" or not plan.strategy.has_base_gemm
    ]
    return plan.shrink.split <= heuristics.most_partials(shape) and all(map(_holds_its_sums, kernels))
