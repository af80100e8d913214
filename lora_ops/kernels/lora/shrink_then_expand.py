"""The strategy that serves every call: a launch of shrink, a launch of expand, or one after the other."""

import torch
from torch import Tensor

from lora_ops.core.configs import Config
from lora_ops.core.operands import Operands
from lora_ops.core.shapes import Shape
from lora_ops.core.target import Target
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.lora import spaces
from lora_ops.kernels.lora.expand import prepare_expand
from lora_ops.kernels.lora.shrink import new_hidden, prepare_shrink
from lora_ops.kernels.strategy import Plan, Strategy, Values


class ShrinkThenExpand(Strategy):
    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        return {"shrink": spaces.shrink(shape, target), "expand": spaces.expand(shape, target)}

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        return {"shrink": plan.shrink, "expand": plan.expand}

    @classmethod
    def prepare(cls, builder: LauncherBuilder, plan: Plan, operands: Operands) -> Tensor | None:
        op, batch, a, b, x, y, hidden, *_ = operands
        if not b:
            if hidden is None or plan.shrink.split > 1:
                hidden = builder.empty(
                    x, (plan.shrink.split, len(a), batch.rows, a[0].shape[-2]), torch.float32
                )
            prepare_shrink(builder, hidden, x, a, batch, plan.shrink, is_result=True)
        elif not a:
            prepare_expand(builder, y, builder.contiguous(hidden)[None], b, batch, plan.expand, op.adds)
        else:
            hidden = new_hidden(builder, x, a, batch, plan.shrink, operands.zeroes_hidden)
            cls.prepare_first_half(builder, plan, operands, hidden)
            cls.prepare_second_half(builder, plan, operands, hidden)
        return hidden

    @classmethod
    def prepare_first_half(
        cls, builder: LauncherBuilder, plan: Plan, operands: Operands, hidden: Tensor
    ) -> None:
        """Adds the shrink of a call that has both stages. `hidden` is from `new_hidden`."""
        pdl = builder.target.has_dependent_launch
        prepare_shrink(builder, hidden, operands.x, operands.a, operands.batch, plan.shrink, pdl)

    @classmethod
    def prepare_second_half(
        cls, builder: LauncherBuilder, plan: Plan, operands: Operands, hidden: Tensor
    ) -> None:
        """Adds the expand of a call that has both stages."""
        op, batch, _, b, _, y, *_ = operands
        prepare_expand(
            builder, y, hidden, b, batch, plan.expand, op.adds, builder.target.has_dependent_launch
        )
