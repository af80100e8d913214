"""The description of a call from which its strategy and configs are chosen."""

import enum
from typing import NamedTuple


class Shape(NamedTuple):
    """A layer and a batch size. The number of slots is left out, so that it cannot change a sum's order."""

    rows: int  # T
    in_features: int  # K; 0 for expand alone
    out_features: tuple[int, ...]  # N_s; zeros for shrink alone
    rank: int
    itemsize: int  # of x and the adapters
    top_k: int = 0  # 0 for a dense layer
    experts: int = 1
    is_w2: bool = False  # x has a row for each pair. Expand alone cannot see x, and takes one slice for w2
    quantization: str = ""  # the name of the base weight's format

    def rounded(self) -> "Shape":
        """Rounds T up to a power of two, since the heuristics and the tables know no other sizes."""
        return self._replace(rows=max(1 if self.top_k else 16, 1 << (self.rows - 1).bit_length()))


class Op(enum.Enum):
    """What a call computes."""

    SHRINK = enum.auto()
    EXPAND = enum.auto()
    EXPAND_WRITE = enum.auto()  # expand with add_inputs=False
    ADD = enum.auto()  # add_lora and fused_moe_lora
    WRITE = enum.auto()  # shrink and expand, overwriting y
    LINEAR = enum.auto()
    MOE = enum.auto()  # one of `moe`'s two GEMMs, with its adapters

    @property
    def kernels(self) -> tuple[str, ...]:
        """The stages that the op has: "shrink", "expand" or both."""
        if self is Op.SHRINK:
            return ("shrink",)
        return ("expand",) if self in (Op.EXPAND, Op.EXPAND_WRITE) else ("shrink", "expand")

    @property
    def adds(self) -> bool:
        """Whether the op's expand adds onto y, rather than overwriting it."""
        return self is not Op.EXPAND_WRITE and self is not Op.WRITE


class Call(NamedTuple):
    """An op on a layer. Only vLLM's tables go by the number of slots."""

    op: Op
    shape: Shape
    num_slots: int
