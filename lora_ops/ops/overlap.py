"""`with_lora` while a CUDA graph is captured, where a second stream costs no host time at a replay."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from fake_impls import checks, dense
from lora_ops import _compat
from lora_ops.ops import back_ends
from lora_ops.ops.autocast import autocast_dtype
from lora_ops.ops.operands import Operands, batch_of
from lora_ops.ops.views import as_rows, writable_rows
from lora_ops.tuning.configs import Op

# With more, the base GEMM fills the GPU, and the shrink would only displace it.
MOST_ROWS = 256


def is_possible(x: Tensor) -> bool:
    """It goes past the dispatcher, so nothing may be tracing or recording gradients."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cuda
        and torch.cuda.is_current_stream_capturing()
        and not (torch.is_grad_enabled() or autocast_dtype(x.device) or _compat.is_in_dispatch_mode())
        and 0 < checks.rows_of(x) <= MOST_ROWS
    )


def with_lora(
    base: Callable[[], Tensor],
    x: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    routing: Tensor,
    scaling: Tensor | None,
    ranks: Tensor | None,
) -> Tensor:
    """`base` returns y, and has checked its shape."""
    checks.slots_of_b(b)
    y = x.new_empty((*x.shape[:-1], sum(matrix.shape[-2] for matrix in b)))
    dense.add_lora(y, x, list(a), list(b), routing, scaling, ranks)
    if not y.numel():
        return base()
    operands = Operands(
        Op.ADD, batch_of(routing, checks.rows_of(x), a, scaling, ranks), a, b, as_rows(x), as_rows(y)
    )
    with ExitStack() as views:

        def base_rows() -> Tensor:
            nonlocal y
            y = base()
            dense.add_lora(y, x, list(a), list(b), routing, scaling, ranks)
            return views.enter_context(writable_rows(y, 0, y.shape[-1]))

        back_ends.on_gpu().add_beside(base_rows, operands)
    return y
