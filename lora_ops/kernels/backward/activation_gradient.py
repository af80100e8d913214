"""The experts' activation and its gradients, in one pass over the two GEMMs' results.

It adds the adapters' parts as it loads them, so no sum is rounded and no float32 tensor is written.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lora_ops.core import activations
from lora_ops.core.arithmetic import cdiv
from lora_ops.kernels.backward import heuristics
from lora_ops.kernels.bundles import KernelConfig, constant, kernel_config
from lora_ops.kernels.launcher import LauncherBuilder

_OAI_ALPHA, _OAI_LIMIT = tl.constexpr(activations.OAI_ALPHA), tl.constexpr(activations.OAI_LIMIT)
_TANH_SCALE, _TANH_CUBIC = tl.constexpr(activations.TANH_SCALE), tl.constexpr(activations.TANH_CUBIC)
_NORMAL_PEAK = tl.constexpr((2 * math.pi) ** -0.5)


class Summands(NamedTuple):
    """A base GEMM's result and its adapters' part. Both are contiguous, with a row for each pair."""

    base: Any
    delta: Any  # None without adapters


@triton.jit
def _places(row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return row[:, None] * WIDTH + column[None, :]


@triton.jit
def _load_sum(summands: Summands, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    total = tl.load(summands.base + places, mask=mask, other=0.0).to(tl.float32)
    if summands.delta is not None:
        total += tl.load(summands.delta + places, mask=mask, other=0.0).to(tl.float32)
    return total


@triton.jit
def _interleaved(block: tl.tuple, INNER: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Returns the places and the mask of WIDTH units in a tensor whose gates and ups alternate."""
    row, is_row, first = block
    column = 2 * first + tl.arange(0, 2 * WIDTH)
    return _places(row, column, 2 * INNER), is_row[:, None] & (column < 2 * INNER)[None, :]


@triton.jit
def _load_gate_and_up(
    z: tl.tensor, block: tl.tuple, INNER: tl.constexpr, WIDTH: tl.constexpr, IS_INTERLEAVED: tl.constexpr
) -> tl.tuple:
    row, is_row, first = block
    if IS_INTERLEAVED:
        places, mask = _interleaved(block, INNER, WIDTH)
        return (
            tl.load(z + places, mask=mask, other=0.0).to(tl.float32).reshape(row.shape[0], WIDTH, 2).split()
        )
    else:
        unit = first + tl.arange(0, WIDTH)
        gates, mask = z + _places(row, unit, 2 * INNER), is_row[:, None] & (unit < INNER)[None, :]
        gate, up = tl.load(gates, mask=mask, other=0.0), tl.load(gates + INNER, mask=mask, other=0.0)
        return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Returns the activation, which is gate * share(gate) * up, and its derivatives by gate and by up."""
    if ACTIVATION == "swiglu_oai":
        # Comparisons let a NaN through, where `minimum` would drop it.
        is_gate_clamped, is_up_clamped = gate > _OAI_LIMIT, tl.abs(up) > _OAI_LIMIT
        gate = tl.where(is_gate_clamped, _OAI_LIMIT, gate)
        up = tl.where(is_up_clamped, tl.where(up < 0, -_OAI_LIMIT, _OAI_LIMIT), up) + 1
        share = tl.sigmoid(gate * _OAI_ALPHA)
        slope = share * (1 - share) * _OAI_ALPHA
    elif ACTIVATION == "silu":
        share = tl.sigmoid(gate)
        slope = share * (1 - share)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.5**0.5)
        slope = tl.exp(gate * gate * -0.5) * _NORMAL_PEAK
    else:
        share = tl.sigmoid(gate * _TANH_SCALE * (1 + gate * gate * _TANH_CUBIC))
        slope = share * (1 - share) * _TANH_SCALE * (1 + 3 * gate * gate * _TANH_CUBIC)
    by_gate, by_up = (share + gate * slope) * up, gate * share
    result = by_up * up
    if ACTIVATION == "swiglu_oai":
        by_gate, by_up = tl.where(is_gate_clamped, 0.0, by_gate), tl.where(is_up_clamped, 0.0, by_up)
    return result, by_gate, by_up


@triton.jit(do_not_specialize=["pairs"])
def activation_gradient_kernel(
    inner: tl.tensor,
    d_z: tl.tensor,
    d_weights: tl.tensor,
    z: Summands,
    d_inner: Summands,
    topk_weights: tl.tensor,
    pairs: tl.tensor,
    config: KernelConfig,
    INNER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DELTA_SLICES: tl.constexpr,
) -> None:
    """A program takes M whole rows, N units at a time, so it sums their weights' gradients by itself."""
    HEIGHT: tl.constexpr = config.block_size_m
    WIDTH: tl.constexpr = config.block_size_n
    IS_INTERLEAVED: tl.constexpr = ACTIVATION == "swiglu_oai"
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    is_row = row < pairs
    weight = tl.load(topk_weights + row, mask=is_row, other=0.0).to(tl.float32)[:, None]
    products = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(0, INNER, WIDTH):
        unit, block = first + tl.arange(0, WIDTH), (row, is_row, first)
        places, mask = _places(row, unit, INNER), is_row[:, None] & (unit < INNER)[None, :]
        d_result = _load_sum(d_inner, places, mask)
        if ACTIVATION == "relu2":
            positive = _load_sum(z, places, mask)
            positive = tl.where(positive < 0, 0.0, positive)
            result = positive * positive
            tl.store(d_z + places, 2 * positive * (d_result * weight), mask=mask)
        else:
            gate, up = _load_gate_and_up(z.base, block, INNER, WIDTH, IS_INTERLEAVED)
            if z.delta is not None:
                deltas = _load_gate_and_up(z.delta, block, INNER, WIDTH, IS_INTERLEAVED and DELTA_SLICES == 1)
                gate, up = gate + deltas[0], up + deltas[1]
            result, by_gate, by_up = _gated(gate, up, ACTIVATION)
            d_gate, d_up = by_gate * (d_result * weight), by_up * (d_result * weight)
            if IS_INTERLEAVED:
                both, is_unit = _interleaved(block, INNER, WIDTH)
                tl.store(d_z + both, tl.interleave(d_gate, d_up), mask=is_unit)
            else:
                gates = d_z + _places(row, unit, 2 * INNER)
                tl.store(gates, d_gate, mask=mask)
                tl.store(gates + INNER, d_up, mask=mask)
        rounded = result.to(inner.dtype.element_ty)  # as the second GEMM saw it
        tl.store(inner + places, rounded, mask=mask)
        products += d_result * rounded.to(tl.float32)
    tl.store(d_weights + row, tl.sum(products, 1), mask=is_row)


def prepare_activation_gradient(
    builder: LauncherBuilder,
    z: tuple[Tensor, Tensor | None],
    d_inner: tuple[Tensor, Tensor | None],
    topk_weights: Tensor,
    activation: str,
    delta_slices: int,
) -> tuple[Tensor, Tensor, Tensor]:
    inner, d_z = builder.empty(z[0], d_inner[0].shape), builder.empty(z[0], z[0].shape)
    d_weights = builder.empty(z[0], topk_weights.shape, torch.float32)
    pairs, width = topk_weights.numel(), inner.shape[-1]
    config = heuristics.activation_gradient(width)
    builder.launch(
        activation_gradient_kernel, cdiv(pairs, config.block_size_m), inner, d_z, d_weights,
        Summands(*map(builder.contiguous, z)), Summands(*map(builder.contiguous, d_inner)),
        builder.contiguous(topk_weights), pairs, kernel_config(config),
        *map(constant, (width, activation, delta_slices)), config=config,
    )  # fmt: skip
    return inner, d_z, d_weights
