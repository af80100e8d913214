"""A second plugin, which lets SGLang's CUDA wheel run on a CPU, and counts the calls of our ops."""

import functools
import os
from pathlib import Path

import torch

import lora_ops

# What the tests put on the path as `sgl_kernel`, whose compiled library needs a GPU.
SGL_KERNEL = """
__version__ = "0"


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return missing
"""


def _unpinned(create):
    @functools.wraps(create)
    def call(*args, pin_memory=False, **kwargs):
        return create(*args, **kwargs)

    return call


def _counted(name):
    op = getattr(lora_ops, name)

    def call(*args, **kwargs):
        with Path(os.environ["OPS_SEEN"]).open("a") as seen:
            print(name, file=seen)
        return op(*args, **kwargs)

    return call


def _to_fp8(x, dim=None):
    scale = x.abs().amax(dim or (), keepdim=dim is not None).float() / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _fp8_linear(input, weight, weight_scale, bias=None, **_):
    return (input.float() @ (weight.float() * weight_scale) + (0 if bias is None else bias)).to(input.dtype)


def _experts(w13, w2, x, top_k):
    """The id -1 is an expert of another worker, which SGLang's kernels skip and its PyTorch code does not."""
    ids, weights = top_k.topk_ids.long(), top_k.topk_weights.float() * (top_k.topk_ids >= 0)
    gate, up = torch.einsum("th,tenh->ten", x.float(), w13.float()[ids]).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up
    return torch.einsum("ten,tehn,te->th", inner, w2.float()[ids], weights).to(x.dtype)


def _fp8_experts(method, layer, dispatch_output):
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

    w13 = layer.w13_weight.float() * layer.w13_weight_scale[:, None, None]
    w2 = layer.w2_weight.float() * layer.w2_weight_scale[:, None, None]
    y = _experts(w13, w2, dispatch_output.hidden_states, dispatch_output.topk_output)
    return StandardCombineInput(hidden_states=y)


def _fp8_as_on_hopper():
    """SGLang lays the weights out as it does for CUTLASS, and PyTorch multiplies them."""
    from sglang.srt.layers.quantization import fp8

    fp8._is_cpu, fp8.cutlass_fp8_supported = False, lambda: True
    fp8.per_token_group_quant_fp8, fp8.scaled_fp8_quant = lambda weight, _: _to_fp8(weight, -1), _to_fp8
    fp8.apply_fp8_linear, fp8.Fp8MoEMethod.apply = _fp8_linear, _fp8_experts


def _fail_on_the_second_worker():
    from lora_ops.integrations.sglang import steps

    def attach(self, attach=steps.Steps.attach):
        if torch.distributed.get_rank():
            raise MemoryError("none left")
        attach(self)

    steps.Steps.attach = attach


def register():
    if os.environ.get("FAIL_ON_THE_SECOND_WORKER"):
        _fail_on_the_second_worker()
    if os.environ.get("STAND_IN_FOR_EXPERTS"):
        from sglang.srt.layers.moe import fused_moe_native as native

        native.moe_forward_native = lambda layer, *args: _experts(
            layer.w13_weight, layer.w2_weight, *args[:2]
        )
    if os.environ.get("STAND_IN_FOR_FP8"):
        _fp8_as_on_hopper()
    for name in ("tensor", "empty", "zeros", "ones", "full", "arange"):
        setattr(torch, name, _unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor, *_: tensor
    if "OPS_SEEN" in os.environ:
        for name in ("linear", "moe", "with_lora"):
            setattr(lora_ops, name, _counted(name))
