"""A checkpoint's files: the adapters' folders, an index of them, and a sharded optimiser's state.

A checkpoint is written in place, where transformers and subclasses expect it. It holds a marker file until
every process has finished, and its index then lists all its files, so a kill leaves none that looks whole.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from lora_ops.pool.pool import Pool
from lora_ops.pool.training.shards import as_shard, is_shard

# Says which adapters the run trained, which of them were saved, and at which step any diverged.
_INDEX = "lora_ops_adapters.json"
_UNFINISHED = "lora_ops_unfinished"
# Ends the name under which a checkpoint waits while another of the same step is written.
_REPLACED = ".replaced"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def check_name(name: str, is_pushed: bool) -> None:
    """Refuses an adapter's name that cannot be that of its folder."""
    problem = f"an adapter is saved in a folder of its name, which cannot be {name!r}"
    if name in ("", ".", "..") or any(mark in name for mark in "/\\\0"):
        raise ValueError(problem)
    if name.startswith(f"{PREFIX_CHECKPOINT_DIR}-"):
        raise ValueError(f"{problem}: transformers would take it for a checkpoint")
    if is_pushed and name.startswith("_"):
        raise ValueError(f"{problem}: transformers would leave it out of a push to the Hub")


def save_adapters(
    pool: Pool, folder: str, trained: Collection[str], finite: Collection[str], diverged: Mapping[str, int]
) -> None:
    """Writes a PEFT folder for each of the `finite` adapters, and the index."""
    os.makedirs(folder, exist_ok=True)
    for name in finite:
        pool.save(name, Path(folder, name))
    _write_index(folder, {"trained": sorted(trained), "saved": sorted(finite), "diverged": dict(diverged)})


def copy_adapters(source: str, folder: str) -> None:
    """Copies a checkpoint's adapters and their index, and none of the trainer's state."""
    index = _read_index(source)
    for name in index["saved"]:
        shutil.copytree(Path(source, name), Path(folder, name), dirs_exist_ok=True)
    _write_index(folder, {key: value for key, value in index.items() if key != "files"})


def load_adapters(pool: Pool, folder: str, trained: Collection[str]) -> dict[str, int]:
    """Loads a whole checkpoint's adapters, and returns the step at which any of them had diverged."""
    check_whole(folder)
    index = _read_index(folder)
    if index["trained"] != sorted(trained):
        raise ValueError(
            f"{folder} is from a run of {index['trained']}, but the pool trains {sorted(trained)}"
        )
    for name in trained:
        if name in index["saved"]:
            pool.load(name, Path(folder, name))
        else:
            # It was not finite. With its first values it would be evaluated and saved as if trained.
            for parameter in pool.parameters(name):
                parameter.detach().fill_(torch.nan)
    return dict(index["diverged"])


def begin(folder: str) -> None:
    """Makes a checkpoint's folder, marked as unfinished. A whole one in its place is kept until `finish`."""
    if _defect(folder) is None:
        shutil.rmtree(folder + _REPLACED, ignore_errors=True)
        os.rename(folder, folder + _REPLACED)
    else:
        _delete(folder)
    os.makedirs(folder)
    Path(folder, _UNFINISHED).touch()


def finish(folder: str) -> None:
    """Lists a checkpoint's files in its index, and marks it as whole."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    sizes = {
        # People edit the text files, such as the trainer's state, so those only have to be there.
        path.relative_to(folder).as_posix(): None if path.suffix in (".json", ".md") else path.stat().st_size
        for path in sorted(files)
        if path.name not in (_UNFINISHED, _INDEX)
    }
    _write_index(folder, _read_index(folder) | {"files": sizes})
    Path(folder, _UNFINISHED).unlink()
    shutil.rmtree(folder + _REPLACED, ignore_errors=True)


def drop_unfinished(output_dir: str) -> None:
    """Deletes what earlier kills have left, which `save_total_limit` would keep in place of whole ones."""
    restore_replaced(output_dir)
    for marker in Path(output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{_UNFINISHED}"):
        _delete(marker.parent)


def restore_replaced(output_dir: str) -> None:
    """Puts back each checkpoint whose replacement was never finished."""
    for kept in Path(output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*{_REPLACED}"):
        folder = str(kept).removesuffix(_REPLACED)
        if _defect(folder) is not None:
            _delete(folder)
            kept.rename(folder)


def _delete(folder: str | Path) -> None:
    """Deletes a checkpoint, if it is there. The index goes first, or a kill could leave it with no marker."""
    if os.path.exists(folder):
        Path(folder, _INDEX).unlink(missing_ok=True)
        shutil.rmtree(folder)


def last_whole(output_dir: str) -> str:
    """Returns the whole checkpoint of the latest step."""
    by_step = {
        int(match[1]): str(path)
        for path in Path(output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*")
        if (match := re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-(\d+)", path.name))
    }
    defects = []
    for _, folder in sorted(by_step.items(), reverse=True):
        if (defect := _defect(folder)) is None:
            return folder
        defects.append(f". {Path(folder).name}: {defect}")
    raise ValueError(f"No valid checkpoint found in output directory ({output_dir}){''.join(defects[:3])}")


def check_whole(folder: str) -> None:
    """Refuses a checkpoint that was not written to its end, or has lost a file since."""
    if (defect := _defect(folder)) is not None:
        raise ValueError(f"{folder} is not a whole checkpoint of adapters: {defect}")


def _defect(folder: str) -> str | None:
    """Returns what keeps a folder from being a whole checkpoint, if anything does."""
    if Path(folder, _UNFINISHED).exists():
        return "the run stopped while it was written"
    try:
        index = _read_index(folder)
        json.loads(Path(folder, TRAINER_STATE_NAME).read_text(encoding="utf-8"))
        sizes = index.get("files") or dict.fromkeys(_files_without_a_list(folder, index["saved"]))
    except (OSError, ValueError, KeyError, AttributeError) as error:
        return f"its {_INDEX} or {TRAINER_STATE_NAME} cannot be read: {error}"
    for name, size in sizes.items():
        if not (path := Path(folder, name)).is_file():
            return f"{name} is missing"
        if size not in (None, path.stat().st_size):
            return f"{name} has {path.stat().st_size} bytes, and was written with {size}"
    return None


def _files_without_a_list(folder: str, saved: Collection[str]) -> list[str]:
    """Returns what a checkpoint of lora-ops 0.2 must hold. Its index has no list of files."""
    files = [f"{name}/{file}" for name in saved for file in _ADAPTER_FILES]
    generators = [path.name for path in Path(folder).glob("rng_state*.pth")]
    state = [OPTIMIZER_NAME, SCHEDULER_NAME, *(generators or ["rng_state.pth"])]
    # `save_only_model` writes none of the three.
    return files + state if any(Path(folder, name).exists() for name in state) else files


def _read_index(folder: str) -> dict[str, Any]:
    return json.loads(Path(folder, _INDEX).read_text())


def _write_index(folder: str, index: Mapping[str, Any]) -> None:
    Path(folder, _INDEX).write_text(json.dumps(index, indent=2) + "\n")


def gathered_state(optimizer: Any) -> dict[str, Any]:
    """Returns the optimiser's `state_dict` with FSDP2's shards made whole. All processes must call it."""
    saved = optimizer.state_dict()
    state = {
        index: {
            key: value.full_tensor().cpu() if is_shard(value) else value for key, value in moments.items()
        }
        for index, moments in saved["state"].items()
    }
    return saved | {"state": state}


def load_gathered_state(optimizer: Any, saved: dict[str, Any]) -> None:
    """Gives the optimiser this process's shards of what `gathered_state` returned."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def sharded(value: Any, parameter: Any) -> Any:
        is_like = isinstance(value, torch.Tensor) and value.shape == parameter.shape
        return as_shard(value, parameter) if is_like else value

    state = {
        index: {key: sharded(value, parameters[index]) for key, value in moments.items()}
        for index, moments in saved["state"].items()
    }
    optimizer.load_state_dict(saved | {"state": state})
