"""`lora-ops bench`: its flags, and what it leaves in the output folder."""

import argparse
import itertools
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from lora_ops.bench import cases, driver, results
from lora_ops.bench.batching import Batching
from lora_ops.bench.dense import Dense
from lora_ops.bench.engine.engines import ENGINES
from lora_ops.bench.engine.suite import WEIGHTS, Engines
from lora_ops.bench.experts import Experts
from lora_ops.bench.flux import Flux
from lora_ops.bench.four_bit import Int4, Nf4
from lora_ops.bench.fp8 import Fp8
from lora_ops.bench.model.setups import SETUPS
from lora_ops.bench.model.suite import Models
from lora_ops.bench.moe import BusyMoe, Moe
from lora_ops.bench.qlora import Qlora
from lora_ops.bench.training import Training
from lora_ops.bench.vllm_calls import VllmCalls
from lora_ops.bench.workload import BLOCK_SHAPES, DEFAULT_MODEL
from lora_ops.cli.flags import count

_SUITES: dict[str, type[driver.Suite]] = {
    "batching": Batching,
    "dense": Dense,
    "engine": Engines,
    "experts": Experts,
    "flux": Flux,
    "fp8": Fp8,
    "int4": Int4,
    "model": Models,
    "moe": Moe,
    "moe-busy": BusyMoe,
    "nf4": Nf4,
    "qlora": Qlora,
    "training": Training,
    "vllm": VllmCalls,
}
_DEFAULT = ("dense", "experts")
# These share a results file, and each other suite has `<suite>.json`.
_SWEPT = (*_DEFAULT, "fp8", "int4", "nf4")
_RESULTS = "results.json"
_SWEEP_FLAGS = ("sweep", "rows", "mode")
_ENGINE_FLAGS = ("engine", "weights", "layers", "engine_args")
_MODES = ("graph", "eager")
_MOST_ROWS = 65536


def _json_object(text: str) -> results.Json:
    with suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise argparse.ArgumentTypeError(f"expected a JSON object, got {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", nargs="+", choices=list(_SUITES), help=f"default: {' '.join(_DEFAULT)}")
    add("--sweep", nargs="+", choices=list(cases.SWEEPS), help="default: all")
    rows = "row counts, in place of each sweep's own"
    add("--rows", nargs="+", type=count(_MOST_ROWS), metavar="N", help=rows)
    add(
        "--block",
        choices=list(BLOCK_SHAPES),
        help=f"the shapes of the dense suites (default: {DEFAULT_MODEL})",
    )
    add("--mode", nargs="+", choices=_MODES, help="default: both on a GPU, else eager")
    output = "for the results and the plots (default: %(default)s)"
    add("--output", type=Path, default=Path("bench-results"), metavar="FOLDER", help=output)
    add("--plot", type=Path, metavar="JSON", help="draw saved results, and time nothing")
    model = "for --suite model and engine (default on a GPU: llama, and for model qwen too; else smollm)"
    add("--model", nargs="+", choices=list(SETUPS), help=model)
    add = parser.add_argument_group("for --suite engine").add_argument
    add("--engine", nargs="+", choices=list(ENGINES), help="default: those that are installed")
    add("--weights", nargs="+", choices=WEIGHTS, help=f"of the base model (default: {WEIGHTS[0]})")
    add("--layers", type=count(), metavar="N", help="in place of the model's own number")
    add("--engine-args", type=_json_object, metavar="JSON", help="further keyword arguments of the engine")


def _refuse(options: argparse.Namespace, flags: Iterable[str], reason: str) -> None:
    """Raises if any of these flags was given."""
    for flag in flags:
        if getattr(options, flag) is not None:
            raise ValueError(f"{reason}, so it cannot be used with --{flag.replace('_', '-')}")


def _draw(found: results.Json, folder: Path) -> None:
    try:
        from lora_ops.bench import plot
    except ImportError as error:
        raise ImportError(f"plots need matplotlib, from pip install 'lora-ops[plot]' ({error})") from None
    for path in plot.draw(found, folder):
        print(f"wrote {path}")


def _redraw(options: argparse.Namespace) -> None:
    """Draws the plots of a saved results file."""
    _refuse(options, ["suite", *_SWEEP_FLAGS, *_ENGINE_FLAGS, "block", "model"], "--plot times nothing")
    found = results.read(options.plot)
    if not found["records"]:
        raise ValueError(f"{options.plot} holds no cases")
    results.require_writable(options.output)
    _draw(found, options.output)


def _run_file(names: list[str], options: argparse.Namespace, path: Path) -> None:
    """Runs the suites that share one results file, and draws them if they have sweeps."""
    if path.name == _RESULTS:
        print(f"Saving each case to {path}")
        # An earlier run's plots would pass for this one's. Files of other names are not ours.
        for sweep, mode in itertools.product(cases.SWEEPS, _MODES):
            (path.parent / results.plot_name(sweep, mode)).unlink(missing_ok=True)
    saved = driver.run([_SUITES[name] for name in names], options, path)
    print(f"\nwrote {path}")
    if path.name == _RESULTS:
        try:
            _draw(saved, path.parent)
        except ImportError as error:
            print(f"No plot: {error}. Draw it later with: lora-ops bench --plot {path}")


def run(options: argparse.Namespace) -> None:
    if options.plot:
        return _redraw(options)
    names = list(dict.fromkeys(options.suite or _DEFAULT))
    if not (swept := [name for name in names if name in _SWEPT]):
        _refuse(options, _SWEEP_FLAGS, f"--suite {' '.join(names)} has no sweeps")
    if "engine" not in names:
        _refuse(options, _ENGINE_FLAGS, "this run leaves out --suite engine")
        if "model" not in names:
            _refuse(options, ["model"], "this run leaves out --suite model")
    if not any(issubclass(_SUITES[name], Dense) for name in names):
        _refuse(options, ["block"], "this run has no dense layers")
    on_gpu = torch.cuda.is_available()
    for sweep in options.sweep or ():
        if not cases.points([sweep], options.rows, on_gpu):
            counts = " ".join(map(str, dict.fromkeys(cases.SWEEPS[sweep].rows)))
            raise ValueError(f"--sweep {sweep} has cases only at --rows {counts}")
    options.mode = options.mode or (_MODES if on_gpu else ["eager"])
    if "graph" in options.mode and not on_gpu:
        raise ValueError("--mode graph needs a GPU, and PyTorch finds none")
    files = {options.output / _RESULTS: swept} if swept else {}
    files |= {options.output / f"{name}.json": [name] for name in names if name not in _SWEPT}
    results.require_writable(options.output)
    for path in files:
        if path.is_dir():
            raise OSError(f"cannot write {path}: it is a folder")
    for path, suites in files.items():
        _run_file(suites, options, path)
