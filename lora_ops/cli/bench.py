"""`lora-ops bench`: its flags, and what it leaves in the output folder."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lora_ops.bench import cases, results, sweeping, training, vllm_calls
from lora_ops.bench.model import suite as model

_MODES = ("graph", "eager")
_MOST_ROWS = 65536
_MOST_DEFAULT_CPU_ROWS = 512
_RESULTS = "results.json"
_SWEEP_FLAGS = ("sweep", "rows", "mode")


class _Standalone(NamedTuple):
    """A suite that is not a sweep. It runs only when named, and has a file of its own, `<suite>.json`."""

    run: Callable[[argparse.Namespace, Path], None]  # given the options, and that file's path
    flags: Mapping[str, Mapping[str, Any]] = {}  # `add_argument`'s keywords for each; they default to None


_STANDALONE = {
    "model": _Standalone(model.run, model.FLAGS),
    "training": _Standalone(training.run),
    "vllm": _Standalone(vllm_calls.run),
}


def _row_count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MOST_ROWS):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {_MOST_ROWS}, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        nargs="+",
        choices=[*sweeping.SUITES, *_STANDALONE],
        help=f"default: {' '.join(sweeping.SUITES)}",
    )
    parser.add_argument("--sweep", nargs="+", choices=list(cases.SWEEPS), help="default: all")
    parser.add_argument(
        "--rows", nargs="+", type=_row_count, metavar="N", help="row counts, in place of each sweep's own"
    )
    parser.add_argument("--mode", nargs="+", choices=_MODES, help="default: both on a GPU, else eager")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("bench-results"),
        metavar="FOLDER",
        help="for the results and the plots (default: %(default)s)",
    )
    parser.add_argument("--plot", type=Path, metavar="JSON", help="draw saved results, and time nothing")
    for suite in _STANDALONE.values():
        for flag, keywords in suite.flags.items():
            parser.add_argument(f"--{flag}", **keywords)


def _refuse(options: argparse.Namespace, flags: Iterable[str], reason: str) -> None:
    for flag in flags:
        if getattr(options, flag) is not None:
            raise ValueError(f"{reason}, so it cannot be used with --{flag}")


def _plan(options: argparse.Namespace, suites: list[str]) -> sweeping.Plan:
    on_gpu = torch.cuda.is_available()
    modes = options.mode or (_MODES if on_gpu else ["eager"])
    if "graph" in modes and not on_gpu:
        raise ValueError("--mode graph needs a GPU, and PyTorch finds none")
    # At given row counts these two are the same sweep.
    names = options.sweep or [name for name in cases.SWEEPS if not (options.rows and name == "steps")]
    sweeps = {}
    for name in names:
        own = [rows for rows in cases.SWEEPS[name].rows if on_gpu or rows <= _MOST_DEFAULT_CPU_ROWS]
        sweeps[name] = cases.points(name, sorted(set(options.rows or own)))
    return sweeping.Plan(suites, sweeps, sorted(set(modes)))


def _draw(found: results.Results, folder: Path) -> None:
    try:
        from lora_ops.bench import plot
    except ImportError as error:
        raise ImportError(f"plots need matplotlib, from pip install 'lora-ops[plot]' ({error})") from None
    for path in plot.draw(found, folder):
        print(f"wrote {path}")


def _redraw(options: argparse.Namespace) -> None:
    own_flags = [flag for suite in _STANDALONE.values() for flag in suite.flags]
    _refuse(options, ["suite", *_SWEEP_FLAGS, *own_flags], "--plot times nothing")
    found = results.read(options.plot)
    if not found["records"]:
        raise ValueError(f"{options.plot} holds no cases")
    results.require_writable(options.output)
    _draw(found, options.output)


def _remove_plots(folder: Path) -> None:
    """An earlier run's plots would pass for this one's. Files of other names are not ours."""
    for sweep in cases.SWEEPS:
        for mode in _MODES:
            (folder / results.plot_name(sweep, mode)).unlink(missing_ok=True)


def _sweep(plan: sweeping.Plan, path: Path) -> None:
    print(f"Saving each case to {path}")
    _remove_plots(path.parent)
    found = sweeping.run(plan, path)
    print(f"\nwrote {path}")
    try:
        _draw(found, path.parent)
    except ImportError as error:
        print(f"No plot: {error}. Draw it later with: lora-ops bench --plot {path}")


def run(options: argparse.Namespace) -> None:
    if options.plot:
        return _redraw(options)
    names = list(dict.fromkeys(options.suite or sweeping.SUITES))
    swept = [name for name in names if name in sweeping.SUITES]
    if not swept:
        _refuse(options, _SWEEP_FLAGS, f"--suite {' '.join(names)} has no sweeps")
    for name, suite in _STANDALONE.items():
        if name not in names:
            _refuse(options, suite.flags, f"this run leaves out --suite {name}")
    plan = _plan(options, swept)
    paths = {name: options.output / (_RESULTS if name in swept else f"{name}.json") for name in names}
    results.require_writable(options.output)
    for path in paths.values():
        if path.is_dir():
            raise OSError(f"cannot write {path}: it is a folder")
    if swept:
        _sweep(plan, options.output / _RESULTS)
    for name in names:
        if name in _STANDALONE:
            _STANDALONE[name].run(options, paths[name])
            print(f"\nwrote {paths[name]}")
