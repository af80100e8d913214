"""vLLM's Triton experts as a whole layer, which needs none of its compiled kernels.

It gets its routing tables free. The activation, the weighted sum and FP8's quantiser are a launch each.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import lora_ops
from fake_impls.checks import SCALE_BLOCK
from lora_ops.bench.peers.common import load
from lora_ops.bench.peers.vllm import aligned_tables
from lora_ops.bench.quantize import quantized
from lora_ops.bench.workload import ExpertBatch, ExpertLayer

MODULE = "vllm.model_executor.layers.fused_moe.fused_moe"
_BLOCK = 1024


@triton.jit
def _swiglu(inner: tl.tensor, z: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    pair, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(z + 2 * pair * size + column, mask=column < size).to(tl.float32)
    up = tl.load(z + (2 * pair + 1) * size + column, mask=column < size).to(tl.float32)
    tl.store(inner + pair * size + column, gate * tl.sigmoid(gate) * up, mask=column < size)


@triton.jit
def _weighted_sum(
    y: tl.tensor,
    outputs: tl.tensor,
    weights: tl.tensor,
    size: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(TOP_K):
        part = tl.load(outputs + (token * TOP_K + j) * size + column, mask=column < size).to(tl.float32)
        total += part * tl.load(weights + token * TOP_K + j)
    tl.store(y + token * size + column, total, mask=column < size)


def _configs(module: Any, layer: ExpertLayer, batch: ExpertBatch) -> dict[str, dict[str, int]]:
    """Returns vLLM's default config, and the nearest entry of each of its Hopper tables for this layer."""
    (experts, hidden, inner), (tokens, top_k) = layer.w2.shape, batch.topk_ids.shape
    dtype = "fp8_w8a8" if layer.quantization else None
    blocks = [SCALE_BLOCK] * 2 if layer.quantization == "fp8_block" else None
    found = {"default": module.get_default_config(tokens, experts, inner, hidden, top_k, dtype, blocks)}
    suffix = f",dtype={dtype}" * bool(dtype) + f",block_shape={blocks}".replace(" ", "") * bool(blocks)
    for gpu in ("H100_80GB_HBM3", "H200"):
        name = f"E={experts},N={inner},device_name=NVIDIA_{gpu}{suffix}.json"
        for path in Path(module.__file__).parent.rglob(name.replace("[", "[[]")):
            entries = json.loads(path.read_text())
            table = {int(key): config for key, config in entries.items() if key.isdigit()}
            found[gpu] = table[min(table, key=lambda rows: abs(rows - tokens))]
    return found


def forwards(
    layer: ExpertLayer, batch: ExpertBatch, is_adapted: bool
) -> dict[str, Callable[[ExpertLayer], Tensor]]:
    """Returns a forward function for each config. With `is_adapted`, `add_moe_lora_` follows each GEMM."""
    module, (tokens, top_k), has_blocks = (
        load(MODULE),
        batch.topk_ids.shape,
        layer.quantization == "fp8_block",
    )

    def forward_with(config: dict[str, int]) -> Callable[[ExpertLayer], Tensor]:
        height, ids = config["BLOCK_SIZE_M"], batch.topk_ids.flatten()
        rows, experts, length = aligned_tables(batch._replace(slots=batch.slots * 0, num_slots=1), height)
        # It does not sort a few pairs.
        is_sparse = 4 * len(ids) <= batch.num_experts
        tables = (
            (None, ids, ids.new_full((1,), len(ids) * height)) if is_sparse else (rows[0], experts[0], length)
        )

        def gemm(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
            y, matrix, x_scale = x.new_empty((tokens, top_k, weight.shape[1])), x.flatten(0, -2), None
            if scale is not None:
                matrix, x_scale = quantized(matrix, has_blocks)
            module.invoke_fused_moe_triton_kernel(
                matrix, weight, y, None if x_scale is None else x_scale.T, scale, None, *tables, False,
                top_k if x.dim() == 2 else 1, config, getattr(tl, str(x.dtype).removeprefix("torch.")),
                use_fp8_w8a8=scale is not None, use_int8_w8a8=False, use_int8_w8a16=False,
                use_int4_w4a16=False, per_channel_quant=layer.quantization == "fp8",
                block_shape=[SCALE_BLOCK] * 2 if has_blocks else None,
            )  # fmt: skip
            return y

        def forward(timed: ExpertLayer) -> Tensor:
            _, hidden, size = timed.w2.shape
            if is_adapted:
                routing = lora_ops.route_moe(batch.slots, batch.topk_ids, batch.num_slots, batch.num_experts)
            z, inner, y = (
                gemm(timed.x, timed.w13, timed.w13_scale),
                timed.x.new_empty(tokens, top_k, size),
                torch.empty_like(timed.x),
            )
            if is_adapted:
                lora_ops.add_moe_lora_(z, timed.x, timed.adapters13, routing)
            _swiglu[len(ids), triton.cdiv(size, _BLOCK)](inner, z, size, _BLOCK)
            outputs = gemm(inner, timed.w2, timed.w2_scale)
            if is_adapted:
                lora_ops.add_moe_lora_(outputs, inner, timed.adapters2, routing)
            _weighted_sum[tokens, triton.cdiv(hidden, _BLOCK)](
                y, outputs, batch.topk_weights, hidden, top_k, _BLOCK
            )
            return y

        return forward

    return {name: forward_with(config) for name, config in _configs(module, layer, batch).items()}
