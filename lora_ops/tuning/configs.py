"""What a choice of tiles is made from, and what it consists of."""

import enum
from typing import NamedTuple

# Shrink lays the slices of A side by side in runs of this many ranks, and both kernels mask by whole
# runs. Eight 16-bit values are one 16-byte load.
RANK_RUN = 8
# A chain holds all of a slice's ranks in registers.
MOST_CHAINED_RANK = 128


class Target(NamedTuple):
    """A GPU, as far as the choice depends on it."""

    multiprocessors: int
    shared_memory: int  # bytes for one program
    has_tma: bool
    has_dependent_launch: bool
    name: str = ""  # as PyTorch gives it, such as "NVIDIA H200"
    architecture: str = ""  # such as "sm90" or "gfx942"


class Shape(NamedTuple):
    """A layer and a batch size. The number of slots is left out, so that it cannot change a sum's order."""

    rows: int  # T
    inputs: int  # K; 0 for expand alone
    widths: tuple[int, ...]  # N_s; zeros for shrink alone
    rank: int
    itemsize: int
    top_k: int = 0  # 0 for a dense layer
    experts: int = 1
    is_w2: bool = False  # x has a row for each pair. Expand alone cannot see x, and takes one slice for w2

    def rounded(self) -> "Shape":
        """With T rounded up to a power of two. The rules and the tables know no other sizes."""
        return self._replace(rows=max(1 if self.top_k else 16, 1 << (self.rows - 1).bit_length()))


class Op(enum.Enum):
    SHRINK = enum.auto()
    EXPAND = enum.auto()
    EXPAND_WRITE = enum.auto()  # expand with add_inputs=False
    ADD = enum.auto()  # add_lora, fused_moe_lora, and a linear that cannot or should not run our base product
    WRITE = enum.auto()  # fused_moe_lora with add_inputs=False
    LINEAR = enum.auto()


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
    split: int = 0  # parts of K that are summed apart, each into a float32 plane; for a chain, parts of N
    programs: int = 0  # beyond this many, programs take several tiles rather than more being launched
    registers: int = 0  # for expand and a chain, the most that a thread may use; 0 leaves it to the compiler


class Method(enum.Enum):
    """The launches of an op that both shrinks and expands."""

    PLAIN = enum.auto()  # shrink, then expand; in `linear`, after the BLAS library's product
    CHAINED = enum.auto()  # one launch does both; likewise
    PROJECTED = enum.auto()  # `linear` only: our own base product with shrink in its launch, then expand


class Plan(NamedTuple):
    """A chain keeps tiles for the plain launches too, which serve when y overlaps x."""

    method: Method
    shrink: Config
    expand: Config
    joint: Config = Config()  # the chain's tiles, or the base product's, whose warps its launch takes
