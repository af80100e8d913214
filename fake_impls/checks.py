"""Argument checks that the ops share. They read shapes, strides and dtypes, never values.

On a CPU they run on every call, so the passing path builds no message.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fake_impls import layout, mask

MAX_ROWS = 1 << 29
MAX_PAIRS = 1 << 27
MAX_SLOTS = 1024
MAX_EXPERTS = 1024
MAX_SLICES = 8
MAX_BLEND = 8
MAX_RANK = 512
SCALE_BLOCK = 128  # the side of a block of FP8 codes that share a scale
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
    """Lists a shape for a message. Under tracing, that has the example's sizes in place of symbols."""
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


def ids(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {tensor.dtype}")


def blend(routing: Tensor) -> tuple[int, ...]:
    """Returns the dimensions that a routing adds to hidden: (M,) for a blend, and else none."""
    size = layout.blend_of(routing)
    return (size,) if size else ()


def hidden(tensor: Tensor, device: torch.device, has_experts: bool, routing: Tensor) -> torch.Size:
    """Checks the input of an expand. Returns the sizes of y's rows: T, and top_k with experts."""
    placed("hidden", tensor, torch.float32, device)
    sizes = blend(routing)
    if tensor.dim() != 3 + has_experts + len(sizes) or tensor.shape[2 + has_experts : -1] != sizes:
        form = ["S", "T", *["top_k"] * has_experts, *(f"M = {int(size)}" for size in sizes), "R"]
        raise ValueError(f"hidden must be [{', '.join(form)}], got {shape_of(tensor)}")
    return tensor.shape[1 : 2 + has_experts]


def has_experts(weights: Sequence[Tensor]) -> bool:
    """Tells the slices of an expert layer, [L, E, ., .], from a dense layer's."""
    return len(weights) > 0 and weights[0].dim() == 4


def _form(last_two: str, has_experts: bool) -> str:
    return f"[L, E, {last_two}]" if has_experts else f"[L, {last_two}]"


def dimensions(name: str, weights: Sequence[Tensor], last_two: str, has_experts: bool) -> None:
    if not 1 <= len(weights) <= MAX_SLICES:
        raise ValueError(f"{name} must have 1 to {MAX_SLICES} slices, got {len(weights)}")
    for index, matrix in enumerate(weights):
        if matrix.dim() != 3 + has_experts:
            raise ValueError(
                f"{name}[{index}] must be {_form(last_two, has_experts)}, got {shape_of(matrix)}"
            )


def capacity(name: str, num_slots: int, rank: int) -> None:
    if not 1 <= num_slots <= MAX_SLOTS:
        raise ValueError(f"{name} must have 1 to {MAX_SLOTS} slots, got {int(num_slots)}")
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"{name} must have a rank of 1 to {MAX_RANK}, got {int(rank)}")


def lora_a(a: Sequence[Tensor], x: Tensor, has_experts: bool = False) -> tuple[int, int]:
    """Check `x` and the slices of A against it. Returns L and R."""
    activations("x", x)
    dimensions("a", a, "R, K", has_experts)
    num_slots, rank = a[0].shape[0], a[0].shape[-2]
    capacity("a", num_slots, rank)
    form, in_features, dtype, device = _form("R, K of x", has_experts), x.shape[-1], x.dtype, x.device
    for index, matrix in enumerate(a):
        shape = (
            (num_slots, matrix.shape[1], rank, in_features) if has_experts else (num_slots, rank, in_features)
        )
        shaped(f"a[{index}]", matrix, form, shape, dtype, device)
    return num_slots, rank


def embedding_a(a: Sequence[Tensor], device: torch.device) -> tuple[int, int]:
    """Check the slices of an embedding's A, which has no x to agree with. Returns L and R."""
    dimensions("a", a, "R, V", has_experts=False)
    activations("a[0]", a[0])
    num_slots, rank, _ = shape = a[0].shape
    capacity("a", num_slots, rank)
    for index, matrix in enumerate(a):
        shaped(f"a[{index}]", matrix, "[L, R, V] of a[0]", shape, a[0].dtype, device)
    return num_slots, rank


def slots_of_b(b: Sequence[Tensor]) -> int:
    """Checks the slices of B alone, for the op that has no A. Returns L."""
    dimensions("b", b, "N_s, R", has_experts(b))
    capacity("b", b[0].shape[0], b[0].shape[-1])
    return b[0].shape[0]


def lora_b(
    b: Sequence[Tensor],
    source: str,
    slices: int,
    num_slots: int,
    rank: int,
    like: Tensor,
    has_experts: bool = False,
) -> int:
    """Check the slices of B against the S and R of `source`. Returns N."""
    dimensions("b", b, "N_s, R", has_experts)
    if len(b) != slices:
        raise ValueError(f"b must have {int(slices)} slices like {source}, got {len(b)}")
    form = _form(f"N_s, rank R of {source}", has_experts)
    dtype, device, out_features = like.dtype, like.device, 0
    for index, matrix in enumerate(b):
        *_, experts, columns, _ = matrix.shape
        shape = (num_slots, experts, columns, rank) if has_experts else (num_slots, columns, rank)
        shaped(f"b[{index}]", matrix, form, shape, dtype, device)
        out_features += columns
    return out_features


def per_slot(scaling: Tensor | None, ranks: Tensor | None, num_slots: int, device: torch.device) -> None:
    if scaling is not None:
        shaped("scaling", scaling, "[L]", (num_slots,), torch.float32, device)
    if ranks is not None:
        shaped("ranks", ranks, "[L]", (num_slots,), torch.int32, device)


def dropout(probabilities: Tensor | None, seed: Tensor | None, num_slots: int, device: torch.device) -> None:
    if probabilities is not None and seed is not None:
        shaped("dropout", probabilities, "[L]", (num_slots,), torch.float32, device)
        shaped("seed", seed, "[words]", (mask.SEED_WORDS,), torch.int32, device)
    elif probabilities is not None or seed is not None:
        raise ValueError("dropout and seed go together, but only one of them was given")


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


def destination(y: Tensor, rows: int, offset: int, out_features: int) -> None:
    """Check that columns offset to offset + N of `y` can be written, for `rows` rows."""
    if rows_of(y) != rows:
        raise ValueError(f"y must have {int(rows)} rows, got {int(rows_of(y))} in shape {shape_of(y)}")
    if offset < 0:
        raise ValueError(f"offset must be 0 or more, got {int(offset)}")
    if offset + out_features > y.shape[-1]:
        raise ValueError(
            f"y must have at least offset + N = {int(offset)} + {int(out_features)} columns, "
            f"got {int(y.shape[-1])}"
        )
    if _overlaps(y):
        strides = [int(stride) for stride in y.stride()]
        raise ValueError(f"y must not overlap itself, got shape {shape_of(y)} with strides {strides}")


def no_gradient(**arguments: Tensor | Sequence[Tensor] | None) -> None:
    """Refuses arguments that need a gradient. Autograd would get that of an in-place op silently wrong."""
    if not torch.is_grad_enabled():
        return
    for name, argument in arguments.items():
        tensors = [argument] if isinstance(argument, Tensor) else argument or ()
        if any(tensor.requires_grad for tensor in tensors):
            raise ValueError(
                f"{name} requires grad, and this call has no gradient, so it would be lost: "
                "call it under torch.no_grad(), or use linear, with_lora, or shrink and expand"
            )


def tuning(stage: str, *scalars: int) -> None:
    """Check one stage's six tuning scalars, in the order of `TUNING_VALUES`."""
    if not any(scalars):
        return
    for (name, allowed), value in zip(TUNING_VALUES.items(), map(int, scalars), strict=True):
        if value and value not in allowed:
            choices = f"1 to {allowed[-1]}" if isinstance(allowed, range) else f"one of {list(allowed)}"
            raise ValueError(f"{stage}_{name} must be 0 (tuned) or {choices}, got {value}")
