"""The plan that a call gets: from its scalars, the user's folder, the shipped tables, then the heuristics."""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from lora_ops.kernels.moe.strategy import ExpertGemm
from lora_ops.kernels.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategies import STRATEGIES
from lora_ops.kernels.strategy import BAND, Plan, Strategy
from lora_ops.tuning import invariant
from lora_ops.tuning.configs import FOLDER_VARIABLE, Call, Config, Op, Shape, Target
from lora_ops.tuning.folders import Entry, Folder, Source

SHIPPED_FOLDER = Path(__file__).with_name("tables")

_HEURISTICS = Source("rules")

# A refusal holds only for the op and shape that met it. Were it to hold for the whole entry, one call
# could change the bits of another that had been running well.
_refused: set[tuple[Op, Shape, Target, Plan]] = set()
_warned_of: set[Path | None] = set()


class Query(NamedTuple):
    call: Call
    target: Target
    shrink: Config = Config()  # the call's own scalars
    expand: Config = Config()
    excluded: tuple[type[Strategy], ...] = ()
    is_invariant: bool = False

    def without(self, strategy: type[Strategy]) -> "Query":
        return self._replace(excluded=(*self.excluded, strategy))


class Choice(NamedTuple):
    plan: Plan
    sources: dict[str, Source]  # for each kernel of the plan


def _without_plans() -> Callable[[Query], Plan]:
    cached: Any = functools.lru_cache(maxsize=1 << 14)(lambda query: choose(query).plan)
    return cached


plan = _without_plans()


def _forget_plans() -> None:
    """As a new function, so that what was recorded under the old one is not found again."""
    global plan
    plan = _without_plans()


def choose(query: Query) -> Choice:
    if query.is_invariant:
        op, shape, _ = query.call
        chosen = invariant.plan(op, shape, query.target, query.excluded)
        return Choice(chosen, dict.fromkeys((*op.kernels, chosen.strategy.key), _HEURISTICS))
    choice = _choose_from(_folders(query.target), query)
    return _choose_from([], query) if _refusal(query, choice.plan) in _refused else choice


def neighbours(query: Query) -> list[Query]:
    """Among the sizes that round as this one does, one for each set of strategies that give way."""
    shape, top = query.call.shape, query.call.shape.rounded().rows
    sizes = {max(last - back, top // 2 + 1) for last in range(top, top // 2, -BAND) for back in (0, BAND - 1)}
    found = {
        tuple(strategy.gives_way(own, query.target) for strategy in STRATEGIES): own
        for own in (shape._replace(rows=rows) for rows in sizes)
    }
    return [query._replace(call=query.call._replace(shape=own)) for own in found.values()]


def default_plan(op: Op, shape: Shape, target: Target) -> Plan:
    """What the heuristics give a rounded shape."""
    return _choose_from([], Query(Call(op, shape, 0), target)).plan


def _refusal(query: Query, failed: Plan) -> tuple[Op, Shape, Target, Plan]:
    return query.call.op, query.call.shape.rounded(), query.target, failed


def refuse(failed: Plan, query: Query) -> list[Source]:
    """Send the call to the heuristics from now on. Returns the tables' entries in the plan that failed."""
    choice = choose(query)
    sources = [source for source in choice.sources.values() if source.path]
    if not sources or choice.plan != failed:
        return []
    _refused.add(_refusal(query, failed))
    _forget_plans()
    return sources


def warn_of(sources: list[Source], reason: str) -> None:
    """Once for each file, however many of its entries are refused."""
    paths = {source.path for source in sources}
    if not paths <= _warned_of:
        _warned_of.update(paths)
        entries = "; ".join(f"{source.path}: {source.key}" for source in sources)
        warnings.warn(
            f"tuned tiles do not fit this GPU ({entries}): {reason}. The built-in heuristics serve instead, "
            "and will without another warning for other entries there that do not fit.",
            RuntimeWarning,
            stacklevel=2,
        )


def reset() -> None:
    """Read the environment and the tables anew at the next call."""
    _folders.cache_clear()
    _refused.clear()
    _warned_of.clear()
    _forget_plans()


@functools.cache
def _folders(target: Target) -> list[Folder]:
    folders = []
    if name := os.environ.get(FOLDER_VARIABLE):
        folder = Path(os.path.expanduser(name)).absolute()
        if not folder.is_dir():
            raise ValueError(f"{FOLDER_VARIABLE} must name a folder that exists, got {name!r}")
        folders.append(Folder(folder, target, "folder"))
    if SHIPPED_FOLDER.is_dir():
        folders.append(Folder(SHIPPED_FOLDER, target, "shipped"))
    return folders


def _choose_from(folders: list[Folder], query: Query) -> Choice:
    """Each kernel takes the first entry with a config for it, under the scalars and over the heuristics."""
    (op, exact, _), target = query.call, query.target
    if op is Op.MOE:
        return _choose_for_experts(folders, query)
    shape, configs = exact.rounded(), {"shrink": query.shrink, "expand": query.expand}
    is_forced = any(query.shrink + query.expand)
    allowed = [
        strategy
        for strategy in ([ShrinkThenExpand] if is_forced else STRATEGIES)
        if strategy.applies(op, shape, target) and strategy not in query.excluded
    ]
    staying = [strategy for strategy in allowed if not strategy.gives_way(exact, target)]
    strategy = next(strategy for strategy in staying if strategy.is_default(shape, target))
    if exact != shape:  # at the rounded T, a table has measured what the heuristics estimate
        allowed = staying
    entries = _usable(
        [entry for folder in folders for entry in folder.entries(query.call)], strategy, allowed
    )
    sources, own = {}, Config()
    if entries:
        strategy = entries[0].plan.strategy if entries[0].plan.strategy in allowed else ShrinkThenExpand

    for kernel in op.kernels:
        forced = configs[kernel]
        entry = next((entry for entry in entries if any(getattr(entry.plan, kernel))), None)
        sources[kernel] = entry.sources[kernel] if entry else _HEURISTICS
        if entry:
            configs[kernel] = forced.over(getattr(entry.plan, kernel))
        if any(forced):
            sources[kernel] = sources[kernel]._replace(kind="scalars")
    if strategy.key:
        sources[strategy.key] = entries[0].sources[strategy.key] if entries else _HEURISTICS
        own = entries[0].plan.own if entries else own
    given = Plan(strategy, configs["shrink"], configs["expand"], own)
    return Choice(strategy.completed(given, shape, target), sources)


def _choose_for_experts(folders: list[Folder], query: Query) -> Choice:
    """The GEMM holds the expand, and so it takes the expand's scalars."""
    entry = next((entry for folder in folders for entry in folder.entries(query.call)), None)
    tuned, configs, sources = entry.plan if entry else Plan(ExpertGemm), [], {}
    for kernel, forced, found in (
        ("shrink", query.shrink, tuned.shrink),
        (ExpertGemm.key, query.expand, tuned.own),
    ):
        source = entry.sources[kernel] if entry and any(found) else _HEURISTICS
        sources[kernel] = source._replace(kind="scalars") if any(forced) else source
        configs.append(forced.over(found))
    given = Plan(ExpertGemm, configs[0], own=configs[1])
    return Choice(ExpertGemm.completed(given, query.call.shape.rounded(), query.target), sources)


def _usable(entries: list[Entry], default: type[Strategy], allowed: list[type[Strategy]]) -> list[Entry]:
    """Only an entry for `linear` itself turns our base GEMM on or off, and the two never share configs."""
    others = [entry for entry in entries if not entry.plan.strategy.has_base_gemm]
    for entry in entries:
        if entry.op is Op.LINEAR and entry in others:
            return others
        if entry.op is Op.LINEAR and entry.plan.strategy in allowed:
            return [entry]
    return [] if default.has_base_gemm else others
