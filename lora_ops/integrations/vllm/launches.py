"""Runs the Triton kernels on the first T rows of a longer routing. Arguments are checked, and not empty.

vLLM prepares a batch before it knows to what size the batch is padded, and its graphs hold addresses. So
one routing, of the most rows that a batch can have, serves every T. Rows with no adapter sort last and in
order. If all rows from T on are such, the routing's first T places and its first tiles are therefore
those of a routing of T rows, and only its tables start elsewhere. The kernels mask what lies past T.
That goes for places as for rows, so an adapter on a row from T on would push earlier rows out of reach.
"""

import torch
from torch import Tensor

from fake_impls import checks, layout
from lora_ops.kernels import plans
from lora_ops.kernels.calls import call_of
from lora_ops.kernels.expand import launch_expand
from lora_ops.kernels.running import run_planned
from lora_ops.kernels.shrink import launch_shrink
from lora_ops.ops.batch import Batch, batch_of
from lora_ops.ops.views import as_rows, writable_rows
from lora_ops.tuning.configs import Op, Plan


class _LeadingRows(Batch):
    __slots__ = ()

    def table(self, height: int) -> tuple[int, int]:
        routed = (len(self.routing) - layout.length(0, self.num_slots)) // layout.ROW_WORDS
        start, _ = layout.table(routed, self.num_slots, height, has_experts=False)
        return start, super().table(height)[1]


def _batch(routing: Tensor, rows: int, factors: list[Tensor], scaling: Tensor | None = None) -> Batch:
    return _LeadingRows(*batch_of(routing, factors, scaling, None)._replace(rows=rows))


def shrink(hidden: Tensor, x: Tensor, a: list[Tensor], routing: Tensor, scaling: Tensor | None) -> None:
    """One launch where K is not split, and otherwise a second that sums the planes into `hidden`."""
    x, batch = as_rows(x), _batch(routing, checks.rows_of(x), a, scaling)
    is_direct = hidden.dtype == torch.float32 and hidden.is_contiguous()

    def run(plan: Plan, _: bool) -> None:
        is_whole = is_direct and plan.shrink.split == 1
        out = hidden if is_whole else None
        planes = launch_shrink(x, a, batch, plan.shrink, pdl=False, standalone=True, out=out)
        if not is_direct:
            hidden.copy_(planes.sum(0))
        elif not is_whole:
            torch.sum(planes, 0, out=hidden)

    run_planned(run, call_of(Op.SHRINK, batch, x, a, []), x)


def expand(y: Tensor, hidden: Tensor, b: list[Tensor], routing: Tensor, offset: int) -> None:
    batch, planes = _batch(routing, hidden.shape[1], b), hidden.contiguous()[None]
    call = call_of(Op.EXPAND, batch, None, [], b)
    with writable_rows(y, offset, sum(call.shape.widths)) as matrix:
        run_planned(
            lambda plan, _: launch_expand(matrix, planes, b, batch, plan.expand, pdl=False, add=True),
            call, y,
        )  # fmt: skip


def add_lora(
    y: Tensor, x: Tensor, a: list[Tensor], b: list[Tensor], routing: Tensor, scaling: Tensor | None, add: bool
) -> None:
    x, batch = as_rows(x), _batch(routing, checks.rows_of(x), a, scaling)
    call = call_of(Op.ADD if add else Op.WRITE, batch, x, a, b)
    with writable_rows(y, 0, sum(call.shape.widths)) as matrix:
        run_planned(lambda plan, pdl: plans.run_add(plan, matrix, x, a, b, batch, pdl, add), call, x)
