"""Descends from the heuristics' plan, for many problems in turns: while one is timed, the others compile."""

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
    problem: Problem
    plan: Plan
    time: float  # in microseconds
    default_time: float


class Failure(NamedTuple):
    problem: Problem
    reason: str


# Yields the plans to time, and is sent the times of those that run and are right.
_Descent = Generator[list[Plan], Mapping[Plan, float], Result]


def _faster(times: Mapping[Plan, float], than: Plan) -> list[Plan]:
    """Lists the plans that clearly beat one, the fastest first."""
    limit = times[than] - max(times[than] * _LEAST_SHARE, _LEAST_US)
    return sorted((plan for plan in times if times[plan] < limit), key=times.__getitem__)


def _descend(problem: Problem, target: Target, leaders: dict[Problem, Plan]) -> _Descent:
    """Searches one problem.

    `leaders` has each problem's best plan so far, which others try without a compile.
    """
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
    compiled: dict[Plan, futures.Future[bool]]


def _usable(turn: _Turn) -> Iterator[Plan]:
    """Yields the plans that fit and are right. All are compared with the first, so a fault there is fatal."""
    for index, (plan, fits) in enumerate(turn.compiled.items()):
        if index and (error := fits.exception()):
            warnings.warn(f"left out, since it does not compile: {plan}: {error!r}", stacklevel=1)
        elif fits.result() or not index:
            if turn.trial.is_right(plan):
                yield plan
            elif index:
                warnings.warn(f"left out, since it gives wrong rows: {plan} for {turn.problem}", stacklevel=1)
            else:
                raise ArithmeticError(f"{plan} gives wrong rows")


def _has_room(turns: list[_Turn], problem: Problem) -> bool:
    layers = {turn.problem.layer() for turn in turns} | {problem.layer()}
    is_small = len(layers) == 1 or sum(layer.weight_bytes() for layer in layers) <= _MOST_WEIGHT_BYTES
    return len(turns) < _IN_FLIGHT and is_small


def _oldest_ready(turns: list[_Turn]) -> int:
    while True:
        pending = [[job for job in turn.compiled.values() if not job.done()] for turn in turns]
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
    turns: list[_Turn] = []
    leaders: dict[Problem, Plan] = {}

    def compile_all(problem: Problem, plans: list[Plan]) -> dict[Plan, futures.Future[bool]]:
        sound = [plans[0], *(plan for plan in plans[1:] if candidates.is_sound(plan, problem.shape, target))]
        return {plan: fits(problem, plan) for plan in sound}

    def admit(problem: Problem) -> None:
        descent = _descend(problem, target, leaders)
        compiled = compile_all(problem, next(descent))
        turns.append(_Turn(problem, trial_of(problem), descent, compiled))

    def advance(index: int) -> None:
        turn = turns.pop(index)
        plans = turn.descent.send(turn.trial.times(list(_usable(turn))))
        turns.insert(index, turn._replace(compiled=compile_all(turn.problem, plans)))

    while waiting or turns:
        try:
            if waiting and _has_room(turns, waiting[0]):
                admit(problem := waiting.popleft())
            else:
                index = _oldest_ready(turns)
                problem = turns[index].problem
                advance(index)
        except StopIteration as end:
            yield end.value
        except _FAULTS as error:
            leaders.pop(problem, None)
            yield Failure(problem, str(error).partition("\n")[0])
