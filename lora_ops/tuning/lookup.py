"""The plan that a call gets: from its own scalars, the user's folder, the shipped tables, then the rules."""

import functools
import os
import warnings
from pathlib import Path
from typing import NamedTuple

from lora_ops.tuning import base_product, heuristics
from lora_ops.tuning.configs import Call, Config, Method, Op, Plan, Shape, Target
from lora_ops.tuning.folders import Entry, Folder, Source, kernels_of
from lora_ops.tuning.table_file import JOINT_KERNELS

FOLDER_VARIABLE = "LORA_OPS_TUNED_CONFIG_FOLDER"
SHIPPED_FOLDER = Path(__file__).with_name("tables")

_RULES = Source("rules")

# A refusal holds only for the op and shape that met it. Were it to hold for the whole entry, one call
# could change the bits of another that had been running well.
_refused: set[tuple[Op, Shape, Target, Plan]] = set()
_warned_of: set[Path | None] = set()


class Choice(NamedTuple):
    plan: Plan
    sources: dict[str, Source]  # for each kernel of the plan


@functools.lru_cache(maxsize=1 << 14)
def plan(call: Call, target: Target, forced_shrink: Config, forced_expand: Config) -> Plan:
    return choose(call, target, forced_shrink, forced_expand).plan


_forget_plans = plan.cache_clear


def choose(call: Call, target: Target, forced_shrink: Config, forced_expand: Config) -> Choice:
    forced = {"shrink": forced_shrink, "expand": forced_expand}
    choice = _choose_from(_folders(target), call, target, forced)
    if (call.op, call.shape.rounded(), target, choice.plan) in _refused:
        return _choose_from([], call, target, forced)
    return choice


def refuse(
    failed: Plan, call: Call, target: Target, forced_shrink: Config, forced_expand: Config
) -> list[Source]:
    """Send the call to the rules from now on. Returns the tables' entries in the plan that failed."""
    choice = choose(call, target, forced_shrink, forced_expand)
    sources = [source for source in choice.sources.values() if source.path]
    if not sources or choice.plan != failed:
        return []
    _refused.add((call.op, call.shape.rounded(), target, failed))
    _forget_plans()
    return sources


def warn_of(sources: list[Source], reason: str) -> None:
    """Once for each file, however many of its entries are refused."""
    paths = {source.path for source in sources}
    if not paths <= _warned_of:
        _warned_of.update(paths)
        entries = "; ".join(f"{source.path}: {source.key}" for source in sources)
        warnings.warn(
            f"tuned tiles do not fit this GPU ({entries}): {reason}. The built-in rules serve instead, "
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


def _choose_from(folders: list[Folder], call: Call, target: Target, forced: dict[str, Config]) -> Choice:
    entries = [entry for folder in folders for entry in folder.entries(call)]
    choice = _combine(call.op, call.shape.rounded(), target, forced, entries)
    if choice.plan.method is Method.PROJECTED and base_product.wastes_too_much(call.shape):
        return _choose_from(folders, call._replace(op=Op.ADD), target, forced)
    return choice


def _combine(op: Op, shape: Shape, target: Target, forced: dict[str, Config], entries: list[Entry]) -> Choice:
    """Each kernel takes the first entry that has tiles for it, under the scalars and over the rules."""
    ruled = heuristics.plan(op, shape, target, forced["shrink"], forced["expand"])
    is_forced = any(forced["shrink"] + forced["expand"])
    entries = _usable(entries, ruled, may_project=target.has_tma and not is_forced)
    method = entries[0].plan.method if entries else ruled.method
    if is_forced or len(kernels_of(op)) == 1:
        method = Method.PLAIN

    given, sources = dict(forced), {}
    for kernel in kernels_of(op):
        entry = next((entry for entry in entries if any(getattr(entry.plan, kernel))), None)
        sources[kernel] = entry.sources[kernel] if entry else _RULES
        if entry:
            given[kernel] = _over(forced[kernel], getattr(entry.plan, kernel))
        if any(forced[kernel]):
            sources[kernel] = sources[kernel]._replace(kind="scalars")
    if joint_kernel := JOINT_KERNELS.get(method):
        sources[joint_kernel] = entries[0].sources[joint_kernel] if entries else _RULES
    if not entries:
        return Choice(ruled, sources)

    # The rules size the fields that are left open to suit those that are given.
    _, shrink, expand, _ = heuristics.plan(op, shape, target, given["shrink"], given["expand"])
    joint = Config()
    if joint_kernel:
        joint = _over(entries[0].plan.joint, _usual_joint(method, shape, target, ruled))
    if method is Method.PROJECTED:
        shrink = heuristics.shrink_beside(joint, shape, target)
    return Choice(
        Plan(method, _over(given["shrink"], shrink), _over(given["expand"], expand), joint), sources
    )


def _usable(entries: list[Entry], ruled: Plan, may_project: bool) -> list[Entry]:
    """Only an entry for `linear` itself turns our base product on or off, and the two never share tiles."""
    others = [entry for entry in entries if entry.plan.method is not Method.PROJECTED]
    deciding = next((entry for entry in (entries if may_project else others) if entry.op is Op.LINEAR), None)
    if deciding is None:
        return [] if ruled.method is Method.PROJECTED else others
    return [deciding] if deciding.plan.method is Method.PROJECTED else others


def _over(given: Config, others: Config) -> Config:
    """A limit on registers suits only the tiles that it came with."""
    if not any(given):
        return others
    merged = Config(*(own or other for own, other in zip(given, others, strict=True)))
    return merged._replace(registers=given.registers)


def _usual_joint(method: Method, shape: Shape, target: Target, ruled: Plan) -> Config:
    """A table may ask for a chain or a base product where the rules have none."""
    if method is ruled.method:
        return ruled.joint
    if method is Method.CHAINED:
        return heuristics.chain(shape, target)
    return base_product.usual(shape)
