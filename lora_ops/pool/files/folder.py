"""Replaces an adapter's two files together, wherever the writer is stopped, and leaves other files alone.

No call renames two files at once. So both become links through one link, `current`, to the old files;
one rename points `current` at the new ones; and the new files then take the place of their links:

    adapter_config.json -> .lora-ops-draft/current/adapter_config.json
    .lora-ops-draft/current -> old, then new

At every step the folder reads as one adapter, to PEFT too. The next save clears up after a killed one.
"""

import os
import shutil
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_DRAFT = ".lora-ops-draft"
_DESCRIPTORS = Path("/proc/self/fd")


def write(folder: Path, config: bytes, weights: bytes) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, and an adapter needs a folder")
    contents = {WEIGHTS: weights, CONFIG: config}
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        if _with_lock(folder.parent, lambda: _create(folder, contents)):
            return
    _with_lock(folder, lambda: _replace(folder, contents))


def is_draft_link(file: Path) -> bool:
    return file.is_symlink() and file.readlink() == Path(_DRAFT, "current", file.name)


def _with_lock(folder: Path, work: Callable[[], object]) -> object:
    """Writers take turns, so a draft that one finds is a dead writer's. A kill releases the lock.

    It is no context manager, since Ctrl-C on the way into or out of one would keep the lock for good.
    """
    descriptor = None
    try:
        with suppress(ImportError, OSError):  # Windows and some network file systems have no such locks.
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        return work()
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _create(folder: Path, contents: dict[str, bytes]) -> bool:
    """False if another writer was first."""
    if folder.exists():
        return False
    draft = folder.parent / f".{folder.name}{_DRAFT}"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        _write_draft(draft, contents, folder.parent)
        os.replace(draft, folder)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    return True


def _replace(folder: Path, contents: dict[str, bytes]) -> None:
    try:
        _settle(folder)
        _write_draft(folder / _DRAFT / "new", contents, folder)
        _switch(folder, is_same_config=_has_content(folder / CONFIG, contents[CONFIG]))
        _settle(folder)
    except BaseException:
        _settle(folder)
        raise


def _write_draft(draft: Path, contents: dict[str, bytes], within: Path) -> None:
    """The files get their names only once they are written, so a kill in the slow part leaves nothing."""
    with ExitStack() as stack:
        try:
            unnamed = {name: _open(stack, within, os.O_TMPFILE | os.O_WRONLY) for name in contents}
            descriptors = _open(stack, _DESCRIPTORS, os.O_RDONLY)
            for name, descriptor in unnamed.items():
                _fill(descriptor, contents[name])
            draft.mkdir(parents=True)
            for name, descriptor in unnamed.items():
                os.link(str(descriptor), draft / name, src_dir_fd=descriptors)
            return
        except (AttributeError, OSError):  # Only Linux has such files, and not on every file system.
            shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    for name, content in contents.items():
        with (draft / name).open("xb") as file:
            _fill(file.fileno(), content)


def _open(stack: ExitStack, path: Path, flags: int) -> int:
    descriptor = os.open(path, flags, 0o666)
    stack.callback(os.close, descriptor)
    return descriptor


def _fill(descriptor: int, content: bytes) -> None:
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    os.fsync(descriptor)


def _has_content(file: Path, content: bytes) -> bool:
    return file.is_file() and file.stat().st_size == len(content) and file.read_bytes() == content


def _switch(folder: Path, is_same_config: bool) -> None:
    draft = folder / _DRAFT
    present = [name for name in (CONFIG, WEIGHTS) if (folder / name).is_file()]
    for name in present:
        with suppress(PermissionError):  # Some mounts give all files one mode.
            (draft / "new" / name).chmod(stat.S_IMODE((folder / name).stat().st_mode))
    if is_same_config:
        os.replace(draft / "new" / WEIGHTS, folder / WEIGHTS)
        return
    (draft / "old").mkdir()
    try:
        (draft / "current").symlink_to("old")
        (draft / "next").symlink_to("new")
        for name in (CONFIG, WEIGHTS):
            (draft / name).symlink_to(Path(_DRAFT, "current", name))
        for name in present:
            os.link((folder / name).resolve(), draft / "old" / name)
    except OSError:
        _switch_without_links(folder, present)
        return
    for name in (CONFIG, WEIGHTS):
        os.replace(draft / name, folder / name)
    os.replace(draft / "next", draft / "current")


def _switch_without_links(folder: Path, present: list[str]) -> None:
    """The config leaves first and comes last, so in between the folder is not taken for an adapter."""
    draft = folder / _DRAFT
    (draft / "moved").mkdir()
    for name in present:
        os.replace(folder / name, draft / "moved" / name)
    for name in (WEIGHTS, CONFIG):
        os.replace(draft / "new" / name, folder / name)


def _settle(folder: Path) -> None:
    """Leave plain files and no draft, from any step of a switch, or of this function."""
    draft = folder / _DRAFT
    for name in (WEIGHTS, CONFIG):
        if is_draft_link(folder / name):
            if (draft / "current" / name).exists():
                os.replace(draft / "current" / name, folder / name)
            else:
                (folder / name).unlink()
    if not os.path.lexists(folder / CONFIG):
        for name in (WEIGHTS, CONFIG):
            if os.path.lexists(draft / "moved" / name):
                os.replace(draft / "moved" / name, folder / name)
    shutil.rmtree(draft, ignore_errors=True)
