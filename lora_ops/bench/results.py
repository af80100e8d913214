"""The results files. docs/bench.md has their format."""

import json
import math
import os
import platform
import re
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from lora_ops import __version__
from lora_ops._files import replace_file

Json = dict[str, Any]
_Time = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]

VERSION = 2
OVERHEAD, MICROSECONDS = "overhead", "us"  # the metrics of a sweep
UNITS = {OVERHEAD: "time added to the base layers", MICROSECONDS: "microseconds a block"}


def _installed(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def machine_of(like: torch.Tensor, *libraries: str) -> Json:
    """Describes the device, dtype and software of a run, with the versions of `libraries` too."""
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name() if like.is_cuda else cpu,
        "dtype": str(like.dtype).removeprefix("torch."),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "lora-ops": __version__,
        **{package: _installed(package) for package in ("triton", *libraries)},
        "environment": {name: value for name, value in os.environ.items() if name.startswith("LORA_OPS_")},
    }


def describe(machine: Json) -> str:
    triton = f", Triton {machine['triton']}" if machine["triton"] else ""
    return f"{machine['device']}, {machine['dtype']}, torch {machine['torch']}{triton}"


def figures(record: Json, metric: str) -> dict[str, float]:
    """Returns the overhead or microseconds of the floor and each implementation, or NaN where one failed."""
    times = {name: outcome.get("us", math.nan) for name, outcome in record["implementations"].items()}
    if metric == MICROSECONDS:
        return {"floor": record["floor_us"], **times}
    base = times.pop("base")
    return {"floor": record["floor_us"] / base, **{name: time / base - 1 for name, time in times.items()}}


def plot_name(sweep: str, mode: str) -> str:
    """Returns a plot's file name. The arguments may come from a file, so only safe characters are kept."""
    return re.sub(r"[^\w-]", "_", f"{sweep}-{mode}") + ".png"


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise OSError(f"cannot write to the folder {folder}: {reason}") from None


def write(saved: Json, path: Path) -> None:
    replace_file(path, f"{json.dumps(saved, indent=1)}\n".encode())


class _Outcome(BaseModel):
    status: str
    us: _Time = math.nan


class _Case(BaseModel, strict=True):
    rows: int
    adapters: int
    rank: int


class _Record(BaseModel):
    suite: str
    sweep: str
    mode: str
    place: Annotated[int, Field(gt=0, lt=1 << 63, strict=True)] | str
    case: _Case
    floor_us: _Time
    implementations: dict[str, _Outcome]


class _Results(BaseModel):
    """What a plot needs."""

    machine: Json
    suites: dict[str, dict[str, str]]
    records: list[_Record]


def _from_version_1(saved: Json) -> Json:
    """Translates the names of releases up to 0.2.0 into today's."""
    for suite in saved["suites"].values():
        if suite["metric"] == "tax":
            suite["metric"] = OVERHEAD
    for record in saved["records"]:
        record["implementations"] = record.pop("entrants")
        for outcome in record["implementations"].values():
            if "tiling" in outcome:
                outcome["config"] = outcome.pop("tiling")
    return saved | {"version": 2}


def read(path: Path) -> Json:
    """Reads and checks the `results.json` of any release, and returns it in the current format."""
    try:
        saved = TypeAdapter(Json).validate_json(path.read_bytes())
        if saved["version"] == 1:
            saved = _from_version_1(saved)
        if saved["version"] == VERSION:
            _Results.model_validate(saved)
            describe(saved["machine"])
            for record in saved["records"]:
                suite = saved["suites"][record["suite"]]
                figures(record, suite["metric"])
                _ = suite["title"], UNITS[suite["metric"]]
            return saved
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        reason = repr(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            reason = f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}"
        raise ValueError(f"{path} does not hold results of lora-ops bench ({reason})") from None
    raise ValueError(f"{path} has format version {saved['version']!r}, and this release reads 1 to {VERSION}")
