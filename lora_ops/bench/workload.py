"""Random layers and batches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fake_impls.checks import SCALE_BLOCK
from lora_ops import Adapters, PackedWeight, _compat, formats
from lora_ops.bench.quantize import quantized
from lora_ops.core.arithmetic import cdiv
from lora_ops.measure.random_tensors import random_input, random_lora_weights, random_weight

LayerCall = Callable[[Tensor], Tensor]  # x to y
# in_features, and the out_features of each slice, for q/k/v, o, gate/up and down.
BlockShape = tuple[tuple[int, tuple[int, ...]], ...]


class ExpertShape(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int


def _block(hidden: int, queries: int, keys: int, inner: int) -> BlockShape:
    return (hidden, (queries, keys, keys)), (queries, (hidden,)), (hidden, (inner, inner)), (inner, (hidden,))


DEFAULT_MODEL = "Llama-3-8B"
BLOCK_SHAPES = {
    DEFAULT_MODEL: _block(4096, 4096, 1024, 14336),
    "Qwen2.5-7B": _block(3584, 3584, 512, 18944),
    "Qwen3-32B": _block(5120, 8192, 1024, 25600),
}
QWEN3_30B_A3B = ExpertShape(hidden=2048, inner=768, experts=128, top_k=8)


class DenseLayer(NamedTuple):
    weight: Tensor
    adapters: Adapters
    weight_scale: Tensor | None = None  # [N, 1], of an FP8 weight
    packed: PackedWeight | None = None  # the 4-bit weight whose values `weight` holds

    def base(self, x: Tensor) -> Tensor:
        """Runs the layer without adapters. In FP8, a launch quantises x by rows, and PyTorch multiplies."""
        if self.weight_scale is None or not x.is_cuda:
            return F.linear(x, formats.dequantized(self.weight, self.weight_scale, x.dtype))
        codes, scales = quantized(x, has_blocks=False)
        return _compat.scaled_mm(codes, self.weight.T, scales.view(-1, 1), self.weight_scale.T, x.dtype)

    @property
    def num_slots(self) -> int:
        return len(self.adapters.a[0])

    @property
    def out_features(self) -> list[int]:
        """Each slice's number of outputs."""
        return [b.shape[1] for b in self.adapters.b]

    def random_input(self, rows: int) -> Tensor:
        return random_input((rows, self.weight.shape[1]), self.adapters.a[0])


class ExpertBatch(NamedTuple):
    slots: Tensor  # int32 [T]
    topk_ids: Tensor  # int32 [T, top_k]
    topk_weights: Tensor  # float32 [T, top_k]
    num_slots: int
    num_experts: int


class Projection(NamedTuple):
    """The operands of `add_moe_lora_` for w13 or w2."""

    x: Tensor  # w13: [T, K]; w2: [T, top_k, K]
    y: Tensor  # [T, top_k, N]
    adapters: Adapters

    @property
    def is_w2(self) -> bool:
        return self.x.dim() == 3


ExpertBlock = tuple[Projection, Projection]  # w13, w2


class ExpertLayer(NamedTuple):
    """A whole mixture-of-experts layer, with its input."""

    x: Tensor
    w13: Any  # a tensor or a `PackedWeight`
    w2: Any
    adapters13: Adapters
    adapters2: Adapters
    quantization: str
    w13_scale: Tensor | None
    w2_scale: Tensor | None


def scaled_down(block: BlockShape) -> BlockShape:
    """Returns a block for the CPU: an eighth as wide, rounded up to whole blocks of FP8 scales."""

    def eighth(size: int) -> int:
        return cdiv(size, 8 * SCALE_BLOCK) * SCALE_BLOCK

    return tuple((eighth(in_features), tuple(map(eighth, slices))) for in_features, slices in block)


def packed(values: Tensor, name: str) -> PackedWeight:
    """Quantises a weight to 4 bits, with that format's usual groups."""
    weight = formats.named(name).pack(values)
    return PackedWeight(weight.codes, weight.scale, str(weight.packing))


def random_adapters(
    in_features: int,
    out_features: Sequence[int],
    ranks: Sequence[int],
    capacity: int,
    like: Tensor,
    experts: int | None = None,
) -> Adapters:
    return Adapters(*random_lora_weights(in_features, out_features, ranks, capacity, like, experts))


def random_expert_adapters(
    shape: ExpertShape, ranks: Sequence[int], capacity: int, like: Tensor
) -> tuple[Adapters, Adapters]:
    """Returns the adapters of w13 and of w2."""
    return (
        random_adapters(shape.hidden, (shape.inner, shape.inner), ranks, capacity, like, shape.experts),
        random_adapters(shape.inner, (shape.hidden,), ranks, capacity, like, shape.experts),
    )


def random_expert_block(shape: ExpertShape, tokens: int, w13: Adapters, w2: Adapters) -> ExpertBlock:
    like, pairs = w13.a[0], (tokens, shape.top_k)
    return (
        Projection(random_input((tokens, shape.hidden), like), like.new_zeros(*pairs, 2 * shape.inner), w13),
        Projection(random_input((*pairs, shape.inner), like), like.new_zeros(*pairs, shape.hidden), w2),
    )


def random_expert_layer(
    shape: ExpertShape, tokens: int, ranks: Sequence[int], quantization: str, like: Tensor
) -> ExpertLayer:
    def weight(rows: int, columns: int) -> tuple[Tensor | PackedWeight, Tensor | None]:
        if not quantization:
            return random_weight((shape.experts, rows, columns), like), None
        if formats.named(quantization).is_packed:
            return packed(random_weight((shape.experts, rows, columns), like), quantization), None
        codes = random_input((shape.experts, rows, columns), like).to(torch.float8_e4m3fn)
        counts = (rows, 1) if quantization == "fp8" else (cdiv(rows, SCALE_BLOCK), cdiv(columns, SCALE_BLOCK))
        return codes, (torch.rand(shape.experts, *counts, device=like.device) + 0.5) * columns**-0.5

    (w13, w13_scale), (w2, w2_scale) = (
        weight(2 * shape.inner, shape.hidden),
        weight(shape.hidden, shape.inner),
    )
    adapters = random_expert_adapters(shape, ranks, max(ranks), like)
    x = random_input((tokens, shape.hidden), like)
    return ExpertLayer(x, w13, w2, *adapters, quantization, w13_scale, w2_scale)


def random_expert_batch(shape: ExpertShape, slots: Tensor, num_slots: int) -> ExpertBatch:
    """Returns a batch in which every token picks its experts uniformly."""
    scores, ids = torch.rand(len(slots), shape.experts, device=slots.device).topk(shape.top_k)
    return ExpertBatch(slots, ids.int(), scores.softmax(1), num_slots, shape.experts)


def sampled_rows(slots: Tensor, spread: int) -> Tensor:
    """Rows to check: `spread` at even distances, and the first and last of each adapter and of none."""
    ids = slots.tolist()
    last = {slot: row for row, slot in enumerate(ids)}
    even = (step * len(ids) // spread for step in range(spread))
    return torch.tensor(sorted({*even, *map(ids.index, last), *last.values()}), device=slots.device)
