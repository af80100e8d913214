"""What a choice of tiles is made from, and what it consists of."""

import enum
from typing import NamedTuple

# Shrink lays the slices of A side by side in runs of this many ranks, and both kernels mask by whole
# runs. Eight 16-bit values are one 16-byte load.
RANK_RUN = 8


class Target(NamedTuple):
    """A GPU, as far as the choice depends on it."""

    multiprocessors: int
    shared_memory: int  # bytes for one program
    has_tma: bool
    has_dependent_launch: bool


class Shape(NamedTuple):
    """A call. The number of slots is left out, so that it cannot change the order of a sum."""

    rows: int  # T, rounded up to a power of two, 16 at least: tiles change, and compile, only there
    inputs: int
    widths: tuple[int, ...]
    rank: int
    itemsize: int


class Tiles(NamedTuple):
    """One kernel's launch. The first six fields are the ops' tuning scalars; 0 is "not chosen"."""

    block_size_m: int = 0
    block_size_n: int = 0
    block_size_k: int = 0
    group_size_m: int = 0
    num_warps: int = 0
    num_stages: int = 0
    split: int = 0  # parts of K that are summed apart, each into a float32 plane
    programs: int = 0  # beyond this many, programs take several tiles rather than more being launched


class Method(enum.Enum):
    """How `linear` brings the base product and the adapters together."""

    FUSED = enum.auto()  # our own base product, with shrink in the same launch; then expand
    ADD_AFTER = enum.auto()  # the BLAS library's product; then shrink, and expand adds
    DELTA_FIRST = enum.auto()  # shrink, and expand writes; then the BLAS library adds its product


class Plan(NamedTuple):
    method: Method
    shrink: Tiles
    expand: Tiles
    base: Tiles = Tiles()  # for Method.FUSED, whose launch takes its number of warps from here
