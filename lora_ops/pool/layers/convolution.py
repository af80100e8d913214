"""The convolutions of diffusers' models. LoRA on one is LoRA on a linear layer whose rows are the patches."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_ops.pool.choice.rows import Rows
from lora_ops.pool.layers.base import Base, SavedLora, Values
from lora_ops.pool.layers.linear import plus_lora
from lora_ops.pool.layers.lora_weights import LoraSlots
from lora_ops.pool.layers.matrix import MatrixLayer
from lora_ops.pool.layers.obstacles import Obstacle, check_weight
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.keys import Entry, Parts

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Convolution(MatrixLayer):
    """The module keeps its own forward, and the adapters are added onto the result."""

    def __init__(self, path: str, module: Any, max_rank: int) -> None:
        weight = module.weight
        super().__init__(path, module, LoraSlots(len(weight), weight[0].numel(), max_rank, weight.dtype))
        ones = (1,) * len(module.kernel_size)
        # How PEFT shapes each tensor. -1 stands for the rank.
        self._shapes = {
            keys.A: (-1, *weight.shape[1:]),
            keys.B: (len(weight), -1, *ones),
            keys.MAGNITUDE: (1, len(weight), *ones),
        }

    @classmethod
    def of(cls, model: nn.Module, path: str, max_rank: int) -> "Convolution | None":
        module: Any = model.get_submodule(path)
        # Elsewhere their adapters are rare, and their parents often only read their weights.
        if not isinstance(module, CONVOLUTIONS) or not _is_in_diffusers(model, path):
            return None
        if all(type(module).forward is not kind.forward for kind in CONVOLUTIONS):
            raise Obstacle(f"{type(module).__name__} has a forward of its own")
        if module.groups != 1 or isinstance(module.padding, str):
            raise Obstacle("it is a convolution with groups, or with a word for its padding")
        check_weight(module.weight)
        return cls(path, module, max_rank)

    def as_matrix(self, weight: Tensor) -> Tensor:
        return weight.flatten(1)

    def check_replaceable(self, name: str) -> None:
        if name != "bias":
            raise Obstacle(f"the pool keeps no copies of a convolution's {name}")

    def read(self, found: list[Parts], replaced: Values, config: Config, max_rank: int) -> Values:
        for parts in found:
            for part, shape in self._shapes.items():
                if parts.get(part) is not None:
                    entry = parts.take(part)
                    sizes = [config.rank.at(*parts.spellings) if size < 0 else size for size in shape]
                    tensor = entry.checked(sizes, torch.float32, "this convolution and the config's rank")
                    parts.add(part, Entry(entry.key, tensor.flatten(0 if part == keys.MAGNITUDE else 1)))
        return super().read(found, replaced, config, max_rank)

    def saved_loras(self, values: Values) -> Iterator[SavedLora]:
        for saved in super().saved_loras(values):
            parts = {key.removeprefix(f"{self.path}."): tensor for key, tensor in saved.tensors.items()}
            shaped = {f"{self.path}.{part}": tensor for part, tensor in self._shaped(parts).items()}
            yield saved._replace(tensors=shaped)

    def saved_others(self, values: Values, config: Config) -> tuple[Values, Values]:
        lora, replaced = super().saved_others(values, config)
        return self._shaped(lora), replaced

    def _shaped(self, parts: Values) -> Values:
        return {part: tensor.reshape(self._shapes.get(part, tensor.shape)) for part, tensor in parts.items()}

    def rehearse(self, rows: Rows, x: Tensor) -> Tensor | None:
        return None

    def shape_of_rows(self, x: Tensor) -> Sequence[int]:
        module = self.module
        if x.dim() != module.weight.dim():
            raise ValueError(f"{self.path} needs an input with a batch dimension, got {list(x.shape)}")
        axes = zip(x.shape[2:], module.padding, self._spans(), module.stride, strict=True)
        return x.shape[0], math.prod([(size + 2 * pad - span) // step + 1 for size, pad, span, step in axes])

    def adapted(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        self.check_unmoved(self.module.weight, self.lora.dtype)
        y = base()
        by_patch = y.movedim(1, -1).contiguous()
        if self.needs("rank"):
            by_patch = plus_lora(self, rows, by_patch, self._patches(inputs[0]))
        result = self.affine(rows, by_patch).movedim(-1, 1)
        return result.contiguous() if y.is_contiguous() else result

    def with_dora_dropout(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        if self.module.training:
            raise ValueError(f"{self.path} is a convolution, which cannot be trained with DoRA and dropout")
        return self.adapted(rows, base, *inputs)

    def _spans(self) -> list[int]:
        """How much of the input the kernel covers along each axis."""
        axes = zip(self.module.kernel_size, self.module.dilation, strict=True)
        return [(size - 1) * dilation + 1 for size, dilation in axes]

    def _patches(self, x: Tensor) -> Tensor:
        """Returns [batch, *positions, K], with each patch in the order of the flattened weight."""
        module = self.module
        if any(module.padding):
            padding = [pad for pad in reversed(module.padding) for _ in range(2)]
            x = F.pad(x, padding, "constant" if module.padding_mode == "zeros" else module.padding_mode)
        for axis, span in enumerate(self._spans()):
            x = x.unfold(2 + axis, span, module.stride[axis])[..., :: module.dilation[axis]]
        channels = 1 + len(module.kernel_size)
        return x.movedim(1, channels).flatten(channels).contiguous()


def _is_in_diffusers(model: nn.Module, path: str) -> bool:
    steps = path.split(".")
    owners = (model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps)))
    return any(kind.__module__.startswith("diffusers.") for owner in owners for kind in type(owner).__mro__)
