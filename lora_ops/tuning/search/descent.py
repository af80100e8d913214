"""A greedy local search for each problem's fastest plan, which starts from the heuristics' plan.

Many problems are searched in turns: while one is timed, the candidates of the others compile.
"""

import collections
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent import futures
from typing import NamedTuple

import torch

from lora_ops import _compat
from lora_ops.core.target import Target
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning.search import candidates
from lora_ops.tuning.search.trial import Problem, Trial

_STEPS = 3
# A smaller gain is noise.
_LEAST_SHARE = 0.01
_LEAST_US = 0.05
_IN_FLIGHT = 24  # problems: enough that the compilers always have work
_MOST_WEIGHT_BYTES = 8 << 30  # of the problems in flight, unless they are of one layer
_FAULTS = (ArithmeticError, _compat.resource_errors()[0], torch.OutOfMemoryError)


class Result(NamedTuple):
    """A problem's best plan, with its time and that of the heuristics' plan."""

    problem: Problem
    plan: Plan
    time: float  # in microseconds
    default_time: float


class Failure(NamedTuple):
    """A problem that could not be tuned."""

    problem: Problem
    reason: str


# Yields the plans to time, and is sent the times of those that run and are right.
_Descent = Generator[list[Plan], Mapping[Plan, float], Result]


def _faster(times: Mapping[Plan, float], than: Plan) -> list[Plan]:
    """Lists the plans that clearly beat one, the fastest first."""
    limit = times[than] - max(times[than] * _LEAST_SHARE, _LEAST_US)
    return sorted((plan for plan in times if times[plan] < limit), key=times.__getitem__)


def _descend(problem: Problem, target: Target, best_plans: dict[Problem, Plan]) -> _Descent:
    """Searches one problem.

    `best_plans` has each problem's best so far. Neighbouring row counts try it, as it needs no compile.
    """
    op, shape = problem
    first, *_ = seeds = candidates.seeds(problem, target)
    times = yield seeds
    best = best_plans[problem] = [*_faster(times, first), first][0]
    nearby = [Problem(op, shape._replace(rows=rows)) for rows in (shape.rows // 2, shape.rows * 2)]
    origin = None
    for _step in range(_STEPS):
        borrowed = [best_plans[other] for other in nearby if other in best_plans]
        times = yield [best, first, *borrowed, *candidates.neighbours(best, shape, target, origin)]
        if not (steps := _faster(times, best)[:4]):
            break
        # The best step is timed again, since the least of many noisy times is too low.
        times = yield [best, first, steps[0], *candidates.merged(best, steps)]
        origin, best = best, [*_faster(times, best), best][0]
        best_plans[problem] = best
        if best == origin:
            break
    return Result(problem, best, times[best], times[first])


class _Search(NamedTuple):
    """A problem in flight, with the compiles of the plans that it will time next."""

    problem: Problem
    trial: Trial
    descent: _Descent
    compiled: dict[Plan, futures.Future[bool]]


def _usable(state: _Search) -> Iterator[Plan]:
    """Yields the plans that fit and are right. All are compared with the first, so a fault there is fatal."""
    for index, (plan, fits) in enumerate(state.compiled.items()):
        if index and (error := fits.exception()):
            warnings.warn(f"left out, since it does not compile: {plan}: {error!r}", stacklevel=1)
        elif fits.result() or not index:
            if state.trial.is_right(plan):
                yield plan
            elif index:
                warnings.warn(
                    f"left out, since it gives wrong rows: {plan} for {state.problem}", stacklevel=1
                )
            else:
                raise ArithmeticError(f"{plan} gives wrong rows")


def _has_room(searches: list[_Search], problem: Problem) -> bool:
    """Tells whether one more problem may be in flight, by their number and their weights' memory."""
    layers = {state.problem.layer() for state in searches} | {problem.layer()}
    is_small = len(layers) == 1 or sum(layer.weight_bytes() for layer in layers) <= _MOST_WEIGHT_BYTES
    return len(searches) < _IN_FLIGHT and is_small


def _oldest_ready(searches: list[_Search]) -> int:
    """Waits until some search has all its plans compiled. Returns the index of the first such one."""
    while True:
        pending = [[job for job in state.compiled.values() if not job.done()] for state in searches]
        if [] in pending:
            return pending.index([])
        futures.wait({job for jobs in pending for job in jobs}, return_when=futures.FIRST_COMPLETED)


def search(
    problems: Iterable[Problem],
    target: Target,
    trial_of: Callable[[Problem], Trial],
    fits: Callable[[Problem, Plan], futures.Future[bool]],
) -> Iterator[Result | Failure]:
    """Yields each problem's outcome as soon as it is final."""
    waiting = collections.deque(problems)
    searches: list[_Search] = []
    best_plans: dict[Problem, Plan] = {}

    def compile_all(problem: Problem, plans: list[Plan]) -> dict[Plan, futures.Future[bool]]:
        sound = [plans[0], *(plan for plan in plans[1:] if candidates.is_sound(plan, problem.shape, target))]
        return {plan: fits(problem, plan) for plan in sound}

    def admit(problem: Problem) -> None:
        descent = _descend(problem, target, best_plans)
        compiled = compile_all(problem, next(descent))
        searches.append(_Search(problem, trial_of(problem), descent, compiled))

    def advance(index: int) -> None:
        state = searches.pop(index)
        plans = state.descent.send(state.trial.times(list(_usable(state))))
        searches.insert(index, state._replace(compiled=compile_all(state.problem, plans)))

    while waiting or searches:
        try:
            if waiting and _has_room(searches, waiting[0]):
                admit(problem := waiting.popleft())
            else:
                index = _oldest_ready(searches)
                problem = searches[index].problem
                advance(index)
        except StopIteration as end:
            yield end.value
        except _FAULTS as error:
            best_plans.pop(problem, None)
            yield Failure(problem, str(error).partition("\n")[0])
