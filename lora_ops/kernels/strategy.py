"""A strategy is one way to serve a call: which launches, under which configs.

To add a kernel, subclass `Strategy` in the kernel's file, and list the class in strategies.py. The lookup,
the tables, the tuner and `explain` know strategies only through this interface.
"""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

from lora_ops.core.configs import CONFIG_VALUES, Config
from lora_ops.core.operands import Operands
from lora_ops.core.shapes import Op, Shape
from lora_ops.core.target import Target
from lora_ops.kernels.backward.partials import prepare_sum
from lora_ops.kernels.gemm.dequantize import prepare_dequantize
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora import heuristics
from lora_ops.torch_backend.forward import base_gemm

# For some fields of a config, the values that each may take.
Values = dict[str, Sequence[int]]
# Between one multiple of so many rows and the next, the hooks that take an exact T change at most once.
BAND = 32


class Plan(NamedTuple):
    """A strategy and its configs.

    Any strategy may launch the shrink and expand kernels beside its main one.
    """

    strategy: "type[Strategy]"
    shrink: Config = Config()
    expand: Config = Config()
    main: Config = Config()  # of the strategy's main kernel, if that is neither of those


class Strategy:
    """Used as a class, with no instances. Shapes are rounded unless a method says otherwise."""

    # Its main kernel's name in tables and in `explain`, which never changes. Empty if it has none.
    key: ClassVar[str] = ""
    # What a table may give for that kernel.
    values: ClassVar[Values] = CONFIG_VALUES
    # Such a strategy serves only `linear`. The others leave its base GEMM to PyTorch.
    has_base_gemm: ClassVar[bool] = False

    @classmethod
    def requirement(cls, shape: Shape) -> str | None:
        """Says what a layer lacks to be served on any GPU, as in "needs a rank of at most 128"."""
        return None

    @classmethod
    def applies(cls, op: Op, shape: Shape, target: Target) -> bool:
        """Tells whether the strategy can serve such calls on this GPU."""
        return cls.requirement(shape) is None

    @classmethod
    def accepts(cls, operands: Operands) -> bool:
        """Tells whether it can serve these very tensors, with their strides and alignments."""
        return True

    @classmethod
    def is_default(cls, shape: Shape, target: Target) -> bool:
        """Tells whether it should serve where no table speaks. The first in the list that says so does."""
        return True

    @classmethod
    def gives_way(cls, shape: Shape, target: Target) -> bool:
        """Tells whether it loses at this exact T, though it may win at others that round alike."""
        return False

    @classmethod
    def takes_over(cls, shape: Shape, target: Target) -> bool:
        """Tells whether it is the default at this exact T, though not at the rounded one."""
        return False

    @classmethod
    def fitted(cls, plan: Plan, shape: Shape, target: Target) -> Plan:
        """Adapts a completed plan to this exact T."""
        return plan

    @classmethod
    def default_config(cls, shape: Shape, target: Target) -> Config:
        """Returns the heuristics' config of the main kernel."""
        return Config()

    @classmethod
    def completed(cls, given: Plan, shape: Shape, target: Target) -> Plan:
        """Fills in the fields that a plan leaves open, to suit those that it gives."""
        return Plan(
            cls,
            heuristics.shrink(shape, target, given.shrink),
            heuristics.expand(shape, target, given.expand),
            given.main.over(cls.default_config(shape, target)),
        )

    @classmethod
    def is_worth_trying(cls, op: Op, shape: Shape) -> bool:
        """Tells the tuner whether to time it on a shape to which it applies."""
        return True

    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        """Lists the values that the tuner tries for each kernel, under that kernel's field of `Plan`."""
        raise NotImplementedError

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        """Names its kernels and their configs for `explain`, in the order of their launches."""
        raise NotImplementedError

    @classmethod
    def prepare(cls, builder: LauncherBuilder, plan: Plan, operands: Operands) -> Tensor | None:
        """Adds a call's allocations and launches to its launcher. The tensors are placeholders.

        Returns hidden as partials, [split, S, rows, R], from a shrink or where it is kept.
        """
        raise NotImplementedError


def prepare_plan(builder: LauncherBuilder, plan: Plan, operands: Operands) -> Tensor | None:
    """Adds a whole call to its launcher: the plan's launches, and PyTorch's GEMM if it has none.

    Returns hidden, [S, rows, R], from a shrink or where it is kept.
    """
    if operands.op is Op.LINEAR and not plan.strategy.has_base_gemm:
        weight = prepare_dequantize(builder, operands.weight, operands.x.dtype)
        builder.call(base_gemm, operands.y, operands.x, weight, operands.bias)
    hidden = plan.strategy.prepare(builder, plan, operands)
    if hidden is None or not (operands.op is Op.SHRINK or operands.keeps_hidden):
        return None
    if hidden is operands.hidden:
        return hidden
    if len(hidden) == 1:
        return hidden[0]
    if operands.keeps_hidden:
        return prepare_sum(builder, hidden, builder.empty(operands.x, hidden.shape[1:]))
    return builder.sum(hidden, 0, operands.hidden)
