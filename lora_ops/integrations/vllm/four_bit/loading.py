"""Packs a layer's 4-bit weights just before vLLM repacks them, and keeps them current through reloads."""

import functools
import weakref
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from lora_ops import PackedWeight
from lora_ops.integrations.engine.check import Unsupported
from lora_ops.integrations.engine.decision import describe
from lora_ops.integrations.engine.hardware import require_hopper
from lora_ops.integrations.vllm.four_bit import checkpoints
from lora_ops.integrations.vllm.plugin import logger

# Of the host's memory, the share that waiting weights leave free.
_RESERVE = 0.2


class Projection(NamedTuple):
    """A weight and its bias. The bias is a copy, since Marlin permutes vLLM's."""

    weight: PackedWeight
    bias: Tensor | None

    def to(self, device: torch.device) -> "Projection":
        return Projection(self.weight.to(device), None if self.bias is None else self.bias.to(device))

    def tensors(self) -> list[Tensor]:
        return [self.weight.words, self.weight.scales, *([] if self.bias is None else [self.bias])]


# Whether vLLM is loading a model that is about to get LoRA layers.
_is_loading = False
# By vLLM's base layer: its projections in host memory, or the reason why it has none.
_waiting: weakref.WeakKeyDictionary[Any, list[Projection] | str] = weakref.WeakKeyDictionary()


def begin() -> None:
    """Packs the weights that vLLM loads from now until `end`."""
    global _is_loading
    _hook_constructors()
    _is_loading = True


def end() -> None:
    """Drops the weights that no layer has claimed."""
    global _is_loading
    _is_loading = False
    _waiting.clear()


def is_waiting(base: Any) -> bool:
    return base in _waiting


def claim(base: Any, device: torch.device) -> list[Projection]:
    """Returns a waiting layer's projections on the device, or raises `Unsupported`."""
    found = _waiting.pop(base)
    if isinstance(found, str):
        raise Unsupported(found)
    for parameter in _weight_parameters(base):
        if parameter.device.type != device.type or getattr(parameter, "_vllm_is_uva_offloaded", False):
            raise Unsupported("4-bit weights that are offloaded")
    return [projection.to(device) for projection in found]


def make_only_copy(base: Any, projections: list[Projection]) -> None:
    """Frees vLLM's copy of a layer's weights. A reload will write into `projections`."""
    base.lora_ops_projections = projections
    for parameter in _weight_parameters(base):
        parameter.data = parameter.data.new_empty(0)


def _weight_parameters(base: Any) -> list[Tensor]:
    """Returns the codes, scales and zero points, under whichever names vLLM's kernel has left them."""
    return [
        parameter
        for name, parameter in base.named_parameters(recurse=False)
        if parameter.dim() > 1 and not name.endswith(("bias", "shape"))
    ]


def _spare_host_bytes() -> float:
    """Returns how much more this process may take, within its container's limit too."""
    memory, group = psutil.virtual_memory(), Path("/sys/fs/cgroup")
    spare = memory.available - _RESERVE * memory.total
    for limit_file, stat_file, field in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        with suppress(OSError, ValueError, KeyError):  # no such limit
            used = dict(line.split() for line in (group / stat_file).read_text().splitlines())[field]
            spare = min(spare, (1 - _RESERVE) * int((group / limit_file).read_text()) - int(used))
    return spare


def _process(
    base: Any, process: Callable[[], None], readers: Mapping[str, Callable[[], PackedWeight]]
) -> None:
    """Runs vLLM's `process`. `readers` has one for each projection, under the name of its bias."""

    def read() -> dict[str, Projection]:
        biases = {name: getattr(base, name, None) for name in readers}
        return {
            name: Projection(readers[name](), None if bias is None else bias.data.clone())
            for name, bias in biases.items()
        }

    if (served := getattr(base, "lora_ops_projections", None)) is not None:
        for old, new in zip(served, read().values(), strict=True):
            # In place, since CUDA graphs hold the addresses.
            for target, source in zip(old.tensors(), new.tensors(), strict=False):
                target.copy_(source)
        process()
        make_only_copy(base, served)
        return
    found: dict[str, Projection] = {}
    if _is_loading:
        try:
            require_hopper(_weight_parameters(base)[0].device, "4-bit weights", serves_cpu=False)
            if sum(parameter.nbytes for parameter in _weight_parameters(base)) > _spare_host_bytes():
                raise Unsupported("too little host memory to hold 4-bit weights until the check")
            found = {name: projection.to(torch.device("cpu")) for name, projection in read().items()}
        except Exception as error:
            logger.debug("lora-ops does not pack a layer", exc_info=True)
            _waiting[base] = describe(error)
    process()
    if found:  # vLLM has dropped any bias that the checkpoint lacks
        _waiting[base] = [
            one._replace(bias=None) if getattr(base, name, None) is None else one
            for name, one in found.items()
        ]


def _process_linear(kernel: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    process = functools.partial(type(kernel).process_weights_after_loading, kernel, layer, *args, **kwargs)
    _process(layer, process, {"bias": functools.partial(checkpoints.linear_weight, kernel, layer)})


def _process_experts(method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    process = functools.partial(type(method).process_weights_after_loading, method, layer, *args, **kwargs)
    read = functools.partial(checkpoints.expert_weight, method, layer)
    _process(layer, process, {f"{name}_bias": functools.partial(read, name) for name in ("w13", "w2")})


def _hook_new_instances(base_class: Any, process: Callable[..., None], names: Container[str] | None) -> None:
    """Gives `process` to each new instance of the subclasses with these names, or of all."""
    construct = base_class.__init__

    @functools.wraps(construct)
    def construct_and_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if _is_loading and (names is None or type(self).__name__ in names):
            self.process_weights_after_loading = functools.partial(process, self)

    base_class.__init__ = construct_and_hook


@functools.cache
def _hook_constructors() -> None:
    from vllm.model_executor.kernels.linear import MPLinearKernel
    from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

    _hook_new_instances(MPLinearKernel, _process_linear, None)
    _hook_new_instances(FusedMoEMethodBase, _process_experts, checkpoints.EXPERT_LAYOUTS)
