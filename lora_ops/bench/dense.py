"""The dense suite: what adapters add to the four linear layers of a Llama-3-8B block.

Routing is built once per forward pass, so it is left out for every entrant.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import lora_ops
from lora_ops import reference
from lora_ops.bench import workload
from lora_ops.bench.cases import Case
from lora_ops.bench.peers import sglang, vllm
from lora_ops.bench.race import Entrant, Entry, Race
from lora_ops.bench.workload import LLAMA_3_8B_BLOCK, BlockShape, Layer, Linear

BLOCKS = 4  # with weights of their own, so that none stays in the L2 cache
CPU_BLOCK = tuple((inputs // 8, tuple(n // 8 for n in widths)) for inputs, widths in LLAMA_3_8B_BLOCK)
_CHECKED_ROWS = 128


def random_weights(shapes: BlockShape, like: Tensor) -> list[Tensor]:
    return [workload.random_weight((sum(widths), inputs), like) for inputs, widths in shapes]


def random_layers(
    block: BlockShape, weights: Sequence[Tensor], ranks: Sequence[int], capacity: int
) -> list[Layer]:
    return [
        Layer(weight, workload.random_adapters(inputs, widths, ranks, capacity, weight))
        for weight, (inputs, widths) in zip(weights, itertools.cycle(block))
    ]


def forward(x: Tensor, layers: Sequence[Layer], linears: Sequence[Linear]) -> None:
    for layer, linear in zip(layers, linears, strict=True):
        x = linear(torch.tanh(x[:, : layer.weight.shape[1]]))  # stands for the norm or activation


def base(layers: Sequence[Layer]) -> list[Linear]:
    return [functools.partial(F.linear, weight=layer.weight) for layer in layers]


def fused(layers: Sequence[Layer], slots: Tensor) -> list[Linear]:
    """One call does the base product and the adapters."""
    routing = lora_ops.route(slots, len(layers[0].adapters.a[0]))

    def linear(layer: Layer, x: Tensor) -> Tensor:
        return lora_ops.linear(x, layer.weight, layer.adapters, routing)

    return [functools.partial(linear, layer) for layer in layers]


def added(layers: Sequence[Layer], slots: Tensor) -> list[Linear]:
    """The caller does the base product, as over a quantised layer."""
    routing = lora_ops.route(slots, len(layers[0].adapters.a[0]))

    def linear(layer: Layer, x: Tensor) -> Tensor:
        y = F.linear(x, layer.weight)
        lora_ops.add_lora_(y, x, layer.adapters, routing)
        return y

    return [functools.partial(linear, layer) for layer in layers]


def single_adapter(layers: Sequence[Layer]) -> list[Linear]:
    """Slot 0 on every row, by plain products: one shrinks all slices, and one expands each."""

    def bind(layer: Layer) -> Linear:
        a, b = torch.cat([a[0] for a in layer.adapters.a]).T, [b[0].T for b in layer.adapters.b]
        widths = [factor.shape[1] for factor in b]

        def linear(x: Tensor) -> Tensor:
            y, hidden = F.linear(x, layer.weight), torch.mm(x, a)
            for columns, part, factor in zip(y.split(widths, 1), hidden.chunk(len(b), 1), b, strict=True):
                columns.addmm_(part, factor)
            return y

        return linear

    return [bind(layer) for layer in layers]


def checker(layers: Sequence[Layer], slots: Tensor) -> Callable[[Sequence[Linear]], None]:
    rows = workload.sampled_rows(slots, _CHECKED_ROWS)
    inputs = [workload.random_input((len(slots), layer.weight.shape[1]), layer.weight) for layer in layers]
    expected = [
        reference.linear(x[rows], *layer, slots[rows]) for x, layer in zip(inputs, layers, strict=True)
    ]

    def check(linears: Sequence[Linear]) -> None:
        for linear, x, wanted in zip(linears, inputs, expected, strict=False):
            workload.row_error(linear(x)[rows], wanted)

    return check


class Dense:
    metric: Literal["tax", "us"] = "tax"

    def __init__(self, like: Tensor) -> None:
        self.title = "Dense, Llama-3-8B block" + ("" if like.is_cuda else ", scaled down")
        self._has_peers = like.is_cuda
        self._block: BlockShape = LLAMA_3_8B_BLOCK if like.is_cuda else CPU_BLOCK
        self._blocks = BLOCKS if like.is_cuda else 1
        self._weights = random_weights([*self._block] * self._blocks, like)
        self._ranks: tuple[int, ...] = ()
        self._layers: list[Layer] = []

    def race(self, case: Case) -> Race:
        if case.ranks != self._ranks:
            self._ranks, self._layers = (), []  # frees the old ones first
            self._layers = random_layers(self._block, self._weights, case.ranks, case.rank)
            self._ranks = case.ranks
        layers, like = self._layers, self._weights[0]
        slots, x = case.slots(like.device), workload.random_input((case.rows, like.shape[1]), like)
        check = checker(layers[: len(self._block)], slots)

        def plain(linears: Sequence[Linear]) -> dict[str, Entry]:
            return {"": Entry(lambda: forward(x, layers, linears))}

        def checked(linears: Sequence[Linear]) -> dict[str, Entry]:
            return {"": Entry(lambda: forward(x, layers, linears), lambda: check(linears))}

        entrants = {
            "base": Entrant(lambda: plain(base(layers))),
            "torch.mm": Entrant(lambda: plain(single_adapter(layers))),
            "linear": Entrant(lambda: checked(fused(layers, slots))),
            "add_lora_": Entrant(lambda: checked(added(layers, slots))),
        }
        if self._has_peers:
            entrants |= {
                "vllm": Entrant(lambda: checked(vllm.dense(layers, slots)), may_fail=True),
                "sglang": Entrant(lambda: checked(sglang.dense(layers, slots, case)), may_fail=True),
            }
        # The base layer reads x and writes y anyway, so only the factors count.
        per_rank = sum(inputs * len(widths) + sum(widths) for inputs, widths in self._block) * like.itemsize
        return Race(entrants, self._blocks, per_rank * sum(case.ranks[: case.adapters]))
