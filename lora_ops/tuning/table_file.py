"""Our tuned tables on disk. docs/tuning.md describes the format.

Users keep these files. Whatever version 1 accepts must go on opening with the same meaning, and anything
that an earlier release would refuse or misread needs a new version. The keys "lora_ops_table" and "gpu"
stay as they are in every version, so that any release can tell whose table it has before it.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fake_impls import checks
from lora_ops._files import replace_file
from lora_ops.kernels.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategies import STRATEGIES
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning.configs import CONFIG_VALUES, Config, Op, Shape
from lora_ops.tuning.documents import Node, parse, read_text

VERSION_KEY = "lora_ops_table"
VERSION = 1

SIZES = range(1, 1 << 31)
_BY_KEY = {strategy.key: strategy for strategy in STRATEGIES if strategy.key}
# What each field of each kernel's config may be, besides 0.
VALUES = {
    "shrink": CONFIG_VALUES,
    "expand": CONFIG_VALUES | {"split": (1,)},
    **{key: strategy.values for key, strategy in _BY_KEY.items()},
}
_ADD_KERNELS = [key for key in VALUES if key not in _BY_KEY or not _BY_KEY[key].has_base_gemm]


class Table(NamedTuple):
    """Plans for Op.ADD and Op.LINEAR at rounded shapes. A field of 0 is left to the rules."""

    gpu: str  # a device's name, or an architecture such as "sm90"
    plans: dict[tuple[Op, Shape], Plan]
    notes: object = None  # any JSON, kept for the user


def file_name(gpu: str) -> str:
    return re.sub(r"[^0-9A-Za-z]+", "_", gpu).strip("_") + ".json"


def misnamed(path: Path, gpu: str) -> ValueError:
    return ValueError(f'{path}: gpu is "{gpu}", but the file is named after this GPU: change either')


def entry_name(op: Op, shape: Shape, kernel: str) -> str:
    """The key of one kernel's tiles, under its layer and row count."""
    if op is Op.LINEAR:
        return f"linear.{kernel}"
    return f"{'w2' if shape.is_w2 else 'w13'}_{kernel}" if shape.top_k else kernel


def read_table(path: Path) -> Table:
    """Raises a ValueError that names the file and the key if the table is malformed."""
    return table_of(parse(path, read_text(path)))[0]


def table_of(root: Node) -> tuple[Table, dict[tuple[Op, Shape], str]]:
    """The table, and for each plan the key of its row count."""
    version = root.members(required=[VERSION_KEY])[VERSION_KEY]
    if version.integer(SIZES) > VERSION:
        version.fail(
            f"is version {version.value}, and this release reads up to version {VERSION}: upgrade lora-ops"
        )
    members = root.members([VERSION_KEY, "gpu", "notes", "layers"], required=["gpu", "layers"])
    if not isinstance(members["gpu"].value, str) or not members["gpu"].value.strip():
        members["gpu"].refuse("the name of a GPU or of an architecture")
    notes = members["notes"].value if "notes" in members else None
    table, places = Table(members["gpu"].value, {}, notes), dict[tuple[Op, Shape], str]()
    for layer in members["layers"].elements():
        for shape, entries in _row_counts(layer):
            for key, plan in _plans(shape, entries):
                if key in places:
                    entries.fail(f"is for the same layer and rows as {places[key]}")
                table.plans[key], places[key] = plan, entries.key
    return table, places


def _row_counts(layer: Node) -> Iterator[tuple[Shape, Node]]:
    required = ["inputs", "widths", "rank", "rows"]
    members = layer.members([*required, "element_size", "experts", "top_k"], required)
    out_features = tuple(width.integer(SIZES) for width in members["widths"].elements())
    if not 1 <= len(out_features) <= checks.MAX_SLICES:
        members["widths"].refuse(f"a list of 1 to {checks.MAX_SLICES} widths")
    rank = members["rank"].integer(range(1, checks.MAX_RANK + 1))
    itemsize = members["element_size"].integer((2, 4)) if "element_size" in members else 2
    shape = Shape(0, members["inputs"].integer(SIZES), out_features, rank, itemsize)
    if "experts" in members or "top_k" in members:
        layer.members(required=["experts", "top_k"])
        experts = members["experts"].integer(range(1, checks.MAX_EXPERTS + 1))
        shape = shape._replace(top_k=members["top_k"].integer(SIZES), experts=experts)
    for rows, entries in members["rows"].numbered().items():
        rounded = shape._replace(rows=rows).rounded()
        if rounded.rows != rows:
            entries.fail(f"is not a rounded row count: calls of {rows} rows look under {rounded.rows}")
        yield rounded, entries


def _plans(shape: Shape, entries: Node) -> Iterator[tuple[tuple[Op, Shape], Plan]]:
    shapes = [shape, shape._replace(is_w2=True)] if shape.top_k else [shape]
    known = [entry_name(Op.ADD, own, kernel) for own in shapes for kernel in _ADD_KERNELS]
    members = entries.members(known if shape.top_k else [*known, "linear"])
    for own in shapes:
        names = {kernel: entry_name(Op.ADD, own, kernel) for kernel in _ADD_KERNELS}
        if kernels := {kernel: members[name] for kernel, name in names.items() if name in members}:
            yield (Op.ADD, own), _plan(own, kernels)
    if "linear" in members:
        yield (Op.LINEAR, shape), _plan(shape, members["linear"].members(VALUES))


def _plan(shape: Shape, kernels: dict[str, Node]) -> Plan:
    """The kernels that are named say which launches there are."""
    configs = {kernel: _config(kernel, node) for kernel, node in kernels.items()}
    plan = Plan(ShrinkThenExpand, configs.get("shrink", Config()), configs.get("expand", Config()))
    if not (keys := [key for key in _BY_KEY if key in kernels]):
        return plan
    key, *others = keys
    if complaint := _BY_KEY[key].requirement(shape):
        kernels[key].fail(complaint)
    if others:
        kernels[key].fail(f"cannot be given together with {others[0]}")
    return plan._replace(strategy=_BY_KEY[key], own=configs[key])


def _config(kernel: str, node: Node) -> Config:
    given = {}
    for name, field in node.members(Config._fields).items():
        if type(field.value) is not int or field.value:
            given[name] = field.integer(VALUES[kernel][name])
    return Config(**given)


def write_table(path: Path, table: Table) -> None:
    """Replaces the file in one step. A table that could not be read back is refused, with nothing written."""
    notes = {} if table.notes is None else {"notes": table.notes}
    text = _format({VERSION_KEY: VERSION, "gpu": table.gpu, **notes, "layers": _layers(table)}, "") + "\n"
    if lost := table.plans.keys() - table_of(parse(path, text))[0].plans.keys():
        raise ValueError(f"{path}: a table has no entry for {lost.pop()}")
    replace_file(path, text.encode())


def _layers(table: Table) -> list[dict[str, Any]]:
    def order(key: tuple[Op, Shape]) -> tuple[Any, ...]:
        op, shape = key
        return shape.top_k, shape._replace(rows=0), shape.rows, op is Op.LINEAR

    layers: dict[Shape, dict[str, Any]] = {}
    for op, shape in sorted(table.plans, key=order):
        plan = table.plans[op, shape]
        layer: dict[str, Any] = {
            "inputs": shape.in_features,
            "widths": shape.out_features,
            "rank": shape.rank,
        }
        layer["element_size"] = shape.itemsize
        if shape.top_k:
            layer.update(experts=shape.experts, top_k=shape.top_k)
        layer = layers.setdefault(shape._replace(rows=0), {**layer, "rows": {}})
        entries = layer["rows"].setdefault(str(shape.rows), {})
        kernels = {"shrink": plan.shrink, "expand": plan.expand}
        if plan.strategy.key:
            kernels[plan.strategy.key] = plan.own
        if op is Op.LINEAR:
            entries["linear"] = kernels
        else:
            entries.update({entry_name(op, shape, kernel): config for kernel, config in kernels.items()})
    return list(layers.values())


def _format(value: Any, indent: str) -> str:
    """Indented JSON, with the widths and each set of tiles on one line."""
    inner = indent + "  "
    if isinstance(value, Config):
        return json.dumps({name: field for name, field in value._asdict().items() if field})
    if isinstance(value, dict):
        lines = [f"{inner}{json.dumps(name)}: {_format(member, inner)}" for name, member in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(inner + _format(element, inner) for element in value) + f"\n{indent}]"
    return json.dumps(value)
