"""Finds a GPU's tables in a folder, and their entries for a call."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lora_ops.core.configs import Config
from lora_ops.core.shapes import Call, Op, Shape
from lora_ops.core.target import Target
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning import vllm_file
from lora_ops.tuning.documents import read_text
from lora_ops.tuning.table_file import (
    MOE_VALUES,
    VALUES,
    VERSION_KEY,
    entry_name,
    file_name,
    misnamed,
    table_of,
)


class Source(NamedTuple):
    """Where one kernel's config comes from."""

    kind: str  # "scalars", "folder", "shipped" or "rules"
    path: Path | None = None  # of the table; under "scalars", the one that gave the other fields
    key: str = ""


class Entry(NamedTuple):
    """What a table says about a call. Fields of 0 are left open."""

    op: Op  # ADD, LINEAR or MOE
    plan: Plan
    sources: dict[str, Source]  # by kernel


class Folder:
    """The tables of one folder that are for one GPU. Those for the device precede its architecture's."""

    def __init__(self, folder: Path, target: Target, kind: str) -> None:
        self._kind = kind
        self._entries: dict[tuple[Op, Shape], Entry] = {}
        self._vllm_tables: dict[str, vllm_file.VllmTable] = {}
        gpus = [_spelling(gpu) for gpu in (target.name, target.architecture) if gpu]
        vllm_kinds = {_spelling(f"{target.name}_{name}"): name for name in vllm_file.KINDS if target.name}
        tables = []
        # The file that `lora-ops tune` writes comes first, so that a copy left beside it cannot shadow it.
        for path in sorted(folder.iterdir(), key=lambda path: (_spelling(path.stem) not in gpus, path.name)):
            if path.suffix.lower() != ".json" or path.name.startswith(".") or not path.is_file():
                continue
            if vllm_kind := vllm_kinds.get(_spelling(path.stem)):
                self._vllm_tables[vllm_kind] = vllm_file.read_vllm_table(path, vllm_kind)
            elif (text := _text_if_for(gpus, path)) is not None:
                tables.append((path, *table_of(path, text)))
        for gpu in gpus:
            for path, table, places in tables:
                if _spelling(table.gpu) == gpu:
                    for (op, shape), plan in table.plans.items():
                        self._add(op, shape, plan, Source(kind, path, places[op, shape]))

    def _add(self, op: Op, shape: Shape, plan: Plan, place: Source) -> None:
        sources = {
            kernel: place._replace(key=f"{place.key}.{entry_name(op, shape, kernel)}")
            for kernel in VALUES | MOE_VALUES
        }
        entry = Entry(op, plan, sources)
        self._entries.setdefault((op, shape), entry)
        if op is Op.ADD and any(plan.shrink):
            self._entries.setdefault(
                (Op.SHRINK, shape._replace(out_features=(0,) * len(shape.out_features))), entry
            )
        if op is Op.ADD and any(plan.expand):
            self._entries.setdefault((Op.EXPAND, shape._replace(in_features=0)), entry)

    def entries(self, call: Call) -> Iterator[Entry]:
        """Yields the entries that could serve the call, best first."""
        shape = call.shape.rounded()
        if call.op is Op.MOE:
            yield from filter(None, [self._entries.get((Op.MOE, shape))])
            return
        if call.op is Op.SHRINK:
            keys = [(Op.SHRINK, shape)]
        elif call.op in (Op.EXPAND, Op.EXPAND_WRITE):
            # Expand alone only guesses whether it is w2's.
            keys = [(Op.EXPAND, shape), (Op.EXPAND, shape._replace(is_w2=not shape.is_w2))]
        elif call.op is Op.LINEAR:
            keys = [(Op.LINEAR, shape), (Op.ADD, shape._replace(quantization=""))]
        else:
            keys = [(Op.ADD, shape)]
        yield from (self._entries[key] for key in keys if key in self._entries)
        for kernel in call.op.kernels:
            table = self._vllm_tables.get(vllm_file.kind_of(call, kernel))
            if table and (found := table.find(call, kernel)):
                config, key = found
                shrink, expand = (config, Config()) if kernel == "shrink" else (Config(), config)
                source = Source(self._kind, table.path, key)
                yield Entry(Op.ADD, Plan(ShrinkThenExpand, shrink, expand), {kernel: source})


def _spelling(gpu: str) -> str:
    """Returns a form of a GPU's name that ignores case and punctuation."""
    return file_name(gpu).lower()


def _text_if_for(gpus: list[str], path: Path) -> str | None:
    """Returns the file's text if it is a table for one of `gpus`.

    It searches the text without parsing it, so that a broken file is an error only on the GPU that it is for.
    """
    is_named_after_gpu = _spelling(path.stem) in gpus
    try:
        text = read_text(path)
    except PermissionError:
        if is_named_after_gpu:
            raise
        return None
    if f'"{VERSION_KEY}"' not in text and not is_named_after_gpu:
        return None
    named = re.findall(r'"gpu"\s*:\s*"([^"\\]+)"', text)
    if named and not any(_spelling(gpu) in gpus for gpu in named):
        if is_named_after_gpu:
            raise misnamed(path, named[0])
        return None
    return text
