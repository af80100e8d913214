"""The plan that a call gets: from its scalars, the user's folder, the shipped tables, then the heuristics."""

import functools
import os
import warnings
from pathlib import Path
from typing import NamedTuple

from lora_ops.core.configs import Config
from lora_ops.core.shapes import Call, Op, Shape
from lora_ops.core.target import Target
from lora_ops.kernels.experts.strategy import ExpertGemm
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategies import STRATEGIES
from lora_ops.kernels.strategy import BAND, Plan, Strategy
from lora_ops.tuning import FOLDER_VARIABLE, invariant
from lora_ops.tuning.folders import Entry, Folder, Source

SHIPPED_FOLDER = Path(__file__).with_name("tables")

_HEURISTICS = Source("rules")

# A refusal holds only for the op and shape that met it. Were it to hold for the whole entry, one call
# could change the bits of another that had been running well.
_refused: set[tuple[Op, Shape, Target, Plan]] = set()
_warned_of: set[Path | None] = set()


class Query(NamedTuple):
    """All that a call's plan depends on, besides the tables."""

    call: Call
    target: Target
    shrink: Config = Config()  # the call's tuning scalars
    expand: Config = Config()
    excluded: tuple[type[Strategy], ...] = ()
    is_invariant: bool = False

    def without(self, strategy: type[Strategy]) -> "Query":
        return self._replace(excluded=(*self.excluded, strategy))


class Choice(NamedTuple):
    plan: Plan
    sources: dict[str, Source]  # for each kernel of the plan


def plan(query: Query) -> Plan:
    return choose(query).plan


def choose(query: Query) -> Choice:
    """Finds a call's plan, and where each of its configs comes from."""
    if query.is_invariant:
        op, shape, _ = query.call
        chosen = invariant.plan(op, shape, query.target, query.excluded)
        return Choice(chosen, dict.fromkeys((*op.kernels, chosen.strategy.key), _HEURISTICS))
    choice = _choose_from(_folders(query.target), query)
    return _choose_from([], query) if _refusal(query, choice.plan) in _refused else choice


def neighbours(query: Query) -> list[Query]:
    """Among the sizes that round as this one does, lists one for each plan that they get."""
    shape, top = query.call.shape, query.call.shape.rounded().rows
    step = max(BAND, min(top // 16, 4 * BAND))  # tall batches have no finer tiles than that
    sizes = {max(last - back, top // 2 + 1) for last in range(top, top // 2, -step) for back in (0, step - 1)}
    queries = (query._replace(call=query.call._replace(shape=shape._replace(rows=rows))) for rows in sizes)
    return list({plan(near): near for near in queries}.values())


def default_plan(op: Op, shape: Shape, target: Target) -> Plan:
    """Returns the plan that the heuristics give a rounded shape."""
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
    return sources


def warn_of(sources: list[Source], reason: str) -> None:
    """Warns that entries were refused, once for each file."""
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
    """Makes the next lookup read the environment and the tables anew.

    Launchers that exist keep their plans.
    """
    _folders.cache_clear()
    _refused.clear()
    _warned_of.clear()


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
    """Chooses a plan. A kernel's config comes from the scalars, else the first table, else the heuristics."""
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
    strategy = next(
        strategy
        for strategy in staying
        if strategy.is_default(shape, target) or strategy.takes_over(exact, target)
    )
    if exact != shape:  # at the rounded T, a table has measured what the heuristics estimate
        allowed = staying
    entries = _usable(
        [entry for folder in folders for entry in folder.entries(query.call)], strategy, allowed
    )
    sources, main = {}, Config()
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
        main = entries[0].plan.main if entries else main
    given = Plan(strategy, configs["shrink"], configs["expand"], main)
    return Choice(strategy.fitted(strategy.completed(given, shape, target), exact, target), sources)


def _choose_for_experts(folders: list[Folder], query: Query) -> Choice:
    """Chooses for one projection of `moe`. Its GEMM holds the expand, and so takes the expand's scalars."""
    entry = next((entry for folder in folders for entry in folder.entries(query.call)), None)
    tuned, configs, sources = entry.plan if entry else Plan(ExpertGemm), [], {}
    for kernel, forced, found in (
        ("shrink", query.shrink, tuned.shrink),
        (ExpertGemm.key, query.expand, tuned.main),
    ):
        source = entry.sources[kernel] if entry and any(found) else _HEURISTICS
        sources[kernel] = source._replace(kind="scalars") if any(forced) else source
        configs.append(forced.over(found))
    given = Plan(ExpertGemm, configs[0], main=configs[1])
    return Choice(ExpertGemm.completed(given, query.call.shape.rounded(), query.target), sources)


def _usable(entries: list[Entry], default: type[Strategy], allowed: list[type[Strategy]]) -> list[Entry]:
    """Picks the entries that may serve.

    Only one for `linear` turns our base GEMM on or off, or configures it.
    """
    others = [entry for entry in entries if not entry.plan.strategy.has_base_gemm]
    for entry in entries:
        if entry.op is Op.LINEAR and entry in others:
            return others
        if entry.op is Op.LINEAR and entry.plan.strategy in allowed:
            return [entry]
    return [] if default.has_base_gemm else others
