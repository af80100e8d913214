"""vLLM's linear LoRA layers: on `linear`, or on the add-on path."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import lora_ops
from fake_impls import checks
from lora_ops import Adapters, PackedWeight
from lora_ops.integrations.engine import samples
from lora_ops.integrations.engine.check import Unsupported, refusal_as_reason
from lora_ops.integrations.engine.fp8 import Fp8Layout, is_fp8, layout_of
from lora_ops.integrations.vllm import linear_ops
from lora_ops.integrations.vllm.calls import weights_of
from lora_ops.integrations.vllm.interface import class_name
from lora_ops.integrations.vllm.layers import fp8, mla
from lora_ops.integrations.vllm.layers.candidate import LayerCandidate, WithRanks
from lora_ops.integrations.vllm.metadata import Metadata

CLASSES = (
    "ColumnParallelLinearWithLoRA",
    "MergedColumnParallelLinearWithLoRA",
    "MergedColumnParallelLinearVariableSliceWithLoRA",
    "QKVParallelLinearWithLoRA",
    "MergedQKVParallelLinearWithLoRA",
    "RowParallelLinearWithLoRA",
    "ReplicatedLinearWithLoRA",
    "MLAKVBProjWithLoRA",
)
SHARDED_CLASSES = tuple(name.replace("WithLoRA", "WithShardedLoRA") for name in CLASSES)
# A subclass of these may have a forward of its own, which does more than the check would see.
_BASE_LAYERS = (
    "ColumnParallelLinear",
    "MergedColumnParallelLinear",
    "QKVParallelLinear",
    "RowParallelLinear",
    "ReplicatedLinear",
    "GateLinear",
)
# Each is `F.linear`, which is what a batch with no adapter gets here.
_PLAIN_GEMMS = ("cuda_unquantized_gemm", "cpu_unquantized_gemm", "default_unquantized_gemm")


class LinearAddOn(LayerCandidate):
    """The adapters that it loads have the size of the whole layer, and vLLM cuts out this worker's shard."""

    def __init__(self, layer: Any, metadata: Metadata) -> None:
        super().__init__(layer, metadata)
        if len(layer.lora_a_stacked) > checks.MAX_SLICES:
            raise Unsupported(f"more than {checks.MAX_SLICES} slices")
        self.base, self.is_sharded = layer.base_layer, class_name(layer) in SHARDED_CLASSES
        self.is_row = class_name(layer).startswith("Row")

    def sample(self, rows: int) -> tuple[Tensor, ...]:
        width = self.layer.lora_a_stacked[0].shape[-1]
        return (samples.linear_input(self, (rows, width), self.base.params_dtype, self.base),)

    def call(self, sample: tuple[Tensor, ...]) -> Tensor:
        result = self.layer(*sample)
        return result if isinstance(result, Tensor) else result[0]

    def load_adapters(self, sample: tuple[Tensor, ...], base_output: Tensor) -> None:
        layer, base, stacked = self.layer, self.base, self.layer.lora_b_stacked
        rank = stacked[0].shape[-1]
        is_merged = type(layer).__name__.startswith("Merged")
        b_shapes = [(width, rank) for width in (base.output_sizes if is_merged else [base.output_size])]
        gain = samples.gain(sample[0], base_output)
        whole = samples.random_adapters(
            self, (rank, base.input_size), b_shapes, stacked[0].dtype, gain, has_full_ranks=self.is_sharded
        )
        for index, slot in enumerate(self.slots):
            a, b = samples.factors(whole, index)
            layer.set_lora(slot, *((a, b) if is_merged else (a[0], b[0])))
        self.adapters = whole if layer.tp_size == 1 else self._shard(whole, is_merged)

    def _shard(self, whole: Adapters, is_merged: bool) -> Adapters:
        """Returns this worker's part of the adapters, as it acts while the collectives have no peers."""

        def cut(slice_factor: Any, slices: Any) -> list[Tensor]:
            by_adapter = zip(*slices, strict=True)
            shards = [slice_factor([*one]) if is_merged else [slice_factor(*one)] for one in by_adapter]
            return [torch.stack(matrices) for matrices in zip(*shards, strict=True)]

        layer = self.layer
        a, b = cut(layer.slice_lora_a, whole.a), cut(layer.slice_lora_b, whole.b)
        if self.is_sharded and self.is_row:  # each worker expands into its own columns
            width = b[0].shape[1]
            b = [F.pad(b[0], (0, 0, layer.tp_rank * width, (layer.tp_size - 1 - layer.tp_rank) * width))]
        elif self.is_sharded:  # each worker shrinks some ranks, and gathers the others
            a = [matrix.repeat(1, layer.tp_size, 1) for matrix in a]
        return whole._replace(a=a, b=b)

    def term(self, sample: tuple[Tensor, ...], choice: Tensor) -> Tensor:
        layer = self.layer
        return samples.linear_term(sample[0], self.adapters, choice, self.base, layer.tp_rank, layer.tp_size)

    def check_other_calls(self, choice: Tensor) -> None:
        if mla.is_absorbed(self.layer):
            mla.check_absorbed_projections(self, self.layer, self.adapters, choice)


class _Linear(WithRanks):
    base_layer: Any
    fp8_layout: Fp8Layout | None
    shares_quantizer: bool
    lora_a_views: list[Tensor]
    lora_b_views: list[Tensor]
    punica_wrapper: Any

    def apply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        base, layout = self.base_layer, self.fp8_layout
        lora = self.lora_a_views, self.lora_b_views, self.lora_ranks, self.punica_wrapper.tokens.routing
        if layout is None:
            return torch.ops.lora_vllm._linear.default(x, base.weight, bias, *lora)
        rows, (weight, scale) = x.flatten(0, -2), layout.weight_and_scale(base)
        quantized = fp8.quantized(base, rows) if self.shares_quantizer else (None, None)
        y = torch.ops.lora_vllm._fp8_linear.default(rows, weight, bias, *lora, scale, *quantized)
        return y.view(*x.shape[:-1], weight.shape[0])

    def has_no_lora(self) -> bool:
        return bool(self.punica_wrapper.tokens.is_idle)

    def base_output(self, x: Tensor, bias: Tensor | None, quantized: tuple[Tensor, Tensor] | None) -> Tensor:
        return fp8.base_output(self.base_layer, x, bias, quantized)


def _fp8_layout_of(base: Any) -> Fp8Layout | None:
    """Returns None for a 16-bit weight, and raises `Unsupported` for a layer that `linear` should not run."""
    if fp8.kernel_of(base) is not None and is_fp8(base):
        return layout_of(base)
    if class_name(base.quant_method) != "UnquantizedLinearMethod":
        raise Unsupported(f"quantised by {class_name(fp8.method_of(base))}")
    gemm = getattr(base.quant_method, "_gemm_impl", None)
    is_plain = gemm is None or getattr(gemm, "__name__", None) in _PLAIN_GEMMS
    if not is_plain or getattr(base, "use_skinny_gemm", False):
        raise Unsupported("vLLM has a GEMM of its own for it")
    return None


class WholeLinear(LinearAddOn):
    """What the ways that run a layer on `linear` share."""

    way = "linear"

    def __init__(self, layer: Any, metadata: Metadata) -> None:
        if class_name(layer) in SHARDED_CLASSES:
            raise Unsupported("fully sharded")
        super().__init__(layer, metadata)
        if class_name(self.base) not in _BASE_LAYERS:
            raise Unsupported(f"base layer {class_name(self.base)}")
        if getattr(self.base, "out_dtype", None) not in (None, self.base.params_dtype):
            raise Unsupported(f"output in {self.base.out_dtype}")
        with refusal_as_reason():
            self.views = Adapters(
                weights_of("a", layer.lora_a_stacked), weights_of("b", layer.lora_b_stacked)
            )

    def require_accepted(
        self, weight: Tensor | PackedWeight, bias: Tensor | None, scale: Tensor | None = None
    ) -> None:
        """Raises `Unsupported` if `linear` refuses these with the layer's adapters."""
        x = self.ranks.new_empty((0, self.views.a[0].shape[-1]), dtype=self.base.params_dtype)
        with refusal_as_reason():
            lora_ops.linear(x, weight, self.views, self.metadata.tokens.routing, bias, scale)

    def install(self) -> None:
        self.layer.lora_a_views, self.layer.lora_b_views = self.views.a, self.views.b
        super().install()


class LinearTakeover(WholeLinear):
    """For 16-bit and FP8 weights. With `shares_quantizer`, vLLM quantises x, and otherwise `linear` does."""

    mixin = _Linear

    def __init__(self, layer: Any, metadata: Metadata, shares_quantizer: bool) -> None:
        super().__init__(layer, metadata)
        base, self.layout = self.base, _fp8_layout_of(self.base)
        if shares_quantizer and (self.layout is None or not fp8.may_share_quantizer(base)):
            raise Unsupported("no quantiser to share")
        self.shares_quantizer, self.variant = shares_quantizer, (self.layout, shares_quantizer)
        weight, scale = (base.weight, None) if self.layout is None else self.layout.weight_and_scale(base)
        self.require_accepted(weight, base.bias, scale)

    def install(self) -> None:
        self.layer.fp8_layout, self.layer.shares_quantizer = self.layout, self.shares_quantizer
        super().install()
        linear_ops.add_layer(self.layer)

    def uninstall(self) -> None:
        linear_ops.remove_layer(self.layer)
        super().uninstall()
