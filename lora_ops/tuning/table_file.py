"""Our tuned tables on disk. docs/tuning.md describes the format.

Users keep these files, so whatever a release accepted must go on opening with the same meaning. Version 2
only added keys to version 1, and one schema reads both. Tables are written at `VERSION`, which rises with
anything that an earlier release would misread. The keys "lora_ops_table" and "gpu" stay in every version, so
that any release can tell which GPU a table is for, and whether it is too new.
"""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from fake_impls import checks
from lora_ops._files import replace_file
from lora_ops.core.configs import CONFIG_VALUES, Config
from lora_ops.core.shapes import Op, Shape
from lora_ops.formats import QUANTIZATIONS
from lora_ops.kernels.experts.strategy import ExpertGemm
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategies import STRATEGIES
from lora_ops.kernels.strategy import Plan, Values
from lora_ops.tuning.documents import integer, numbered, object_of, parse, read_text, validated

VERSION_KEY = "lora_ops_table"
VERSION = 2

SIZES = range(1, 1 << 31)
_BY_KEY = {strategy.key: strategy for strategy in STRATEGIES if strategy.key}
# What each field of each kernel's config may be, besides 0.
VALUES = {
    "shrink": CONFIG_VALUES,
    "expand": CONFIG_VALUES | {"split": (1,)},
    **{key: strategy.values for key, strategy in _BY_KEY.items()},
}
MOE_VALUES = {"shrink": CONFIG_VALUES, ExpertGemm.key: ExpertGemm.values}
_ADD_KERNELS = [key for key in VALUES if key not in _BY_KEY or not _BY_KEY[key].has_base_gemm]


class Table(NamedTuple):
    """Plans for Op.ADD, Op.LINEAR and Op.MOE at rounded shapes. A field of 0 is left to the heuristics."""

    gpu: str  # a device's name, or an architecture such as "sm90"
    plans: dict[tuple[Op, Shape], Plan]
    notes: object = None  # any JSON, kept for the user


def file_name(gpu: str) -> str:
    return re.sub(r"[^0-9A-Za-z]+", "_", gpu).strip("_") + ".json"


def misnamed(path: Path, gpu: str) -> ValueError:
    """Returns the error for a file that is named after one GPU, and holds a table for another."""
    return ValueError(f'{path}: gpu is "{gpu}", but the file is named after this GPU: change either')


def entry_name(op: Op, shape: Shape, kernel: str) -> str:
    """The key of one kernel's config, under its layer and row count."""
    if op is Op.LINEAR:
        return f"linear.{kernel}"
    name = f"{'w2' if shape.is_w2 else 'w13'}_{kernel}" if shape.top_k else kernel
    return f"moe.{name}" if op is Op.MOE else name


@functools.cache
def _schemas() -> dict[str, TypeAdapter[Any]]:
    size = integer(SIZES)

    def config_of(values: Values) -> Any:
        return object_of({field: integer(allowed, or_zero=True) for field, allowed in values.items()})

    kernels = {kernel: config_of(values) for kernel, values in VALUES.items()}
    dense = {kernel: kernels[kernel] for kernel in _ADD_KERNELS}
    experts = {f"{gemm}_{kernel}": schema for gemm in ("w13", "w2") for kernel, schema in dense.items()}
    experts["moe"] = object_of(
        {
            f"{gemm}_{kernel}": config_of(values)
            for gemm in ("w13", "w2")
            for kernel, values in MOE_VALUES.items()
        }
    )
    layer = {
        "inputs": size,
        "widths": Annotated[list[size], Field(min_length=1, max_length=checks.MAX_SLICES)],  # type: ignore[valid-type]
        "rank": integer(range(1, checks.MAX_RANK + 1)),
        "rows": numbered(object_of(dense | {"linear": object_of(kernels)})),
    }
    expert_layer = layer | {
        "experts": integer(range(1, checks.MAX_EXPERTS + 1)),
        "top_k": size,
        "rows": numbered(object_of(experts)),
    }
    optional = {"element_size": integer((2, 4)), "quantization": Literal[QUANTIZATIONS]}
    table = {VERSION_KEY: size, "gpu": Annotated[str, Field(pattern=r"\S")], "layers": list}
    schemas = {
        "version": object_of({VERSION_KEY: size}, [VERSION_KEY], extra="ignore"),
        "table": object_of(table | {"notes": Any}, table),
        "dense": object_of(layer | optional, layer),
        "experts": object_of(expert_layer | optional, expert_layer),
    }
    return {name: TypeAdapter(schema) for name, schema in schemas.items()}


def read_table(path: Path) -> Table:
    """Raises a ValueError that names the file and the key if the table is malformed."""
    return table_of(path, read_text(path))[0]


def table_of(path: Path, text: str) -> tuple[Table, dict[tuple[Op, Shape], str]]:
    """Parses a table. Also returns where each plan stands in the file, such as "layers[0].rows.16"."""
    document, schemas = parse(path, text), _schemas()
    if (version := validated(path, document, schemas["version"])[VERSION_KEY]) > VERSION:
        raise ValueError(
            f"{path}: {VERSION_KEY} is version {version}, and this release reads up to version {VERSION}: "
            "upgrade lora-ops"
        )
    root = validated(path, document, schemas["table"])
    table, places = Table(root["gpu"], {}, root.get("notes")), dict[tuple[Op, Shape], str]()
    for index, layer in enumerate(root["layers"]):
        has_experts = isinstance(layer, dict) and ("experts" in layer or "top_k" in layer)
        layer = validated(path, layer, schemas["experts" if has_experts else "dense"], f"layers[{index}]")
        for rows, entries in layer["rows"].items():
            place = f"layers[{index}].rows.{rows}"
            for key, plan in _plans(_shape(layer, int(rows)), entries, f"{path}: {place}"):
                if key in places:
                    raise ValueError(f"{path}: {place} is for the same layer and rows as {places[key]}")
                table.plans[key], places[key] = plan, place
    return table, places


def _shape(layer: dict[str, Any], rows: int) -> Shape:
    sizes = layer["inputs"], tuple(layer["widths"]), layer["rank"], layer.get("element_size", 2)
    return Shape(
        rows,
        *sizes,
        layer.get("top_k", 0),
        layer.get("experts", 1),
        quantization=layer.get("quantization", ""),
    )


def _plans(shape: Shape, entries: dict[str, Any], place: str) -> Iterator[tuple[tuple[Op, Shape], Plan]]:
    if shape != (rounded := shape.rounded()):
        raise ValueError(
            f"{place} is not a rounded row count: calls of {shape.rows} rows look under {rounded.rows}"
        )
    if shape.quantization and (others := entries.keys() - {"linear", "moe"}):
        raise ValueError(
            f"{place}.{min(others)} does not depend on the weight: give it in a layer without quantization"
        )
    for gemm_shape in [shape, shape._replace(is_w2=True)] if shape.top_k else [shape]:
        names = {kernel: entry_name(Op.ADD, gemm_shape, kernel) for kernel in _ADD_KERNELS}
        if kernels := {kernel: entries[name] for kernel, name in names.items() if name in entries}:
            yield (Op.ADD, gemm_shape), _plan(Op.ADD, gemm_shape, kernels, place)
        shrink, gemm = (
            entries.get("moe", {}).get(entry_name(Op.ADD, gemm_shape, kernel)) for kernel in MOE_VALUES
        )
        if shrink is not None or gemm is not None:
            yield (Op.MOE, gemm_shape), Plan(ExpertGemm, Config(**shrink or {}), main=Config(**gemm or {}))
    if "linear" in entries:
        yield (Op.LINEAR, shape), _plan(Op.LINEAR, shape, entries["linear"], place)


def _plan(op: Op, shape: Shape, kernels: dict[str, dict[str, int]], place: str) -> Plan:
    """Returns the plan of an entry. The kernels that the entry names select its strategy."""
    shrink, expand = (Config(**kernels.get(kernel, {})) for kernel in ("shrink", "expand"))
    if not (keys := [key for key in _BY_KEY if key in kernels]):
        return Plan(ShrinkThenExpand, shrink, expand)
    key, *others = keys
    if (
        complaint := f"cannot be given together with {others[0]}"
        if others
        else _BY_KEY[key].requirement(shape)
    ):
        raise ValueError(f"{place}.{entry_name(op, shape, key)} {complaint}")
    return Plan(_BY_KEY[key], shrink, expand, Config(**kernels[key]))


def write_table(path: Path, table: Table) -> None:
    """Replaces the file in one step. A table that could not be read back is refused, with nothing written."""
    notes = {} if table.notes is None else {"notes": table.notes}
    text = _format({VERSION_KEY: VERSION, "gpu": table.gpu, **notes, "layers": _layers(table)}, "") + "\n"
    if lost := table.plans.keys() - table_of(path, text)[0].plans.keys():
        raise ValueError(f"{path}: a table has no entry for {lost.pop()}")
    replace_file(path, text.encode())


def _layers(table: Table) -> list[dict[str, Any]]:
    def order(key: tuple[Op, Shape]) -> tuple[Any, ...]:
        op, shape = key
        return shape.top_k, shape._replace(rows=0), shape.rows, op is not Op.ADD

    layers: dict[Shape, dict[str, Any]] = {}
    for op, shape in sorted(table.plans, key=order):
        plan = table.plans[op, shape]
        layer: dict[str, Any] = {
            "inputs": shape.in_features,
            "widths": shape.out_features,
            "rank": shape.rank,
        }
        layer["element_size"] = shape.itemsize
        if shape.quantization:
            layer["quantization"] = shape.quantization
        if shape.top_k:
            layer.update(experts=shape.experts, top_k=shape.top_k)
        layer = layers.setdefault(shape._replace(rows=0), {**layer, "rows": {}})
        entries = layer["rows"].setdefault(str(shape.rows), {})
        kernels = {"shrink": plan.shrink, "expand": plan.expand}
        if plan.strategy.key:
            kernels[plan.strategy.key] = plan.main
        if op is Op.LINEAR:
            entries["linear"] = kernels
        elif op is Op.MOE:
            entries["moe"] = {entry_name(Op.ADD, shape, kernel): kernels[kernel] for kernel in MOE_VALUES}
        else:
            entries.update({entry_name(op, shape, kernel): config for kernel, config in kernels.items()})
    return list(layers.values())


def _format(value: Any, indent: str) -> str:
    """Indented JSON, with the widths and each config on one line."""
    inner = indent + "  "
    if isinstance(value, Config):
        return json.dumps({name: field for name, field in value._asdict().items() if field})
    if isinstance(value, dict):
        lines = [f"{inner}{json.dumps(name)}: {_format(member, inner)}" for name, member in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(inner + _format(element, inner) for element in value) + f"\n{indent}]"
    return json.dumps(value)
