"""The dense suite: what adapters add to the four linear layers of a transformer block.

Routing is built once per forward pass, so it is left out for every implementation.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

import lora_ops
from fake_impls.checks import SCALE_BLOCK
from lora_ops import PackedWeight, reference
from lora_ops.bench import workload
from lora_ops.bench.cases import Case
from lora_ops.bench.driver import Implementation, Variant
from lora_ops.bench.peers import sglang, vllm
from lora_ops.bench.results import OVERHEAD, Json
from lora_ops.bench.sweeps import SweepSuite
from lora_ops.bench.workload import BLOCK_SHAPES, DEFAULT_MODEL, DenseLayer, LayerCall
from lora_ops.measure.accuracy import row_error
from lora_ops.measure.random_tensors import random_weight

# Makes the calls of an implementation, given the layers and each row's slot.
Binder = Callable[[Sequence[DenseLayer], Tensor], list[LayerCall]]

BLOCKS = 4  # with weights of their own, so that none stays in the L2 cache
_CHECKED_ROWS = 128


def forward(x: Tensor, layers: Sequence[DenseLayer], linears: Sequence[LayerCall]) -> None:
    for layer, linear in zip(layers, linears, strict=True):
        x = linear(torch.tanh(x[:, : layer.weight.shape[1]]))  # stands for the norm or activation


def base(layers: Sequence[DenseLayer], slots: Tensor | None = None) -> list[LayerCall]:
    return [layer.base for layer in layers]


def via_linear(layers: Sequence[DenseLayer], slots: Tensor) -> list[LayerCall]:
    """One call does the base GEMM and the adapters."""
    routing = lora_ops.route(slots, layers[0].num_slots)

    def linear(layer: DenseLayer, x: Tensor) -> Tensor:
        weight = layer.packed or layer.weight
        return lora_ops.linear(x, weight, layer.adapters, routing, weight_scale=layer.weight_scale)

    return [functools.partial(linear, layer) for layer in layers]


def idle(layers: Sequence[DenseLayer], slots: Tensor) -> list[LayerCall]:
    """`linear` on a batch with no adapter, which is its base GEMM alone."""
    return via_linear(layers, torch.full_like(slots, -1))


def via_add_lora(layers: Sequence[DenseLayer], slots: Tensor) -> list[LayerCall]:
    """The caller does the base GEMM, as over a quantised layer."""
    routing = lora_ops.route(slots, layers[0].num_slots)

    def linear(layer: DenseLayer, x: Tensor) -> Tensor:
        y = layer.base(x)
        lora_ops.add_lora_(y, x, layer.adapters, routing)
        return y

    return [functools.partial(linear, layer) for layer in layers]


def via_with_lora(layers: Sequence[DenseLayer], slots: Tensor) -> list[LayerCall]:
    """The caller's base GEMM again, with the adapters free to run beside it."""
    routing = lora_ops.route(slots, layers[0].num_slots)
    return [
        functools.partial(lora_ops.with_lora, layer.base, adapters=layer.adapters, routing=routing)
        for layer in layers
    ]


def single_adapter(layers: Sequence[DenseLayer], slots: Tensor) -> list[LayerCall]:
    """Slot 0 on every row, by plain GEMMs: one shrinks all slices, and one expands each."""

    def bind(layer: DenseLayer) -> LayerCall:
        a, b = torch.cat([a[0] for a in layer.adapters.a]).T, [b[0].T for b in layer.adapters.b]
        sizes = layer.out_features

        def linear(x: Tensor) -> Tensor:
            y, hidden = layer.base(x), torch.mm(x, a)
            for columns, part, b_slice in zip(y.split(sizes, 1), hidden.chunk(len(b), 1), b, strict=True):
                columns.addmm_(part, b_slice)
            return y

        return linear

    return [bind(layer) for layer in layers]


def _in_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises a weight. Runs of 128 outputs share a scale, so its codes also serve with block scales."""
    peaks = weight.abs().view(-1, SCALE_BLOCK * weight.shape[1]).amax(1).float()
    scale = peaks.repeat_interleave(SCALE_BLOCK)[:, None] / torch.finfo(torch.float8_e4m3fn).max
    return (weight / scale).to(torch.float8_e4m3fn), scale


def _quantized(weight: Tensor, quantization: str) -> tuple[Tensor, Tensor | None, PackedWeight | None]:
    """Returns a `DenseLayer`'s weight, its scale, and its packed weight."""
    if quantization == "fp8":
        return *_in_fp8(weight), None
    packed = workload.packed(weight, quantization) if quantization else None
    return weight if packed is None else packed.dequantize(weight.dtype), None, packed


class Blocks:
    """Several transformer blocks' linear layers. The base weights are kept from case to case."""

    def __init__(
        self, like: Tensor, count: int = BLOCKS, quantization: str = "", model: str = DEFAULT_MODEL
    ) -> None:
        shape = BLOCK_SHAPES[model]
        self.shape, self.count = (shape, count) if like.is_cuda else (workload.scaled_down(shape), 1)
        weights = (random_weight((sum(n), k), like) for k, n in self.shape * self.count)
        self.like, self._weights = like, [_quantized(weight, quantization) for weight in weights]
        self._layers: dict[tuple[int, ...], list[DenseLayer]] = {}  # of the last case, by its ranks

    def random_layers(self, ranks: Sequence[int], capacity: int) -> list[DenseLayer]:
        return [
            DenseLayer(weight, workload.random_adapters(*shape, ranks, capacity, self.like), scale, packed)
            for (weight, scale, packed), shape in zip(self._weights, itertools.cycle(self.shape))
        ]

    def implementations(
        self, case: Case, binders: Mapping[str, Binder], may_fail: Sequence[str] = ()
    ) -> dict[str, Implementation]:
        """Returns the base and `binders` on a case. Those that follow the slots are checked on one block."""
        if case.ranks not in self._layers:
            self._layers.clear()  # frees the old ones first
            self._layers[case.ranks] = self.random_layers(case.ranks, case.rank)
        layers, slots = self._layers[case.ranks], case.slots(self.like.device)
        x, rows = layers[0].random_input(case.rows), workload.sampled_rows(slots, _CHECKED_ROWS)
        inputs = [layer.random_input(case.rows) for layer in layers[: len(self.shape)]]
        expected = [
            reference.linear(x_in[rows], layer.weight, layer.adapters, slots[rows], None, layer.weight_scale)
            for x_in, layer in zip(inputs, layers, strict=False)
        ]

        def check(linears: Sequence[LayerCall]) -> None:
            for linear, x_in, wanted in zip(linears, inputs, expected, strict=False):
                row_error(linear(x_in)[rows], wanted, layers[0].weight_scale is not None)

        def prepare(bind: Binder) -> Variant:
            linears = bind(layers, slots)
            step = functools.partial(forward, x, layers, linears)
            return (
                Variant(step)
                if bind in (base, idle, single_adapter)
                else Variant(step, lambda: check(linears))
            )

        return {
            name: Implementation(functools.partial(prepare, bind), name in may_fail)
            for name, bind in {"base": base, **binders}.items()
        }


class Dense(SweepSuite):
    name, title, metric = "dense", "Dense", OVERHEAD
    quantization = ""

    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        model = options.block or DEFAULT_MODEL
        self.title += f", {model} block"
        super().__init__(like, options, saved)
        if self.quantization and not like.is_cuda:
            like = like.bfloat16()  # quantised weights go with 16-bit inputs, on a CPU too
        self._blocks = Blocks(like, quantization=self.quantization, model=model)

    def ours(self) -> dict[str, Binder]:
        return {
            "torch.mm": single_adapter,
            "linear": via_linear,
            "add_lora_": via_add_lora,
            "with_lora": via_with_lora,
        }

    def peers(self, case: Case) -> dict[str, Binder]:
        return {"vllm": vllm.dense, "sglang": functools.partial(sglang.dense, case=case)}

    def implementations(self, case: Case) -> tuple[Mapping[str, Implementation], int, int]:
        peers = self.peers(case) if self.has_peers else {}
        # The base layer reads x and writes y anyway, so only A and B count.
        per_rank = (
            sum(k * len(slices) + sum(slices) for k, slices in self._blocks.shape)
            * self._blocks.like.itemsize
        )
        implementations = self._blocks.implementations(case, self.ours() | peers, may_fail=list(peers))
        return implementations, self._blocks.count, per_rank * sum(case.ranks[: case.adapters])
