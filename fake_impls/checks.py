"""Argument checks that the ops share. They read shapes, strides and dtypes, never values.

They run on every eager call, so the passing path builds no message.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fake_impls import layout

MAX_ROWS = 1 << 29
MAX_SLOTS = 1024
MAX_SLICES = 8
MAX_RANK = 512
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

TUNING_VALUES: dict[str, Sequence[int]] = {
    "block_size_m": layout.TILE_HEIGHTS,
    "block_size_n": (16, 32, 64, 128, 256, 512),
    "block_size_k": (16, 32, 64, 128, 256, 512),
    "group_size_m": range(1, 1025),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": range(1, 9),
}


def shape_of(tensor: Tensor) -> list[int]:
    """The shape for a message: under tracing, the example's sizes in place of symbols."""
    return [int(size) for size in tensor.shape]


def rows_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def placed(name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {tensor.device}")


def shaped(
    name: str, tensor: Tensor, form: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    placed(name, tensor, dtype, device)
    if tensor.shape != shape:
        expected = [int(size) for size in shape]
        raise ValueError(f"{name} must be {form} = {expected}, got {shape_of(tensor)}")


def activations(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16 or float32, got {tensor.dtype}")
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have a dimension of features, got a scalar")


def hidden(tensor: Tensor, device: torch.device) -> None:
    placed("hidden", tensor, torch.float32, device)
    if tensor.dim() != 3:
        raise ValueError(f"hidden must be [S, T, R], got {shape_of(tensor)}")


def _slices(name: str, factors: Sequence[Tensor], form: str) -> None:
    if not 1 <= len(factors) <= MAX_SLICES:
        raise ValueError(f"{name} must have 1 to {MAX_SLICES} slices, got {len(factors)}")
    for index, factor in enumerate(factors):
        if factor.dim() != 3:
            raise ValueError(f"{name}[{index}] must be {form}, got {shape_of(factor)}")


def _capacity(name: str, num_slots: int, rank: int) -> None:
    if not 1 <= num_slots <= MAX_SLOTS:
        raise ValueError(f"{name} must have 1 to {MAX_SLOTS} slots, got {int(num_slots)}")
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"{name} must have a rank of 1 to {MAX_RANK}, got {int(rank)}")


def factors_a(a: Sequence[Tensor], x: Tensor) -> tuple[int, int]:
    """Check `x` and the slices of A against it. Returns L and R."""
    activations("x", x)
    _slices("a", a, "[L, R, K]")
    num_slots, rank, _ = a[0].shape
    _capacity("a", num_slots, rank)
    shape, dtype, device = (num_slots, rank, x.shape[-1]), x.dtype, x.device
    for index, factor in enumerate(a):
        shaped(f"a[{index}]", factor, "[L, R, K of x]", shape, dtype, device)
    return num_slots, rank


def slots_of_b(b: Sequence[Tensor]) -> int:
    """L, for the op that has no A to take it from."""
    _slices("b", b, "[L, N_s, R]")
    _capacity("b", b[0].shape[0], b[0].shape[2])
    return b[0].shape[0]


def factors_b(b: Sequence[Tensor], source: str, slices: int, num_slots: int, rank: int, like: Tensor) -> int:
    """Check the slices of B against the S and R of `source`. Returns N."""
    _slices("b", b, "[L, N_s, R]")
    if len(b) != slices:
        raise ValueError(f"b must have {int(slices)} slices like {source}, got {len(b)}")
    form, dtype, device, width = f"[L, N_s, rank R of {source}]", like.dtype, like.device, 0
    for index, factor in enumerate(b):
        columns = factor.shape[1]
        shaped(f"b[{index}]", factor, form, (num_slots, columns, rank), dtype, device)
        width += columns
    return width


def per_slot(scaling: Tensor | None, ranks: Tensor | None, num_slots: int, device: torch.device) -> None:
    if scaling is not None:
        shaped("scaling", scaling, "[L]", (num_slots,), torch.float32, device)
    if ranks is not None:
        shaped("ranks", ranks, "[L]", (num_slots,), torch.int32, device)


def routing(tensor: Tensor, rows: int, num_slots: int, device: torch.device) -> None:
    placed("routing", tensor, torch.int32, device)
    if tensor.dim() == 1 and tensor.shape[0] == layout.length(rows, num_slots):
        return
    rows, num_slots = int(rows), int(num_slots)
    surplus = int(tensor.numel()) - layout.length(rows, num_slots)
    built_for = []
    if tensor.dim() == 1:
        more_rows, rest = divmod(surplus, layout.ROW_WORDS)
        if not rest and rows + more_rows >= 0:
            built_for.append(f"{rows + more_rows} rows and {num_slots} slots")
        more_slots, rest = divmod(surplus, layout.SLOT_WORDS)
        if not rest and num_slots + more_slots >= 1:
            built_for.append(f"{rows} rows and {num_slots + more_slots} slots")
    came = f"one for {', or for '.join(built_for)}" if built_for else f"a tensor of shape {shape_of(tensor)}"
    raise ValueError(f"routing must come from route() for {rows} rows and {num_slots} slots, got {came}")


def _overlaps(tensor: Tensor) -> bool:
    """Whether some dimension steps by less than the span of those with smaller strides."""
    if tensor.is_contiguous():
        return False
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def destination(y: Tensor, rows: int, offset: int, width: int) -> None:
    """Check that columns offset to offset + width of `y` can be written, for `rows` rows."""
    if rows_of(y) != rows:
        raise ValueError(f"y must have {int(rows)} rows, got {int(rows_of(y))} in shape {shape_of(y)}")
    if offset < 0:
        raise ValueError(f"offset must be 0 or more, got {int(offset)}")
    if offset + width > y.shape[-1]:
        raise ValueError(
            f"y must have at least offset + N = {int(offset)} + {int(width)} columns, got {int(y.shape[-1])}"
        )
    if _overlaps(y):
        strides = [int(stride) for stride in y.stride()]
        raise ValueError(f"y must not overlap itself, got shape {shape_of(y)} with strides {strides}")


def no_gradient(**arguments: Tensor | Sequence[Tensor] | None) -> None:
    """Autograd cannot see through an op that writes in place: it would give wrong gradients."""
    if not torch.is_grad_enabled():
        return
    for name, argument in arguments.items():
        tensors = [argument] if isinstance(argument, Tensor) else argument or ()
        if any(tensor.requires_grad for tensor in tensors):
            raise ValueError(
                f"{name} requires grad, and this op writes in place, so its gradient would be lost: "
                "call it under torch.no_grad()"
            )


def tuning(stage: str, *scalars: int) -> None:
    """Check one stage's six tuning scalars, in the order of `TUNING_VALUES`."""
    if not any(scalars):
        return
    for (name, allowed), value in zip(TUNING_VALUES.items(), map(int, scalars), strict=True):
        if value and value not in allowed:
            choices = f"1 to {allowed[-1]}" if isinstance(allowed, range) else f"one of {list(allowed)}"
            raise ValueError(f"{stage}_{name} must be 0 (tuned) or {choices}, got {value}")
