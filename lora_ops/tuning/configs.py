"""What a kernel's config consists of, and what it is chosen from."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from fake_impls import checks

FOLDER_VARIABLE = "LORA_OPS_TUNED_CONFIG_FOLDER"

# Shrink lays the slices of A side by side in runs of this many ranks, and both kernels mask by whole
# runs. Eight 16-bit values are one 16-byte load.
RANK_RUN = 8

# An FP8 weight with one scale or one for each output, and one with a scale for each block.
QUANTIZATIONS = ("fp8", "fp8_block")


class Target(NamedTuple):
    """A GPU, as far as the choice depends on it."""

    multiprocessors: int
    shared_memory: int  # bytes for one program
    has_tma: bool
    has_dependent_launch: bool
    name: str = ""  # as PyTorch gives it, such as "NVIDIA H200"
    architecture: str = ""  # such as "sm90" or "gfx942"
    has_wgmma: bool = False  # Hopper's MMA, for which the Gluon kernels are written


class Shape(NamedTuple):
    """A layer and a batch size. The number of slots is left out, so that it cannot change a sum's order."""

    rows: int  # T
    in_features: int  # K; 0 for expand alone
    out_features: tuple[int, ...]  # N_s; zeros for shrink alone
    rank: int
    itemsize: int
    top_k: int = 0  # 0 for a dense layer
    experts: int = 1
    is_w2: bool = False  # x has a row for each pair. Expand alone cannot see x, and takes one slice for w2
    quantization: str = ""  # of `linear`'s weight: none, or one of QUANTIZATIONS

    def rounded(self) -> "Shape":
        """With T rounded up to a power of two. The heuristics and the tables know no other sizes."""
        return self._replace(rows=max(1 if self.top_k else 16, 1 << (self.rows - 1).bit_length()))


class Op(enum.Enum):
    SHRINK = enum.auto()
    EXPAND = enum.auto()
    EXPAND_WRITE = enum.auto()  # expand with add_inputs=False
    ADD = enum.auto()  # add_lora and fused_moe_lora
    WRITE = enum.auto()  # fused_moe_lora with add_inputs=False
    LINEAR = enum.auto()
    MOE = enum.auto()  # one of `moe`'s two GEMMs, with its adapters

    @property
    def kernels(self) -> tuple[str, ...]:
        """Which of the two stages it has."""
        if self is Op.SHRINK:
            return ("shrink",)
        return ("expand",) if self in (Op.EXPAND, Op.EXPAND_WRITE) else ("shrink", "expand")

    @property
    def adds(self) -> bool:
        """Whether its expand adds onto y, rather than overwriting it."""
        return self is not Op.EXPAND_WRITE and self is not Op.WRITE


class Call(NamedTuple):
    op: Op
    shape: Shape
    num_slots: int


class Config(NamedTuple):
    """One kernel's launch. The first six fields are the ops' tuning scalars; 0 is "not chosen"."""

    block_size_m: int = 0
    block_size_n: int = 0
    block_size_k: int = 0
    group_size_m: int = 0
    num_warps: int = 0
    num_stages: int = 0
    split: int = 0  # split-K partials; in the fused shrink-expand, parts of N
    programs: int = 0  # beyond this many, programs take several tiles rather than more being launched
    registers: int = 0  # the most that a thread may use; 0 leaves it to the compiler

    def over(self, others: "Config") -> "Config":
        """With its open fields from `others`. A limit on registers suits only the config it came with."""
        if not any(self):
            return others
        merged = Config(*(own or other for own, other in zip(self, others, strict=True)))
        return merged._replace(registers=self.registers)


# What a table may give for each field, besides 0.
CONFIG_VALUES: dict[str, Sequence[int]] = {
    **checks.TUNING_VALUES,
    "num_stages": range(1, 17),
    "split": range(1, 65),
    "programs": range(1, (1 << 20) + 1),
    "registers": range(24, 256),
}
