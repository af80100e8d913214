"""The activations of an expert layer in PyTorch, and their gradients. `z` is the first GEMM's result."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

OAI_ALPHA, OAI_LIMIT = 1.702, 7.0
# "gelu_tanh" is gate * sigmoid(TANH_SCALE * (gate + TANH_CUBIC * gate**3)).
TANH_SCALE, TANH_CUBIC = 2 * (2 / math.pi) ** 0.5, 0.044715
_GELU_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def split(z: Tensor, activation: str, slices: int = 2) -> Sequence[Tensor]:
    """Views z as gate and up, or returns it as its only slice."""
    if slices == 1:
        return (z,)
    half = z.shape[-1] // 2
    return (z[..., 0::2], z[..., 1::2]) if activation == "swiglu_oai" else (z[..., :half], z[..., half:])


def joined(slices: Sequence[Tensor], activation: str) -> Tensor:
    """Undoes `split`."""
    if len(slices) == 1:
        return slices[0]
    return torch.stack(list(slices), -1 if activation == "swiglu_oai" else -2).flatten(-2)


def activated(z: Tensor, activation: str) -> Tensor:
    if activation == "relu2":
        return z.relu().square()
    gate, up = split(z, activation)
    if activation == "swiglu_oai":
        gate = gate.clamp(max=OAI_LIMIT)
        return gate * (OAI_ALPHA * gate).sigmoid() * (up.clamp(-OAI_LIMIT, OAI_LIMIT) + 1)
    return _of_gate(gate, activation) * up


def _of_gate(gate: Tensor, activation: str) -> Tensor:
    return (
        F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=_GELU_APPROXIMATIONS[activation])
    )


def gradient(d_inner: Tensor, z: Tensor, activation: str) -> Tensor:
    """Computes z's gradient from that of `activated`'s result."""
    if activation == "relu2":
        return 2 * z.relu() * d_inner
    gate, up = split(z, activation)
    if activation == "swiglu_oai":
        # gate * sigmoid(alpha * gate) is silu(alpha * gate) / alpha.
        scaled = OAI_ALPHA * gate.clamp(max=OAI_LIMIT)
        d_gate = torch.ops.aten.silu_backward(d_inner * (up.clamp(-OAI_LIMIT, OAI_LIMIT) + 1), scaled)
        d_up = d_inner * F.silu(scaled) / OAI_ALPHA
        return joined([d_gate * (gate <= OAI_LIMIT), d_up * (up.abs() <= OAI_LIMIT)], activation)
    if activation == "silu":
        d_gate = torch.ops.aten.silu_backward(d_inner * up, gate)
    else:
        d_gate = torch.ops.aten.gelu_backward(
            d_inner * up, gate, approximate=_GELU_APPROXIMATIONS[activation]
        )
    return joined([d_gate, d_inner * _of_gate(gate, activation)], activation)
