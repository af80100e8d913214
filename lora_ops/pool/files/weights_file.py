"""Reads a file of tensors, without running its code or trusting the sizes that it declares."""

import pickletools
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from lora_ops.pool import torch_internals

# A safetensors header or a pickle. A key per expert, in the largest models, takes half of this.
_MAX_INDEX_BYTES = 32 << 20
# Tied weights share their bytes, and an archive may have been compressed afterwards.
_MAX_GROWTH, _SPARE_BYTES = 16, 1 << 20
# Before PyTorch 1.6, a file was this many pickles and then the values.
_LEGACY_PICKLES = 5
# `weights_only` allows more, such as bytearray(n), which takes as much memory as the file asks for.
_TENSOR_GLOBALS = re.compile(
    r"collections OrderedDict|torch\._utils _rebuild_(tensor_v[23]|parameter)"
    r"|torch(\.storage)? \w+Storage|torch (b?float|u?int)\d\w*"
)
# What PyTorch makes of a Ctrl-C that comes while safetensors has it build a tensor.
_LOST_INTERRUPT = "could not determine the shape of object type 'torch.storage.UntypedStorage'"


def read(file: Path) -> Mapping[str, Any]:
    return _read_safetensors(file) if file.suffix == ".safetensors" else _read_pickled(file)


@contextmanager
def _decoding(file: Path, has_checked_sizes: bool = True) -> Iterator[None]:
    """Without `has_checked_sizes`, a damaged size could be what asks for too much memory."""
    try:
        yield
    except Exception as error:  # Damaged bytes can raise nearly any type.
        if _LOST_INTERRUPT in str(error):
            raise KeyboardInterrupt from None
        if has_checked_sizes and torch_internals.is_out_of_memory(error):
            raise MemoryError(f"memory ran out while reading {file}") from error
        cause = (
            "too large for the memory that is left, or damaged"
            if torch_internals.is_out_of_memory(error)
            else "cut off or damaged"
        )
        raise ValueError(f"{file} is {cause}: {error!s:.200}") from None


def _read_safetensors(file: Path) -> Mapping[str, Any]:
    with file.open("rb") as stream:
        header = int.from_bytes(stream.read(8), "little")
    if header > file.stat().st_size:
        raise ValueError(f"{file} is cut off or damaged: it declares a header of {header:,} bytes")
    _check_index(file, header)
    with _decoding(file):  # safetensors checks each shape against the file's length.
        # It maps the file, which another program may write in place before the load has ended.
        return {key: tensor.clone() for key, tensor in safetensors.torch.load_file(file).items()}


def _read_pickled(file: Path) -> Mapping[str, Any]:
    with file.open("rb") as stream:
        zipped = stream.read(2) == b"PK"
        stream.seek(0)
        pickles = _zipped_pickles(file) if zipped else [stream.read(_MAX_INDEX_BYTES)]
    for content in map(BytesIO, pickles):
        for _ in range(1 if zipped else _LEGACY_PICKLES):
            _check_globals(file, content)
    with _decoding(file, has_checked_sizes=zipped):
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    if not isinstance(tensors, Mapping):
        raise ValueError(f"{file} must hold a dict of tensors, got {type(tensors).__name__}")
    _check_growth(file, sum(t.numel() * t.element_size() for t in tensors.values() if torch.is_tensor(t)))
    return tensors


def _zipped_pickles(file: Path) -> list[bytes]:
    with _decoding(file):
        archive = zipfile.ZipFile(file)
    with archive:
        _check_growth(file, sum(entry.file_size for entry in archive.infolist()))
        pickles = [entry for entry in archive.infolist() if entry.filename.lower().endswith(".pkl")]
        _check_index(file, sum(entry.file_size for entry in pickles))
        with _decoding(file):
            # Asking for a length stops an entry from unpacking to more than it declares.
            return [archive.open(entry).read(entry.file_size) for entry in pickles]


def _check_globals(file: Path, pickle: BytesIO) -> None:
    with _decoding(file, has_checked_sizes=False):
        names = {str(name) for code, name, _ in pickletools.genops(pickle) if code.name == "GLOBAL"}
    for name in sorted(names):
        if not _TENSOR_GLOBALS.fullmatch(name):
            raise ValueError(f"{file} holds more than tensors: it asks for {name.replace(' ', '.')[:80]!r}")


def _check_index(file: Path, size: int) -> None:
    if size > _MAX_INDEX_BYTES:
        raise ValueError(
            f"{file} declares a header of {size:,} bytes, above the limit of {_MAX_INDEX_BYTES:,}"
        )


def _check_growth(file: Path, declared: int) -> None:
    size = file.stat().st_size
    if declared > _MAX_GROWTH * size + _SPARE_BYTES:
        raise ValueError(f"{file} declares {declared:,} bytes of contents, but has only {size:,}")
