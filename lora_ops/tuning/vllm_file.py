"""vLLM's tuned tables: a file for each kernel, nested by slots, slices, rows and the GEMM's sizes."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, StrictInt, TypeAdapter

from fake_impls import checks
from lora_ops.core.arithmetic import cdiv
from lora_ops.core.configs import Config
from lora_ops.core.shapes import Call, Op
from lora_ops.tuning.documents import numbered, parse, read_text, validated

# What follows the GPU's name in a file's.
KINDS = [
    "SHRINK",
    "EXPAND_TRUE",
    "EXPAND_FALSE",
    *(f"FUSED_MOE_LORA_{layer}_{kernel}" for layer in ("W13", "W2") for kernel in ("SHRINK", "EXPAND")),
]

_FIELDS = {
    **{name: name for name in checks.TUNING_VALUES},
    **{f"block_{axis}": f"block_size_{axis}" for axis in "mnk"},
    "split_k": "split",
}
_DENSE_LEVELS = 5
_SLICES_LEVEL = 1
# vLLM adds the parts of K atomically. Ours are partials, and every block of expand reads them all.
_MOST_SPLIT = 8

_LEVEL = TypeAdapter(numbered(Annotated[dict[str, Any], Field(min_length=1)]))
_VALUE: TypeAdapter[int | None] = TypeAdapter(Annotated[StrictInt, Field(ge=0)] | None)


class _Leaf(NamedTuple):
    config: Config
    key: str


class VllmTable(NamedTuple):
    path: Path
    levels: dict[int, Any]  # nested likewise, down to leaves

    def find(self, call: Call, kernel: str) -> tuple[Config, str] | None:
        """Returns the nearest config to the call, and its key. Only the number of slices must match."""
        level: Any = self.levels
        for depth, size in enumerate(_sizes(call, kernel)):
            if isinstance(level, _Leaf):
                break
            if not level or (depth == _SLICES_LEVEL and size not in level):
                return None
            distances = {key: abs(key - size) for key in level}
            level = level[min(distances, key=distances.__getitem__)]
        config, key = level
        steps = max(1, cdiv(call.shape.in_features, config.block_size_k or 16))
        return config._replace(split=min(config.split, steps) if kernel == "shrink" else 0), key


def kind_of(call: Call, kernel: str) -> str:
    """Names the kind of vLLM's file that has the config of a call's shrink or expand."""
    if call.shape.top_k:
        return f"FUSED_MOE_LORA_{'W2' if call.shape.is_w2 else 'W13'}_{kernel.upper()}"
    if kernel == "shrink":
        return "SHRINK"
    return "EXPAND_FALSE" if call.op in (Op.EXPAND_WRITE, Op.WRITE) else "EXPAND_TRUE"


def _sizes(call: Call, kernel: str) -> tuple[int, ...]:
    """Lists the keys that vLLM would look up, level by level. One that this op cannot know is 0."""
    shape = call.shape
    slices, widest = len(shape.out_features), max(shape.out_features)
    if shape.top_k:
        hidden, intermediate = (widest, shape.in_features) if shape.is_w2 else (shape.in_features, widest)
        return call.num_slots, slices, shape.rows, shape.rank, hidden, intermediate
    k, n = (shape.in_features, shape.rank) if kernel == "shrink" else (shape.rank, widest)
    # Its dense kernels count "no adapter" as a slot.
    return call.num_slots + 1, slices, shape.rows, k, n


def read_vllm_table(path: Path, kind: str) -> VllmTable:
    def level(members: dict[str, Any], keys: tuple[str, ...]) -> Any:
        # With experts, a last level for the intermediate size is optional.
        is_optional = len(keys) == _DENSE_LEVELS and kind.startswith("FUSED_MOE")
        if len(keys) < _DENSE_LEVELS or (is_optional and next(iter(members)).isdigit()):
            names = validated(path, members, _LEVEL, ".".join(keys))
            return {int(name): level(members[name], (*keys, name)) for name in names}
        return _Leaf(_config(path, members, ".".join(keys)), ".".join(keys))

    return VllmTable(path, level(parse(path, read_text(path)), ()))


def _config(path: Path, members: dict[str, Any], key: str) -> Config:
    """Translates one of vLLM's configs, ignoring options that we lack, such as num_ctas and max_nreg."""
    given = {}
    for name, member in members.items():
        if not (field := _FIELDS.get(name.lower())):
            continue
        value = validated(path, member, _VALUE, f"{key}.{name}")
        allowed = range(1, _MOST_SPLIT + 1) if field == "split" else checks.TUNING_VALUES[field]
        if field in given or name in getattr(members, "repeated", ()):
            raise ValueError(f"{path}: {key}.{name} is given twice")
        if value is not None and not isinstance(allowed, range) and value.bit_count() != 1:
            raise ValueError(f"{path}: {key}.{name} must be a power of two, got {value}")
        given[field] = 0 if value is None else max(allowed[0], min(allowed[-1], value))
    if not given:
        raise ValueError(f"{path}: {key} must be a config, with keys such as block_m or BLOCK_SIZE_M")
    return Config(**given)
