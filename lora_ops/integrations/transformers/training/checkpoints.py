"""A checkpoint's adapters, and the state of an optimiser whose parameters FSDP2 has sharded."""

import json
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from lora_ops.pool.pool import Pool
from lora_ops.pool.training.shards import as_shard, is_shard

# It is written last, and says which adapters the run trained, and at which step any diverged.
_INDEX = "lora_ops_adapters.json"


def check_name(name: str, is_pushed: bool) -> None:
    problem = f"an adapter is saved in a folder of its name, which cannot be {name!r}"
    if name in ("", ".", "..") or any(mark in name for mark in "/\\\0"):
        raise ValueError(problem)
    if name.startswith(f"{PREFIX_CHECKPOINT_DIR}-"):
        raise ValueError(f"{problem}: transformers would take it for a checkpoint")
    if is_pushed and name.startswith("_"):
        raise ValueError(f"{problem}: transformers would leave it out of a push to the Hub")


def save(
    pool: Pool, folder: str, names: Collection[str], finite: Collection[str], diverged: Mapping[str, int]
) -> None:
    os.makedirs(folder, exist_ok=True)
    for name in finite:
        pool.save(name, Path(folder, name))
    index = {"trained": sorted(names), "saved": sorted(finite), "diverged": dict(diverged)}
    Path(folder, _INDEX).write_text(json.dumps(index, indent=2) + "\n")


def copy(source: str, folder: str) -> None:
    """The adapters alone."""
    for name in json.loads(Path(source, _INDEX).read_text())["saved"]:
        shutil.copytree(Path(source, name), Path(folder, name), dirs_exist_ok=True)
    shutil.copy(Path(source, _INDEX), folder)


def load(pool: Pool, folder: str, names: Collection[str]) -> dict[str, int]:
    """Returns the adapters that had diverged."""
    path = Path(folder, _INDEX)
    try:
        index = json.loads(path.read_text())
        trained, saved, diverged = list(index["trained"]), list(index["saved"]), dict(index["diverged"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder} is not a whole checkpoint of adapters: {path.name}: {error}") from None
    if trained != sorted(names):
        raise ValueError(f"{folder} is from a run of {trained}, but the pool trains {sorted(names)}")
    folders = {name: Path(folder, name) for name in trained if name in saved}
    if missing := [own for own in folders.values() if not own.is_dir()]:
        raise ValueError(f"{folder} is not a whole checkpoint of adapters: {missing[0].name} is missing")
    for name, own in folders.items():
        pool.load(name, own)
    # These were not finite. With their first values they would be evaluated and saved as if trained.
    for name in set(trained) - set(saved):
        for parameter in pool.parameters(name):
            parameter.detach().fill_(torch.nan)
    return diverged


def whole_state(optimizer: Any) -> dict[str, Any]:
    """All processes must call it."""
    saved = optimizer.state_dict()
    state = {
        index: {key: value.full_tensor().cpu() if is_shard(value) else value for key, value in own.items()}
        for index, own in saved["state"].items()
    }
    return saved | {"state": state}


def load_whole_state(optimizer: Any, saved: dict[str, Any]) -> None:
    parameters = [own for group in optimizer.param_groups for own in group["params"]]

    def sharded(value: Any, parameter: Any) -> Any:
        is_like = isinstance(value, torch.Tensor) and value.shape == parameter.shape
        return as_shard(value, parameter) if is_like else value

    state = {
        index: {key: sharded(value, parameters[index]) for key, value in own.items()}
        for index, own in saved["state"].items()
    }
    optimizer.load_state_dict(saved | {"state": state})
