"""The activations of an expert layer inside w13's GEMM. `core/activations.py` has them in PyTorch."""

import triton
import triton.language as tl

from lora_ops.core import activations
from lora_ops.kernels.experts.bundles import Variant

_OAI_ALPHA, _OAI_LIMIT = tl.constexpr(activations.OAI_ALPHA), tl.constexpr(activations.OAI_LIMIT)
_TANH_SCALE, _TANH_CUBIC = tl.constexpr(activations.TANH_SCALE), tl.constexpr(activations.TANH_CUBIC)


@triton.jit
def activated(total: tl.tensor, variant: Variant) -> tl.tensor:
    """Applies the activation to a tile of w13's sums. With a gate, the result is half as wide."""
    HEIGHT: tl.constexpr = total.shape[0]
    HALF: tl.constexpr = total.shape[1] // 2
    if variant.is_interleaved:
        gate, up = total.reshape(HEIGHT, HALF, 2).split()
        # Comparisons let a NaN through, where `minimum` would drop it.
        gate = tl.where(gate > _OAI_LIMIT, _OAI_LIMIT, gate)
        up = tl.where(up > _OAI_LIMIT, _OAI_LIMIT, tl.where(up < -_OAI_LIMIT, -_OAI_LIMIT, up))
        return gate * tl.sigmoid(gate * _OAI_ALPHA) * (up + 1)
    elif variant.is_split:
        gate, up = total.reshape(HEIGHT, 2, HALF).permute(0, 2, 1).split()
        if variant.activation == "silu":
            share = tl.sigmoid(gate)
        elif variant.activation == "gelu":
            share = 0.5 + 0.5 * tl.erf(gate * 0.5**0.5)
        else:
            share = tl.sigmoid(gate * _TANH_SCALE * (1 + gate * gate * _TANH_CUBIC))
        return gate * share * up
    else:
        return tl.where(total < 0, 0.0, total * total)
