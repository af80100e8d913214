"""A strategy is one way to serve a call: which launches, under which configs.

To add a kernel, subclass `Strategy` in the kernel's file, and list the class in strategies.py. The lookup,
the tables, the tuner and `explain` know strategies only through this interface.
"""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

from lora_ops.ops.operands import Operands
from lora_ops.tuning import heuristics
from lora_ops.tuning.configs import CONFIG_VALUES, Config, Op, Shape, Target

# For some fields of a config, the values that each may take.
Values = dict[str, Sequence[int]]
# Between one multiple of so many rows and the next, `gives_way` changes its answer at most once.
BAND = 128


class Plan(NamedTuple):
    """A strategy and its configs. Any strategy may launch the shrink and expand kernels beside its own."""

    strategy: "type[Strategy]"
    shrink: Config = Config()
    expand: Config = Config()
    own: Config = Config()  # of the strategy's own kernel


class Strategy:
    """Used as a class, with no instances. Shapes are rounded unless a method says otherwise."""

    # Its own kernel's name in tables and in `explain`, which never changes. Empty if it has none.
    key: ClassVar[str] = ""
    # What a table may give for that kernel.
    values: ClassVar[Values] = CONFIG_VALUES
    # Such a strategy serves only `linear`. The others leave its base GEMM to PyTorch.
    has_base_gemm: ClassVar[bool] = False
    # The first version of the table format that may name it.
    table_version: ClassVar[int] = 1

    @classmethod
    def requirement(cls, shape: Shape) -> str | None:
        """What a layer lacks to be served on any GPU, as in "needs a rank of at most 128"."""
        return None

    @classmethod
    def applies(cls, op: Op, shape: Shape, target: Target) -> bool:
        """Whether it can serve such calls."""
        return cls.requirement(shape) is None

    @classmethod
    def accepts(cls, operands: Operands) -> bool:
        """Whether it can serve these very tensors, with their strides and addresses."""
        return True

    @classmethod
    def is_default(cls, shape: Shape, target: Target) -> bool:
        """Whether it should serve where no table speaks. The first in the list that says so does."""
        return True

    @classmethod
    def gives_way(cls, shape: Shape, target: Target) -> bool:
        """Whether it loses at this exact T, though it may win at others that round alike."""
        return False

    @classmethod
    def default_config(cls, shape: Shape, target: Target) -> Config:
        return Config()

    @classmethod
    def completed(cls, given: Plan, shape: Shape, target: Target) -> Plan:
        """The plan with its open fields filled in, to suit those that are given."""
        return Plan(
            cls,
            heuristics.shrink(shape, target, given.shrink),
            heuristics.expand(shape, target, given.expand),
            given.own.over(cls.default_config(shape, target)),
        )

    @classmethod
    def is_worth_trying(cls, op: Op, shape: Shape) -> bool:
        """For the tuner, where it applies."""
        return True

    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        """By the field of `Plan`, for each kernel that it launches."""
        raise NotImplementedError

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        """What `explain` lists, in order."""
        raise NotImplementedError

    @classmethod
    def launch(cls, plan: Plan, operands: Operands, target: Target) -> Tensor | None:
        """Returns hidden as partials, [split, S, rows, R], from a shrink or where it is kept.

        Only its last kernel may write to anything that the caller holds, so that another plan can be tried
        if a kernel does not fit the GPU.
        """
        raise NotImplementedError
