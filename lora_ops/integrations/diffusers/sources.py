"""Finds an adapter's file among those of a folder or of a repository on the hub, and reads it."""

import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors
from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY, LORA_WEIGHT_NAME, LORA_WEIGHT_NAME_SAFE

from lora_ops.pool.files import hub, reading, weights_file
from lora_ops.pool.files.folder import CONFIG

# In the metadata of a file for another denoiser than the first, though its keys must say "transformer".
DENOISER_KEY = "lora_ops_denoiser"

_SUFFIXES = (".safetensors", ".bin", ".pt", ".ckpt")


class AdapterFile(NamedTuple):
    name: str  # for errors
    tensors: Mapping[str, Any]
    configs: Mapping[str, Any]  # the fields of each component's `LoraConfig`, behind that component's prefix
    denoiser: str | None = None


def read(source: str | os.PathLike[str], prefers_peft: bool) -> AdapterFile | None:
    """None if the source is for the pool to read, as PEFT's folder, or to refuse."""
    try:
        address = hub.address(source) if isinstance(source, str) else None
        file = (
            _download(address, prefers_peft) if address else _local(Path(source).expanduser(), prefers_peft)
        )
        return None if file is None else _read_file(file)
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or source}: {error.strerror}") from error


def _read_file(file: Path) -> AdapterFile:
    reading.check_not_a_pointer(file)
    tensors = weights_file.read(file)
    metadata: dict[str, str] = {}
    if file.suffix == ".safetensors":
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
    configs = None
    with suppress(ValueError, RecursionError):
        configs = json.loads(metadata.get(LORA_ADAPTER_METADATA_KEY) or "{}")
    if not isinstance(configs, dict):
        raise ValueError(f"{file}: its {LORA_ADAPTER_METADATA_KEY} is not a JSON object")
    return AdapterFile(str(file), tensors, configs, metadata.get(DENOISER_KEY))


def _chosen(names: Collection[str], where: object, prefers_peft: bool) -> str | None:
    """The adapter's file among these. diffusers would take the first of several, but that is a guess."""
    if CONFIG in names and (prefers_peft or LORA_WEIGHT_NAME_SAFE not in names):
        return None
    found = [name for name in (LORA_WEIGHT_NAME_SAFE, LORA_WEIGHT_NAME) if name in names][:1]
    found = found or sorted(name for name in names if name.endswith(".safetensors"))
    if len(found) > 1:
        raise ValueError(f"{where} has {len(found)} files of weights: name one, as in {where}/{found[0]}")
    if not found:
        raise ValueError(f"{where} has no .safetensors file, {LORA_WEIGHT_NAME} or {CONFIG}")
    return found[0]


def _local(path: Path, prefers_peft: bool) -> Path | None:
    if not path.is_dir():
        return path if path.exists() or path.suffix in _SUFFIXES else None
    name = _chosen(os.listdir(path), path, prefers_peft)
    return None if name is None else path / name


def _download(address: hub.Address, prefers_peft: bool) -> Path | None:
    where = f"{address.repo}/{address.subfolder}".rstrip("/")
    folder, _, name = address.subfolder.rpartition("/")
    try:
        if name.endswith(_SUFFIXES):
            return hub.first_present(address._replace(subfolder=folder), [name])
        # With no listing, the download of the usual name says what is wrong.
        chosen = _chosen(_listing(address) or [LORA_WEIGHT_NAME_SAFE], where, prefers_peft)
        return None if chosen is None else hub.first_present(address, [chosen])
    except ValueError as error:
        raise ValueError(f"{where} is not a local file or folder, and {error}") from error.__cause__


def _listing(address: hub.Address) -> list[str]:
    """The files in the address's folder, or those of them that are cached if the hub cannot list them."""
    with suppress(Exception):  # Each transport under huggingface_hub has its own types.
        paths = map(Path, huggingface_hub.list_repo_files(address.repo, revision=address.revision))
        return [path.name for path in paths if path.parent == Path(address.subfolder)]
    with suppress(OSError):
        cached = huggingface_hub.snapshot_download(
            address.repo, revision=address.revision, local_files_only=True
        )
        return os.listdir(Path(cached, address.subfolder))
    return []
