"""The results file: its format, and writing and reading it."""

import json
import math
import os
import platform
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

import torch

from lora_ops._files import replace_file

VERSION = 1


class _Status(TypedDict):
    status: str  # ok; absent: cannot be imported; failed: raised; wrong: gave a wrong row


class Outcome(_Status, total=False):
    us: float  # for one block
    tiling: str
    note: str


class Record(TypedDict):
    suite: str
    sweep: str
    mode: str
    place: int | str  # on the sweep's axis
    case: dict[str, Any]
    blocks: int
    floor_us: float
    entrants: dict[str, Outcome]


class Results(TypedDict):
    version: int
    complete: bool
    machine: dict[str, Any]
    suites: dict[str, dict[str, str]]  # each one's title and metric
    records: list[Record]


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def machine_of(like: torch.Tensor, *libraries: str) -> dict[str, Any]:
    """What the figures were measured on, with the versions of these libraries too."""
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name() if like.is_cuda else cpu,
        "dtype": str(like.dtype).removeprefix("torch."),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{package: _installed(package) for package in ("triton", "lora-ops", *libraries)},
        "environment": {name: value for name, value in os.environ.items() if name.startswith("LORA_OPS_")},
    }


def start(like: torch.Tensor, bytes_per_us: float) -> Results:
    machine = machine_of(like, "vllm", "sglang") | {"copy_gb_per_s": bytes_per_us / 1e3}
    return {"version": VERSION, "complete": False, "machine": machine, "suites": {}, "records": []}


def describe(results: Mapping[str, Any]) -> str:
    machine = results["machine"]
    triton = f", Triton {machine['triton']}" if machine["triton"] else ""
    return f"{machine['device']}, {machine['dtype']}, torch {machine['torch']}{triton}"


def figures(record: Record, metric: str) -> dict[str, float]:
    """The floor and each entrant, as a tax or in microseconds. NaN stands for a failure."""
    times = {name: outcome.get("us", math.nan) for name, outcome in record["entrants"].items()}
    if metric == "us":
        return {"floor": record["floor_us"], **times}
    base = times.pop("base")
    return {"floor": record["floor_us"] / base, **{name: time / base - 1 for name, time in times.items()}}


def plot_name(sweep: str, mode: str) -> str:
    """Both may come from a file, and must not lead out of the folder."""
    return Path(f"{sweep}-{mode}.png").name


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise OSError(f"cannot write to the folder {folder}: {reason}") from None


def write(results: Mapping[str, Any], path: Path) -> None:
    replace_file(path, f"{json.dumps(results, indent=1)}\n".encode())


def read(path: Path) -> Results:
    try:
        results: Results = json.loads(path.read_bytes())
        if results["version"] == VERSION:
            describe(results)
            for record in results["records"]:
                suite = results["suites"][record["suite"]]
                figures(record, suite["metric"])
                _ = suite["title"], record["sweep"], record["mode"], record["place"], record["case"]["rows"]
            return results
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{path} does not hold results of lora-ops bench ({error!r})") from None
    raise ValueError(f"{path} has format version {results['version']!r}, and only {VERSION} can be read")
