"""Finds and reads the two files of a PEFT adapter. No code in them is run."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from lora_ops._files import printable, read_json_object
from lora_ops.pool.files import hub, weights_file
from lora_ops.pool.files.folder import CONFIG, WEIGHTS, is_draft_link

_ANY_WEIGHTS = (WEIGHTS, "adapter_model.bin")
_ATTEMPTS, _PAUSE_SECONDS = 8, 0.01
_PEFT_SECONDS = 2  # PEFT writes its config milliseconds after its weights
_LFS_SIGNATURE = b"version https://git-lfs"


class Saved(NamedTuple):
    """An adapter's config and tensors. The names are their files' paths, for errors."""

    fields: Mapping[str, Any]
    config_name: str
    tensors: Mapping[str, Any]
    tensors_name: str


def read(source: str | os.PathLike[str]) -> Saved:
    """source: a local folder, or a hub id as a string, "owner/name[/subfolder][@revision]"."""
    try:
        if isinstance(source, str) and (address := hub.address(source)):
            return _read_files(*_download(source, address))
        return _read_folder(_folder(source))
    except OSError as error:
        raise ValueError(printable(f"cannot read {error.filename or source}: {error.strerror}")) from error
    except ValueError as error:
        raise ValueError(printable(error)) from error.__cause__


def _read_files(config: Path, weights: Path) -> Saved:
    for file in (config, weights):
        check_not_a_pointer(file)
    return Saved(read_json_object(config), str(config), weights_file.read(weights), str(weights))


def _read_folder(folder: Path) -> Saved:
    """A save during the read could pair one adapter's config with another's weights."""
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt * _PAUSE_SECONDS)
        with ExitStack() as stack:
            before = _versions(folder, stack)
            _wait_for_peft(folder)
            try:
                saved = _read_files(_first_present(folder, [CONFIG]), _first_present(folder, _ANY_WEIGHTS))
            except (OSError, ValueError):
                if _versions(folder, stack) == before:
                    raise
                continue
            if _versions(folder, stack) == before:
                return saved
    raise ValueError(f"{folder} changed each of the {_ATTEMPTS} times that it was read: it is being saved to")


def _wait_for_peft(folder: Path) -> None:
    """PEFT writes a model card, the weights, and then the config. Waits while only that seems to be missing.

    A copy can leave the files in the same order, so weights that are not fresh are taken as they are.
    """
    deadline = time.monotonic() + _PEFT_SECONDS
    while time.monotonic() < deadline:
        config, weights = _written(folder / CONFIG), max(_written(folder / name) for name in _ANY_WEIGHTS)
        # A named adapter's card is in the folder above.
        cards = _written(folder / "README.md"), _written(folder.parent / "README.md")
        if abs(time.time() - weights) > _PEFT_SECONDS or not any(config < card <= weights for card in cards):
            return
        time.sleep(_PAUSE_SECONDS)


def _written(file: Path) -> float:
    """The time of a file's last write, or 0 if there is no such file."""
    with suppress(OSError):
        return file.stat().st_mtime
    return 0


def _versions(folder: Path, stack: ExitStack) -> list[object]:
    """The files stay open in `stack`, so that no new file can take one's inode number."""
    versions: list[object] = []
    for file in (folder / name for name in (CONFIG, *_ANY_WEIGHTS)):
        with suppress(OSError):
            versions.append((file.name, file.lstat().st_ino))
            if file.is_file():
                status = os.fstat(stack.enter_context(file.open("rb")).fileno())
                versions.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return versions


def _download(source: str, address: hub.Address) -> tuple[Path, Path]:
    try:
        return hub.fetch(address, CONFIG, _ANY_WEIGHTS)
    except ValueError as error:
        raise ValueError(f"{source} is not a local folder, and {error}") from error.__cause__


def _folder(source: str | os.PathLike[str]) -> Path:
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
    return folder


def _first_present(folder: Path, names: Sequence[str]) -> Path:
    for file in (folder / name for name in names):
        if file.is_file():
            return file
        if os.path.lexists(file) and not is_draft_link(file):
            raise ValueError(f"cannot read {file}: it is a broken link, or not a regular file")
    # PEFT saves a named adapter in a subfolder.
    inner = min(folder.glob(f"[!.]*/{names[0]}"), default=None)
    raise ValueError(f"{folder} has no {' or '.join(names)}" + (f", but {inner.parent} has" if inner else ""))


def check_not_a_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_SIGNATURE)) == _LFS_SIGNATURE:
            raise ValueError(f"{file} is a Git LFS pointer: `git lfs pull` fetches the real file")
