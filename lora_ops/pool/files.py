"""Reads the files of a PEFT folder, without running any code from them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

_CONFIG = ("adapter_config.json",)
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_LFS_SIGNATURE = b"version https://git-lfs"


def locate(folder: Path) -> tuple[Path, Path]:
    """The folder's config file and weights file."""
    if not folder.is_dir():
        raise ValueError(
            f"{folder} is not a folder. load takes a local folder, not a file or a hub id: "
            "huggingface_hub.snapshot_download fetches one"
        )
    return _first_present(folder, _CONFIG), _first_present(folder, _WEIGHTS)


def _first_present(folder: Path, names: tuple[str, ...]) -> Path:
    for file in (folder / name for name in names):
        if file.is_file():
            with file.open("rb") as stream:
                if stream.read(len(_LFS_SIGNATURE)) == _LFS_SIGNATURE:
                    raise ValueError(f"{file} is a Git LFS pointer: `git lfs pull` fetches the real file")
            return file
    raise ValueError(f"{folder} has no {' or '.join(names)}")


def read_config(file: Path) -> Mapping[str, Any]:
    try:
        fields = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{file} must hold a JSON object, got {type(fields).__name__}")
    return fields


def read_tensors(file: Path) -> Mapping[str, Any]:
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly any type.
        raise ValueError(f"{file} is cut off, damaged, or holds more than tensors") from error
    if not isinstance(tensors, Mapping):
        raise ValueError(f"{file} must hold a dict of tensors, got {type(tensors).__name__}")
    return tensors
