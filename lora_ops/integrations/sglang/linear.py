"""SGLang's linear LoRA layers: on `linear`, or on the add-on path."""

import itertools
from collections.abc import Callable

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from torch import Tensor

import lora_ops
from fake_impls import checks
from lora_ops import Adapters
from lora_ops.integrations.engine import fp8, samples
from lora_ops.integrations.engine.check import Unsupported, refusal_as_reason
from lora_ops.integrations.engine.switch import ADD_ON
from lora_ops.integrations.sglang.candidate import SCALING, LayerCandidate, Site
from lora_ops.integrations.sglang.steps import Batch

CLASSES = (
    "ColumnParallelLinearWithLoRA",
    "MergedColumnParallelLinearWithLoRA",
    "QKVParallelLinearWithLoRA",
    "RowParallelLinearWithLoRA",
    "ReplicatedLinearWithLoRA",
)


class LinearAddOn(LayerCandidate):
    """The adapters that it loads have the size of the whole layer, and SGLang cuts out the shard."""

    way = ADD_ON
    worker: int
    workers: int

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        layer = site.layer
        if site.name.endswith("kv_b_proj"):
            raise Unsupported("kv_b_proj, whose rows are not the batch's tokens")
        self.widths = [end - start for start, end in itertools.pairwise(layer.lora_offsets)]
        if len(self.widths) > checks.MAX_SLICES:
            raise Unsupported(f"more than {checks.MAX_SLICES} slices")
        if len(self.widths) < getattr(layer, "n_slices", 1):
            raise Unsupported("adapters on a part of a fused layer")
        self.a, self.b = layer.lora_a.chunk(len(self.widths), 1), layer.lora_b.split(self.widths, 1)
        is_replicated = type(layer).__name__.startswith("Replicated")
        self.worker, self.workers = (0, 1) if is_replicated else get_group_rank_size(self.base.tp_group)

    def serve(self, x: Tensor, base_fn: Callable[[], Tensor], batch: Batch) -> Tensor:
        """Returns this worker's result, before any collective."""
        adapters = Adapters(self.a, self.b, batch.scaling, batch.ranks)
        return lora_ops.with_lora(lambda _: base_fn(), x, adapters, batch.tokens.routing)

    def install(self) -> None:
        self.layer.lora_ops_call = self.serve

    def uninstall(self) -> None:
        self.layer.lora_ops_call = None

    def sample(self, rows: int) -> tuple[Tensor, ...]:
        return (samples.linear_input(self, (rows, self.a[0].shape[-1]), self.a[0].dtype, self.base),)

    def call(self, sample: tuple[Tensor, ...]) -> Tensor:
        return self.layer(*sample)[0]

    def load_adapters(self, sample: tuple[Tensor, ...], base_output: Tensor) -> None:
        layer, rank, gain = self.layer, self.b[0].shape[-1], samples.gain(sample[0], base_output)
        # SGLang's loader takes one B for all slices, so only the first of these is used.
        b_shapes = [(self.base.output_size, rank)] * len(self.a)
        whole = samples.random_adapters(
            self, (rank, self.base.input_size), b_shapes, self.a[0].dtype, gain / SCALING
        )
        for index, slot in enumerate(self.slots):
            a, b = samples.factors(whole, index)
            self.load(slot, len(a[0]), {"lora_A": torch.cat(a), "lora_B": b[0]})
        a = [torch.stack([layer.slice_lora_a_weights(matrix) for matrix in slots]) for slots in whole.a]
        shards = torch.stack([layer.slice_lora_b_weights(matrix) for matrix in whole.b[0]])
        self.adapters = whole._replace(a=a, b=shards.split(self.widths, 1))

    def term(self, sample: tuple[Tensor, ...], choice: Tensor) -> Tensor:
        return SCALING * samples.linear_term(
            sample[0], self.adapters, choice, self.base, self.worker, self.workers
        )


class LinearTakeover(LinearAddOn):
    way = "linear"

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        base, method = self.base, type(self.base.quant_method).__name__
        self.layout = fp8.layout_of(base) if fp8.is_fp8(base) else None
        if self.layout is None and method != "UnquantizedLinearMethod":
            raise Unsupported(f"quantised by {method}")
        # Of workers whose outputs are summed, only the first adds the bias.
        is_added_elsewhere = self.worker > 0 and type(self.layer).__name__.startswith("Row")
        self.adds_bias = not (base.skip_bias_add or is_added_elsewhere)
        with refusal_as_reason():
            self.serve(self.a[0].new_empty((0, self.a[0].shape[-1])), NotImplemented, self.steps.batch)

    def serve(self, x: Tensor, base_fn: Callable[[], Tensor], batch: Batch) -> Tensor:
        base, adapters = self.base, Adapters(self.a, self.b, batch.scaling, batch.ranks)
        weight, scale = (base.weight, None) if self.layout is None else self.layout.weight_and_scale(base)
        bias = base.bias if self.adds_bias else None
        return lora_ops.linear(x, weight, adapters, batch.tokens.routing, bias, scale)
