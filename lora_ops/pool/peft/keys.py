"""PEFT's keys, and the checks that every tensor under one must pass."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

PREFIX = "base_model.model."
A, B, BIAS, MAGNITUDE = "lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_magnitude_vector"
EMBEDDING_A, EMBEDDING_B = "lora_embedding_A", "lora_embedding_B"
TOKEN_ROWS = "trainable_tokens_delta"
# The paths of a file from before transformers fused the experts.
ONE_EXPERT = re.compile(r"(?P<experts>.+)\.(?P<index>[0-9]{1,9})\.(?P<projection>(gate|up|down)_proj|w[123])")

# torch.compile, activation checkpointing and FSDP add these steps to a path, and DDP adds `module` in front.
_TORCH_STEPS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PREFIX = re.compile(r"^(?:(?:_orig_mod|module)\.)*base_model\.(?:_orig_mod\.)?model\.")
# The steps of PEFT's wrappers. That for `modules_to_save` holds the adapter's copy and the original.
_PEFT_STEPS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.|$)")
_LORA_KEY = re.compile(r"(?P<path>.+?)\.(?P<part>lora_.+)")
# A live PEFT model has its adapter's name after each of these steps.
_BEFORE_NAME = rf"\.(lora_\w+|modules_to_save|{TOKEN_ROWS})"
_NAME = re.compile(r"\.lora_(?:A\.([^.]+)\.weight|embedding_A\.([^.]+))$")


class Key(NamedTuple):
    path: str  # of the module, without any wrapper's steps
    wrapped_path: str  # with PyTorch's, as the config's patterns may have them
    part: str  # what follows the path
    depth: int  # how many of PEFT's layers wrap the one that holds it
    is_copy: bool | None  # for `modules_to_save`; None where the key does not say

    @property
    def is_lora(self) -> bool:
        return self.part.startswith("lora_")


def parse(keys: Sequence[str]) -> list[Key]:
    names = sorted({found[1] or found[2] for found in map(_NAME.search, keys) if found})
    if len(names) > 1:
        raise ValueError(
            f"the keys are of several adapters: {', '.join(names)}. get_peft_model_state_dict picks one"
        )
    named = re.compile(rf"{_BEFORE_NAME}\.{re.escape(names[0] if names else 'default')}(?=\.|$)")
    return [_parse(named.sub(r".\1", _PREFIX.sub("", key))) for key in keys]


def _parse(key: str) -> Key:
    if found := _LORA_KEY.fullmatch(key):
        path, part = found["path"], found["part"].replace(f"{MAGNITUDE}.weight", MAGNITUDE)
    else:
        path, _, part = key.rpartition(".")
    steps, wrapped = path.split("."), _PEFT_STEPS.sub("", path)
    is_original = "base_layer" in steps or "original_module" in steps
    is_copy = True if "modules_to_save" in steps else False if is_original else None
    if found and (is_copy or "original_module" in steps):
        wrapped = path  # PEFT no longer adapts a module that it copies, so this must match nothing.
    return Key(unwrapped(wrapped), wrapped, part, steps.count("base_layer"), is_copy)


def unwrapped(path: str) -> str:
    return ".".join(step for step in path.split(".") if step not in _TORCH_STEPS)


class Entry(NamedTuple):
    key: str
    tensor: Tensor

    def checked(self, shape: Sequence[int], dtype: torch.dtype, reason: str = "this model") -> Tensor:
        """The tensor in its own dtype, if it has this shape and stays finite in `dtype`."""
        key, tensor = self
        if list(tensor.shape) != list(shape):
            raise ValueError(f"{key} must be {list(shape)} for {reason}, got {list(tensor.shape)}")
        if dtype.is_floating_point and not tensor.is_floating_point():
            raise ValueError(f"{key} must hold dense floating-point values, got {tensor.dtype}")
        # Both ends show a NaN, and one pass finds them.
        if tensor.numel() and not torch.stack(tensor.to(dtype).aminmax()).isfinite().all():
            raise ValueError(f"{key} has values that are not finite in {dtype}")
        return tensor.detach()


def entry_of(key: object, tensor: object) -> Entry:
    if not isinstance(key, str):
        raise ValueError(f"keys must be strings, got {key!r}")
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{key} must be a tensor, got {type(tensor).__name__}")
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized:
        came = f"{tensor.dtype}, {tensor.layout}, on {tensor.device}"
        raise ValueError(f"{key} must hold dense floating-point values, got {came}")
    return Entry(key, tensor)


class Parts:
    """The LoRA tensors under one path. Each must be taken."""

    def __init__(self, path: str, spellings: Sequence[str]) -> None:
        """`path` is as the file has it. The config may spell it in any of the other ways."""
        self.path, self.spellings = path, spellings
        self._entries: dict[str, Entry] = {}

    def add(self, part: str, entry: Entry) -> None:
        if part in self._entries:
            raise ValueError(f"{entry.key} and {self._entries[part].key} are the same tensor of one layer")
        self._entries[part] = entry

    def get(self, part: str) -> Entry | None:
        return self._entries.get(part)

    def take(self, part: str, why: str = "the layer's other tensors are there") -> Entry:
        if part not in self._entries:
            raise ValueError(f"{PREFIX}{self.path}.{part} is missing, though {why}")
        return self._entries.pop(part)

    def check_taken(self) -> None:
        for entry in self._entries.values():
            raise ValueError(
                f"{entry.key} is not supported on this layer, or the config does not switch it on"
            )


def check_rank(path: str, rank: int, capacity: int, max_rank: int) -> None:
    if rank > capacity:
        limit = f"the pool's max_rank of {max_rank}"
        raise ValueError(
            f"{path} has rank {rank}, above "
            + (limit if capacity == max_rank else f"the {capacity} that {limit} gives gate and up together")
        )
