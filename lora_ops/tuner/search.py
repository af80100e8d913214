"""Descends from the rules' plan, for many problems in turns: while one is timed, the others compile."""

import collections
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from lora_ops.tuner import candidates
from lora_ops.tuner.trial import Problem, Trial
from lora_ops.tuning.tiles import Plan, Target

_STEPS = 3
_LEAST_GAIN = 0.01  # less is noise
_IN_FLIGHT = 24  # problems: enough that the compilers always have work


class Result(NamedTuple):
    problem: Problem
    plan: Plan
    time: float  # in microseconds
    rules_time: float


# Yields the plans to time, and is sent the times of those that run and are right.
_Descent = Generator[list[Plan], Mapping[Plan, float], Result]


def _faster(times: Mapping[Plan, float], than: Plan) -> list[Plan]:
    """The fastest first."""
    limit = times[than] * (1 - _LEAST_GAIN)
    return sorted((plan for plan in times if times[plan] < limit), key=times.__getitem__)


def _descend(problem: Problem, target: Target, leaders: dict[Problem, Plan]) -> _Descent:
    """`leaders` holds each problem's best plan so far. Those of other row counts cost no compile to try."""
    op, shape = problem
    first, *_ = seeds = candidates.seeds(problem, target)
    times = yield seeds
    best = leaders[problem] = [*_faster(times, first), first][0]
    nearby = [Problem(op, shape._replace(rows=rows)) for rows in (shape.rows // 2, shape.rows * 2)]
    origin = None
    for _step in range(_STEPS):
        borrowed = [leaders[other] for other in nearby if other in leaders]
        times = yield [best, first, *borrowed, *candidates.neighbours(best, shape, target, origin)]
        if not (steps := _faster(times, best)[:4]):
            break
        # The best step is timed again, since the least of many noisy times is too low.
        times = yield [best, first, steps[0], *candidates.merged(best, steps)]
        origin, best = best, [*_faster(times, best), best][0]
        leaders[problem] = best
        if best == origin:
            break
    return Result(problem, best, times[best], times[first])


class _Turn(NamedTuple):
    problem: Problem
    trial: Trial
    descent: _Descent
    compiled: dict[Plan, Future[bool]]


def _usable(turn: _Turn) -> Iterator[Plan]:
    """The first plan has the standing of the rules' own, so any fault in it ends the search."""
    for index, (plan, fits) in enumerate(turn.compiled.items()):
        if index and (error := fits.exception()):
            warnings.warn(f"left out, since it does not compile: {plan}: {error!r}", stacklevel=1)
        elif fits.result() or not index:
            if turn.trial.is_right(plan):
                yield plan
            elif index:
                warnings.warn(f"left out, since it gives wrong rows: {plan} for {turn.problem}", stacklevel=1)
            else:
                raise ArithmeticError(f"{plan} gives wrong rows for {turn.problem}")


def search(
    problems: Iterable[Problem],
    target: Target,
    trial_of: Callable[[Problem], Trial],
    fits: Callable[[Problem, Plan], Future[bool]],
) -> Iterator[Result]:
    """Yields each problem's result as soon as it is final."""
    waiting, turns = collections.deque(problems), collections.deque[_Turn]()
    leaders: dict[Problem, Plan] = {}

    def queue(problem: Problem, trial: Trial, descent: _Descent, plans: list[Plan]) -> None:
        sound = [plans[0], *(plan for plan in plans[1:] if candidates.is_sound(plan, problem.shape))]
        turns.append(_Turn(problem, trial, descent, {plan: fits(problem, plan) for plan in sound}))

    while waiting or turns:
        while waiting and len(turns) < _IN_FLIGHT:
            problem = waiting.popleft()
            descent = _descend(problem, target, leaders)
            queue(problem, trial_of(problem), descent, next(descent))
        turn = turns.popleft()
        try:
            queue(*turn[:3], turn.descent.send(turn.trial.times(list(_usable(turn)))))
        except StopIteration as end:
            yield end.value
