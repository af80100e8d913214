"""The dense suite on 4-bit weights. Its base holds their values in 16 bits, so overheads go below zero."""

import functools
from collections.abc import Sequence

from torch import Tensor

import lora_ops
from lora_ops.bench.cases import Case
from lora_ops.bench.dense import Binder, Dense, idle, via_linear
from lora_ops.bench.peers import vllm
from lora_ops.bench.workload import DenseLayer, LayerCall


def via_machete(layers: Sequence[DenseLayer], slots: Tensor) -> list[LayerCall]:
    """`with_lora` around vLLM's INT4 GEMM."""
    routing = lora_ops.route(slots, layers[0].num_slots)
    return [
        functools.partial(
            lora_ops.with_lora, vllm.machete(layer.packed), adapters=layer.adapters, routing=routing
        )
        for layer in layers
        if layer.packed
    ]


class Nf4(Dense):
    name, title, quantization = "nf4", "NF4", "nf4"

    def ours(self) -> dict[str, Binder]:
        return {"idle": idle, "linear": via_linear}

    def peers(self, case: Case) -> dict[str, Binder]:
        return {}


class Int4(Nf4):
    name, title, quantization = "int4", "INT4", "int4"

    def peers(self, case: Case) -> dict[str, Binder]:
        return {"machete": via_machete}
