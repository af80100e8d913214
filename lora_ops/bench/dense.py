"""The dense suite: what adapters add to the four linear layers of a Llama-3-8B block.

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
from lora_ops import reference
from lora_ops.bench import workload
from lora_ops.bench.cases import Case
from lora_ops.bench.driver import Implementation, Variant
from lora_ops.bench.peers import sglang, vllm
from lora_ops.bench.results import OVERHEAD, Json
from lora_ops.bench.sweeps import SweepSuite
from lora_ops.bench.workload import LLAMA_3_8B_BLOCK, Layer, Linear
from lora_ops.measure.accuracy import row_error
from lora_ops.measure.random_tensors import random_weight

# Makes the calls of an implementation, given the layers and each row's slot.
Binder = Callable[[Sequence[Layer], Tensor], list[Linear]]

BLOCKS = 4  # with weights of their own, so that none stays in the L2 cache
CPU_BLOCK = tuple((k // 8, tuple(n // 8 for n in slices)) for k, slices in LLAMA_3_8B_BLOCK)
_CHECKED_ROWS = 128


def forward(x: Tensor, layers: Sequence[Layer], linears: Sequence[Linear]) -> None:
    for layer, linear in zip(layers, linears, strict=True):
        x = linear(torch.tanh(x[:, : layer.weight.shape[1]]))  # stands for the norm or activation


def base(layers: Sequence[Layer], slots: Tensor | None = None) -> list[Linear]:
    return [layer.base for layer in layers]


def fused(layers: Sequence[Layer], slots: Tensor) -> list[Linear]:
    """One call does the base GEMM and the adapters."""
    routing = lora_ops.route(slots, layers[0].num_slots)

    def linear(layer: Layer, x: Tensor) -> Tensor:
        return lora_ops.linear(x, layer.weight, layer.adapters, routing, weight_scale=layer.weight_scale)

    return [functools.partial(linear, layer) for layer in layers]


def added(layers: Sequence[Layer], slots: Tensor) -> list[Linear]:
    """The caller does the base GEMM, as over a quantised layer."""
    routing = lora_ops.route(slots, layers[0].num_slots)

    def linear(layer: Layer, x: Tensor) -> Tensor:
        y = layer.base(x)
        lora_ops.add_lora_(y, x, layer.adapters, routing)
        return y

    return [functools.partial(linear, layer) for layer in layers]


def around(layers: Sequence[Layer], slots: Tensor) -> list[Linear]:
    """The caller's base GEMM again, with the adapters free to run beside it."""
    routing = lora_ops.route(slots, layers[0].num_slots)
    return [
        functools.partial(lora_ops.with_lora, own.base, adapters=own.adapters, routing=routing)
        for own in layers
    ]


def single_adapter(layers: Sequence[Layer], slots: Tensor) -> list[Linear]:
    """Slot 0 on every row, by plain GEMMs: one shrinks all slices, and one expands each."""

    def bind(layer: Layer) -> Linear:
        a, b = torch.cat([a[0] for a in layer.adapters.a]).T, [b[0].T for b in layer.adapters.b]
        sizes = layer.out_features

        def linear(x: Tensor) -> Tensor:
            y, hidden = layer.base(x), torch.mm(x, a)
            for columns, part, own in zip(y.split(sizes, 1), hidden.chunk(len(b), 1), b, strict=True):
                columns.addmm_(part, own)
            return y

        return linear

    return [bind(layer) for layer in layers]


def _in_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """With one scale for each 128 outputs, so that the same codes serve with block scales."""
    peaks = weight.abs().view(-1, SCALE_BLOCK * weight.shape[1]).amax(1).float()
    scale = peaks.repeat_interleave(SCALE_BLOCK)[:, None] / torch.finfo(torch.float8_e4m3fn).max
    return (weight / scale).to(torch.float8_e4m3fn), scale


class Blocks:
    """The base weights, which are kept from case to case."""

    def __init__(self, like: Tensor, count: int = BLOCKS, is_fp8: bool = False) -> None:
        self.shape, self.count = (LLAMA_3_8B_BLOCK, count) if like.is_cuda else (CPU_BLOCK, 1)
        weights = (random_weight((sum(n), k), like) for k, n in self.shape * self.count)
        self.like, self._weights = like, [_in_fp8(own) if is_fp8 else (own, None) for own in weights]
        self._layers: dict[tuple[int, ...], list[Layer]] = {}  # of the last case, by its ranks

    def random_layers(self, ranks: Sequence[int], capacity: int) -> list[Layer]:
        return [
            Layer(weight, workload.random_adapters(*shape, ranks, capacity, self.like), scale)
            for (weight, scale), shape in zip(self._weights, itertools.cycle(self.shape))
        ]

    def implementations(
        self, case: Case, binders: Mapping[str, Binder], may_fail: Sequence[str] = ()
    ) -> dict[str, Implementation]:
        """The base's and these. The first block of each is checked, unless it ignores the slots."""
        if case.ranks not in self._layers:
            self._layers.clear()  # frees the old ones first
            self._layers[case.ranks] = self.random_layers(case.ranks, case.rank)
        layers, slots = self._layers[case.ranks], case.slots(self.like.device)
        x, rows = layers[0].random_input(case.rows), workload.sampled_rows(slots, _CHECKED_ROWS)
        inputs = [layer.random_input(case.rows) for layer in layers[: len(self.shape)]]
        expected = [
            reference.linear(own[rows], layer.weight, layer.adapters, slots[rows], None, layer.weight_scale)
            for own, layer in zip(inputs, layers, strict=False)
        ]

        def check(linears: Sequence[Linear]) -> None:
            for linear, own, wanted in zip(linears, inputs, expected, strict=False):
                row_error(linear(own)[rows], wanted, layers[0].weight_scale is not None)

        def prepare(bind: Binder) -> Variant:
            linears = bind(layers, slots)
            step = functools.partial(forward, x, layers, linears)
            return Variant(step) if bind in (base, single_adapter) else Variant(step, lambda: check(linears))

        return {
            name: Implementation(functools.partial(prepare, bind), name in may_fail)
            for name, bind in {"base": base, **binders}.items()
        }


class Dense(SweepSuite):
    name, title, metric = "dense", "Dense, Llama-3-8B block", OVERHEAD
    is_fp8 = False

    def __init__(self, like: Tensor, options: argparse.Namespace, saved: Json) -> None:
        super().__init__(like, options, saved)
        # FP8 weights go with 16-bit inputs, on a CPU too.
        self._blocks = Blocks(
            like.bfloat16() if self.is_fp8 and not like.is_cuda else like, is_fp8=self.is_fp8
        )

    def ours(self) -> dict[str, Binder]:
        return {"torch.mm": single_adapter, "linear": fused, "add_lora_": added, "with_lora": around}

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
