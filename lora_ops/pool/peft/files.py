"""Finds and reads the two files of a PEFT adapter. No code in them is run."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lora_ops._files import read_json_object
from lora_ops.pool.peft import hub, weights_file

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ANY_WEIGHTS = (WEIGHTS, "adapter_model.bin")
_LFS_SIGNATURE = b"version https://git-lfs"


class Saved(NamedTuple):
    """The names are the files' paths, for errors. The tensors may map their file: copy what is kept."""

    fields: Mapping[str, Any]
    config_name: str
    tensors: Mapping[str, Any]
    tensors_name: str


def read(source: str | os.PathLike[str]) -> Saved:
    """source: a local folder, or a hub id as a string, "owner/name[/subfolder][@revision]"."""
    try:
        config, weights = _locate(source)
        for file in (config, weights):
            _check_not_a_pointer(file)
        return Saved(read_json_object(config), str(config), weights_file.read(weights), str(weights))
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or source}: {error.strerror}") from error


def _locate(source: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The config file and the weights file."""
    if isinstance(source, str) and (address := hub.address(source)):
        try:
            return hub.fetch(address, CONFIG, _ANY_WEIGHTS)
        except ValueError as error:
            raise ValueError(f"{source} is not a local folder, and {error}") from error.__cause__
    if source == "":
        raise ValueError("the source is an empty string: give a folder or a hub id")
    folder = Path(os.path.expanduser(source))
    if folder.is_file():
        raise ValueError(f"{folder} is a file: give the folder that holds {CONFIG} and the weights")
    if not folder.is_dir():
        raise ValueError(
            f"{folder} is not a folder. A hub id is a string such as 'owner/name', "
            "or 'owner/name@main' if a local folder has the owner's name"
        )
    return _first_present(folder, [CONFIG]), _first_present(folder, _ANY_WEIGHTS)


def _first_present(folder: Path, names: Sequence[str]) -> Path:
    for file in (folder / name for name in names):
        if file.is_file():
            return file
        if os.path.lexists(file):
            raise ValueError(f"cannot read {file}: it is a broken link, or not a regular file")
    raise ValueError(f"{folder} has no {' or '.join(names)}")


def _check_not_a_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_SIGNATURE)) == _LFS_SIGNATURE:
            raise ValueError(f"{file} is a Git LFS pointer: `git lfs pull` fetches the real file")
