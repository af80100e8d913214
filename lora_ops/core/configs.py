"""A kernel's config: its block sizes, warps and stages."""

from collections.abc import Sequence
from typing import NamedTuple

from fake_impls import checks

# Shrink lays the slices of A side by side in runs of this many ranks, and both kernels mask by whole
# runs. Eight 16-bit values are one 16-byte load.
RANK_RUN = 8


class Config(NamedTuple):
    """The settings of one kernel's launch. The first six are the ops' tuning scalars; 0 is "not chosen"."""

    block_size_m: int = 0
    block_size_n: int = 0
    block_size_k: int = 0
    group_size_m: int = 0
    num_warps: int = 0
    num_stages: int = 0
    split: int = 0  # split-K partials; in the fused shrink-expand, parts of N
    programs: int = 0  # beyond this many, programs take several tiles rather than more being launched
    registers: int = 0  # the most that a thread may use; 0 leaves it to the compiler

    def over(self, defaults: "Config") -> "Config":
        """Fills the fields that are not chosen from `defaults`.

        A limit on registers suits only the config that it came with, so it is never mixed into another.
        """
        if not any(self):
            return defaults
        merged = Config(*(chosen or default for chosen, default in zip(self, defaults, strict=True)))
        return merged._replace(registers=self.registers)


# What a table may give for each field, besides 0.
CONFIG_VALUES: dict[str, Sequence[int]] = {
    **checks.TUNING_VALUES,
    "num_stages": range(1, 17),
    "split": range(1, 65),
    "programs": range(1, (1 << 20) + 1),
    "registers": range(24, 256),
}
