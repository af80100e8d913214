"""What a back end offers, and which one serves a tensor."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

from torch import Tensor

from lora_ops import torch_backend
from lora_ops.ops.expert_layer import Assignment, ExpertLayer, Projection
from lora_ops.ops.operands import Batch, Operands


class BackEnd(Protocol):
    """A module. Its arguments have been checked, and only the routing calls may have no rows.

    x and d_y are matrices. The gradients' `hidden` is [S, rows, R], in A's dtype.
    """

    def route(self, slots: Tensor, num_slots: int) -> Tensor: ...

    def route_moe(
        self, slots: Tensor, topk_ids: Tensor, num_slots: int, num_experts: int, expert_map: Tensor | None
    ) -> Tensor: ...

    def run(self, operands: Operands, scalars: Mapping[str, int]) -> Tensor | None:
        """Writes y, if there is one. Returns hidden, [S, rows, R], from a shrink or where it is kept."""

    def add_beside(self, base: Callable[[], Tensor], operands: Operands) -> None:
        """An add onto what `base` returns, in place of `operands.y`. The shrink may run beside `base`."""

    def replayed(
        self, call: Callable[..., Any], arguments: tuple[Any, ...], check: Callable[..., Any]
    ) -> Any:
        """`check` and `call` on the arguments, or only the launches made for arguments of the same kind."""

    def explain(self, operands: Operands, scalars: Mapping[str, int]) -> list[dict[str, Any]]:
        """The kernels that `run` would launch."""

    def moe(self, layer: ExpertLayer, scalars: Mapping[str, int]) -> Tensor: ...

    def explain_moe(self, layer: ExpertLayer, scalars: Mapping[str, int]) -> list[dict[str, Any]]: ...

    def expert_gemm(
        self, x: Tensor, projection: Projection, assignment: Assignment, transposed: bool
    ) -> Tensor:
        """`lora::_expert_gemm`, as a contiguous matrix."""

    def shrink_embedding(self, token_ids: Tensor, a: Sequence[Tensor], batch: Batch) -> Tensor: ...

    def hidden_gradient(self, out: Tensor, d_y: Tensor, b: Tensor, batch: Batch) -> None:
        """out[0] = d_y @ b, unscaled, for one slice. It may leave what no adapter uses undefined."""

    def weight_gradient(
        self, x: Tensor, hidden: Tensor, a: Sequence[Tensor], batch: Batch, transposed: bool
    ) -> Tensor:
        """`lora::_factor_gradient`. Token ids come as a column."""

    def input_gradient(self, hidden: Tensor, a: Sequence[Tensor], batch: Batch) -> Tensor:
        """`lora::_input_gradient`, as a contiguous matrix."""

    def linear_input_gradient(
        self, d_y: Tensor, weight: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], batch: Batch
    ) -> tuple[Tensor, Tensor] | None:
        """`d_y @ weight` plus `input_gradient` in one kernel, and hidden's gradient, which it needs.

        None where the separate steps are faster. The batch has no dropout.
        """


@functools.cache
def on_gpu() -> BackEnd:
    """Triton is imported at the first call on a GPU. Where it does not exist, PyTorch serves."""
    if importlib.util.find_spec("triton"):
        return cast(BackEnd, importlib.import_module("lora_ops.kernels.back_end"))
    return elsewhere()


def elsewhere() -> BackEnd:
    return torch_backend


def serving(tensor: Tensor) -> BackEnd:
    return on_gpu() if tensor.is_cuda else elsewhere()
