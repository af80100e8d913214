"""The strategy that serves every call: a launch of shrink, a launch of expand, or one after the other."""

import torch
from torch import Tensor

from lora_ops.kernels.expand import launch_expand
from lora_ops.kernels.shrink import launch_shrink, new_hidden
from lora_ops.kernels.strategy import Plan, Strategy, Values
from lora_ops.ops.operands import Operands
from lora_ops.tuning import spaces
from lora_ops.tuning.configs import Config, Shape, Target


class ShrinkThenExpand(Strategy):
    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        return {"shrink": spaces.shrink(shape, target), "expand": spaces.expand(shape, target)}

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        return {"shrink": plan.shrink, "expand": plan.expand}

    @classmethod
    def launch(cls, plan: Plan, operands: Operands, target: Target) -> Tensor | None:
        op, batch, a, b, x, y, hidden, *_ = operands
        if y is None:
            if hidden is None or plan.shrink.split > 1:
                shape = plan.shrink.split, len(a), batch.rows, a[0].shape[-2]
                hidden = x.new_empty(shape, dtype=torch.float32)
            launch_shrink(hidden, x, a, batch, plan.shrink, is_result=True)
        elif x is None:
            launch_expand(y, hidden.contiguous()[None], b, batch, plan.expand, op.adds)
        else:
            pdl = target.has_dependent_launch
            hidden = new_hidden(x, a, batch, plan.shrink, operands.keeps_hidden)
            launch_shrink(hidden, x, a, batch, plan.shrink, pdl)
            launch_expand(y, hidden, b, batch, plan.expand, op.adds, pdl)
        return hidden
