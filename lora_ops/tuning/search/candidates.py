"""The plans that a search starts from, and the steps that it may take."""

from collections.abc import Iterator, Sequence

from lora_ops.kernels.moe.strategy import ExpertGemm
from lora_ops.kernels.strategies import STRATEGIES
from lora_ops.kernels.strategy import Plan, Strategy
from lora_ops.tuning import heuristics, lookup
from lora_ops.tuning.configs import Config, Op, Shape, Target
from lora_ops.tuning.search.trial import Problem


def strategies_for(problem: Problem, target: Target) -> list[type[Strategy]]:
    if problem.op is Op.MOE:
        return [ExpertGemm]
    return [own for own in STRATEGIES if own.applies(*problem, target) and own.is_worth_trying(*problem)]


def seeds(problem: Problem, target: Target) -> list[Plan]:
    """The heuristics' plan first, then one of each strategy that could win."""
    others = (own.completed(Plan(own), problem.shape, target) for own in strategies_for(problem, target))
    return [lookup.default_plan(*problem, target), *others]


def _adjacent(values: Sequence[int], value: int) -> list[int]:
    ordered = list(values) if value in values else sorted([*values, value])
    place = ordered.index(value)
    return ordered[max(0, place - 1) : place] + ordered[place + 1 : place + 2]


def neighbours(plan: Plan, shape: Shape, target: Target, origin: Plan | None = None) -> Iterator[Plan]:
    """The plans one step away in one field. Given an `origin`, only in the fields that have left it."""
    for kernel, space in plan.strategy.search_space(shape, target).items():
        config = getattr(plan, kernel)
        for field, values in space.items():
            now = getattr(config, field)
            if origin and origin.strategy is plan.strategy and now == getattr(getattr(origin, kernel), field):
                continue
            # A limit on registers changes nothing until it binds, so one step would not show its worth.
            for value in values if field == "registers" else _adjacent(values, now):
                yield _with(plan, kernel, config._replace(**{field: value}))


def _with(plan: Plan, kernel: str, config: Config) -> Plan:
    return Plan._make(config if name == kernel else old for name, old in plan._asdict().items())


def merged(origin: Plan, steps: Sequence[Plan]) -> Iterator[Plan]:
    """The first two steps from `origin` taken together, then the first three, and so on."""
    plan = steps[0]
    for step in steps[1:]:
        if step.strategy is plan.strategy is origin.strategy:
            for kernel in Plan._fields[1:]:
                fields = zip(
                    getattr(origin, kernel), getattr(plan, kernel), getattr(step, kernel), strict=True
                )
                plan = _with(plan, kernel, Config(*(new if own == old else own for old, own, new in fields)))
            yield plan


def _holds_its_sums(config: Config) -> bool:
    """Otherwise they spill from the registers, which is slow to compile and to run."""
    sums = config.block_size_m * config.block_size_n // (32 * config.num_warps)
    return 2 * sums <= (config.registers or 256)


def is_sound(plan: Plan, shape: Shape, target: Target) -> bool:
    """Whether a plan keeps to the limit on scratch, and is worth compiling."""
    if plan.strategy is ExpertGemm:
        return _holds_its_sums(plan.own) and _holds_its_sums(plan.shrink)
    kernels = [
        getattr(plan, kernel)
        for kernel in plan.strategy.search_space(shape, target)
        if kernel != "own" or not plan.strategy.has_base_gemm
    ]
    return plan.shrink.split <= heuristics.most_partials(shape) and all(map(_holds_its_sums, kernels))
