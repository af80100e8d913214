"""The registry of the kinds of layer. A new kind is a subclass of `AdaptedLayer`, and an entry here."""

from contextlib import suppress

from torch import nn

from lora_ops.pool.layers.base import AdaptedLayer
from lora_ops.pool.layers.convolution import Convolution
from lora_ops.pool.layers.embedding import Embedding
from lora_ops.pool.layers.experts import Experts
from lora_ops.pool.layers.four_bit.experts import CompressedExperts, Mxfp4Experts
from lora_ops.pool.layers.four_bit.linear import PackedLinear
from lora_ops.pool.layers.fp8 import Fp8Linear
from lora_ops.pool.layers.linear import Conv1D, Linear, OwnForward, Router
from lora_ops.pool.layers.llama4 import Llama4Experts
from lora_ops.pool.layers.obstacles import Obstacle, check_not_an_expert
from lora_ops.pool.layers.replaced import Replaced

# The first whose `of` takes a module adapts it.
KINDS: tuple[type[AdaptedLayer], ...] = (
    PackedLinear,
    Mxfp4Experts,
    CompressedExperts,
    Llama4Experts,
    Experts,
    Embedding,
    Linear,
    Conv1D,
    Router,
    Fp8Linear,
    OwnForward,
    Convolution,
)


def layer_at(model: nn.Module, path: str, max_rank: int) -> AdaptedLayer:
    """A layer that takes LoRA. It changes nothing until a pool installs it.

    Raises:
        Obstacle: No kind can adapt the module.
    """
    for kind in KINDS:
        if (layer := kind.of(model, path, max_rank)) is not None:
            if not layer.holds_experts:
                check_not_an_expert(path)
            return layer
    check_not_an_expert(path)
    name = type(model.get_submodule(path)).__name__
    raise Obstacle(f"{name} is no linear layer, embedding, router or set of experts")


def packed_at(model: nn.Module, path: str, max_rank: int) -> AdaptedLayer | None:
    """A layer for a module with 4-bit weights, which the pool runs whether or not it is a target."""
    for kind in KINDS:
        with suppress(Obstacle):
            if kind.takes_weights and (layer := kind.of(model, path, max_rank)) is not None:
                return layer
    return None


def replaceable_at(model: nn.Module, path: str, max_rank: int) -> AdaptedLayer:
    """A layer for a module whose tensors an adapter replaces."""
    try:
        return layer_at(model, path, max_rank)
    except Obstacle:
        if (layer := Replaced.of(model, path, max_rank)) is None:
            raise
        return layer
