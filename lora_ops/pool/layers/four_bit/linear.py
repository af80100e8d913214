"""A linear layer on a packed weight."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.core.autocast import autocast_dtype
from lora_ops.functional import Adapters, linear, route
from lora_ops.ops.fixed_adapters import FixedAdapters
from lora_ops.packed_weight import PackedWeight
from lora_ops.pool import torch_internals
from lora_ops.pool.choice.request import NO_ADAPTER
from lora_ops.pool.choice.rows import Rows
from lora_ops.pool.layers import parents
from lora_ops.pool.layers.base import AdaptedLayer, Base, Update, Values
from lora_ops.pool.layers.four_bit.bitsandbytes import Bitsandbytes
from lora_ops.pool.layers.four_bit.compressed_tensors import CompressedLinear
from lora_ops.pool.layers.four_bit.packed_module import PackedModule
from lora_ops.pool.layers.linear import FusedLinear
from lora_ops.pool.layers.lora_weights import LoraSlots, LoraWeights
from lora_ops.pool.layers.obstacles import Obstacle, activations_dtype, check_present

_IDLE_RANK = 16
# By size, dtype and device. The layers of all pools share them, since nothing reads or writes them.
_ZEROS: "weakref.WeakValueDictionary[tuple[object, ...], Tensor]" = weakref.WeakValueDictionary()


class PackedLinear(FusedLinear):
    """`linear` runs it in every call, since its own forward has lost its weight."""

    takes_weights = True

    def __init__(
        self, path: str, module: Any, max_rank: int, dtype: torch.dtype, packed: PackedModule
    ) -> None:
        super().__init__(path, module, LoraSlots(module.out_features, module.in_features, max_rank, dtype))
        self.packed = packed

    def _note_forward(self) -> None:
        super()._note_forward()
        self.original, self._is_hooked = self._without_adapters, hasattr(self.module, "_hf_hook")

    @classmethod
    def of(cls, model: nn.Module, path: str, max_rank: int) -> "PackedLinear | None":
        module = model.get_submodule(path)
        layout = next((kind() for kind in (Bitsandbytes, CompressedLinear) if kind.takes(module)), None)
        if layout is None or parents.readers(model, path):
            return None
        check_present(*module.parameters())
        # QLoRA often widens the rest of a model, and still has bitsandbytes multiply in 16 bits.
        if (dtype := activations_dtype(module, model)) == torch.float32:
            dtype = getattr(module, "compute_dtype", None) or dtype
        return cls(path, module, max_rank, dtype, PackedModule(model, path, layout))

    @torch.inference_mode(False)
    def install(self) -> None:
        self.packed.take()
        out_features, in_features, _, dtype, *_ = self.lora
        if not hasattr(self.module, "weight"):  # Models ask a weight for its dtype or device.
            self.packed.hide("weight", torch.Size([out_features, in_features]), dtype)
        # The op always takes adapters. These have one slot, which is switched off.
        size = _IDLE_RANK * max(out_features, in_features)
        self._zeros = _ZEROS.setdefault(
            (size, dtype, self.device), torch.zeros(size, dtype=dtype, device=self.device)
        )
        a = self._zeros[: _IDLE_RANK * in_features].view(1, _IDLE_RANK, in_features)
        b = self._zeros[: _IDLE_RANK * out_features].view(1, out_features, _IDLE_RANK)
        scaling, ranks = (a.new_zeros(1, dtype=kind) for kind in (torch.float32, torch.int32))
        self._idle = Adapters([a], [b], scaling, ranks)
        self._fixed_idle = FixedAdapters([a], [b], scaling, ranks)

    def uninstall(self) -> None:
        self.packed.give_back()

    @property
    def base_bytes(self) -> int:
        return self.packed.nbytes

    def operands(self) -> tuple[PackedWeight, Tensor | None]:
        self.packed.check_unreplaced()
        weight, bias = self.packed.weights["weight"], self.module.bias
        self.check_unmoved(weight.words, weight.words.dtype)
        return weight, bias if bias is None or bias.dtype == self.lora.dtype else bias.to(self.lora.dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """As the libraries' layers do, it takes an input of any float dtype, and returns that dtype."""
        x = args[0] if args else next(iter(kwargs.values()))
        if x.dtype == self.lora.dtype or autocast_dtype(x.device) is not None:
            return super().forward(x)
        return super().forward(x.to(self.lora.dtype)).to(x.dtype)

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        return self.affine(rows, self.fused(rows, inputs[0]) if self.needs("rank") else base())

    def rehearse(self, rows: Rows, x: Tensor) -> Tensor | None:
        return self.fused(rows, x) if self.needs("rank") else self._with_idle(x, self._idle_routing(x))

    def _without_adapters(self, x: Tensor) -> Tensor:
        x = x.to(self.device) if self._is_hooked else x
        if torch_internals.is_tracing():
            return self._with_idle(x, self._idle_routing(x))
        row_map = self.selection.local.state.row_map
        routings, key = {} if row_map is None else row_map.idle_routings, (x.shape[:-1], self.device)
        if (routing := routings.get(key)) is None:
            routing = routings[key] = self._idle_routing(x)
        weight, bias = self.operands()
        y = self._fixed_idle.linear(x, weight.words, weight.scales, weight.packing, bias, routing)
        return self._with_idle(x, routing) if y is None else y

    def _with_idle(self, x: Tensor, routing: Tensor) -> Tensor:
        weight, bias = self.operands()
        return linear(x, weight, self._idle, routing, bias)

    def _idle_routing(self, x: Tensor) -> Tensor:
        return route(x.new_full((x.numel() // x.shape[-1],), NO_ADAPTER, dtype=torch.int32), 1)

    def row_norms(self, lora_weights: LoraWeights, weight: Tensor | None) -> Tensor:
        return super().row_norms(lora_weights, self.operands()[0].dequantize(self.lora.dtype))

    def columns(self, start: int, stop: int) -> Tensor:
        return self.operands()[0].dequantize(self.lora.dtype)[:, start:stop]

    def check_replaceable(self, name: str) -> None:
        if name != "bias":
            raise Obstacle("it is quantised")

    def replacement(self, weight: Tensor) -> Values:
        raise ValueError(f"{self.path} is quantised, so its weight cannot be replaced")

    def with_copy(self, values: Values) -> Values:
        return self.replacement(self.module.weight)

    def updates(self, values: Values) -> Iterator[Update]:
        return AdaptedLayer.updates(self, values)
