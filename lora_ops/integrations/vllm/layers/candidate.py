"""What a layer that may be taken over offers to the check, and what linear layers and experts share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from lora_ops import Adapters, formats


class Unsupported(Exception):
    """Its message is the reason why a layer stays on the add-on path."""


class Candidate(ABC):
    """One of vLLM's layers. The constructor raises `Unsupported` unless it knows the classes and layouts."""

    op: ClassVar[str]
    chooses_fp8_scales: bool  # for x, in place of vLLM

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.meta = layer.punica_wrapper.token_mapping_meta
        self.ranks = torch.zeros(self.meta.max_loras, dtype=torch.int32, device=layer.device)

    @abstractmethod
    def take_over(self) -> None: ...

    @abstractmethod
    def give_back(self) -> None: ...

    @abstractmethod
    def projections(self) -> list[tuple[Adapters, float]]:
        """Each one's adapters, and the `gain` of its base weight."""

    @abstractmethod
    def sample_call(self, rows: int, generator: torch.Generator) -> Callable[[], Tensor]:
        """Runs the layer on the same random rows each time, as vLLM would, without any collective."""

    def enable_slots(self, count: int) -> None:
        """The first so many, at their full rank, and no others."""
        self.ranks.zero_()
        self.ranks[:count] = self.projections()[0][0].a[0].shape[-2]


class WithRanks:
    """Notes each slot's rank, so that the kernels skip vLLM's padding, and slots that are all zeros."""

    lora_ranks: Tensor

    def reset_lora(self, index: int) -> None:
        super().reset_lora(index)  # type: ignore[misc]
        self.lora_ranks[index] = 0

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        super().set_lora(index, lora_a, lora_b)  # type: ignore[misc]
        slices = [lora_a] if isinstance(lora_a, Tensor) else lora_a
        self.lora_ranks[index] = max((a.shape[-2] for a in slices if a is not None), default=0)


def class_name(value: object) -> str:
    """With its module unless it is vLLM's, so that no other class passes for one of vLLM's."""
    kind = type(value)
    return kind.__name__ if kind.__module__.startswith("vllm.") else f"{kind.__module__}.{kind.__name__}"


def require_fast_fp8(device: torch.device) -> None:
    """On other GPUs a call of many rows would widen the whole weight first, which is slower than vLLM."""
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device)[0] != 9):
        raise Unsupported("FP8 on a GPU other than Hopper")


@contextmanager
def refusal_as_reason() -> Iterator[None]:
    """Around a call of an op on no rows, which only checks its arguments."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise Unsupported(str(error)) from error


def gain(weight: Tensor, scale: Tensor | None) -> float:
    """The root mean square of `weight @ x` for a standard normal x, or 1 for a weight of zeros."""
    norm = torch.linalg.vector_norm(formats.dequantized(weight, scale, torch.float32), dtype=torch.float32)
    return norm.item() / weight.shape[0] ** 0.5 or 1.0
