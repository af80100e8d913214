"""`lora-ops bench`: its flags, and what it leaves in the output folder."""

import argparse
from pathlib import Path

import torch

from lora_ops.bench import cases, results, sweeping

_MODES = ("graph", "eager")
_MOST_ROWS = 65536
_MOST_DEFAULT_CPU_ROWS = 512
_RESULTS = "results.json"


def _row_count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MOST_ROWS):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {_MOST_ROWS}, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suite", nargs="+", choices=list(sweeping.SUITES), help="default: all")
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
        help=f"for {_RESULTS} and the plots (default: %(default)s)",
    )
    parser.add_argument("--plot", type=Path, metavar="JSON", help="draw saved results, and time nothing")


def _plan(options: argparse.Namespace) -> sweeping.Plan:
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
    return sweeping.Plan(list(dict.fromkeys(options.suite or sweeping.SUITES)), sweeps, sorted(set(modes)))


def _draw(found: results.Results, folder: Path) -> None:
    try:
        from lora_ops.bench import plot
    except ImportError as error:
        raise ImportError(f"plots need matplotlib, from pip install 'lora-ops[plot]' ({error})") from None
    for path in plot.draw(found, folder):
        print(f"wrote {path}")


def _redraw(options: argparse.Namespace) -> None:
    for flag in ("suite", "sweep", "rows", "mode"):
        if getattr(options, flag):
            raise ValueError(f"--plot times nothing, so it cannot be used with --{flag}")
    found = results.read(options.plot)
    if not found["records"]:
        raise ValueError(f"{options.plot} holds no cases")
    results.require_writable(options.output)
    _draw(found, options.output)


def run(options: argparse.Namespace) -> None:
    if options.plot:
        return _redraw(options)
    plan, path = _plan(options), options.output / _RESULTS
    results.require_writable(options.output)
    if path.is_dir():
        raise OSError(f"cannot write {path}: it is a folder")
    print(f"Saving each case to {path}")
    found = sweeping.run(plan, path)
    print(f"\nwrote {path}")
    try:
        _draw(found, options.output)
    except ImportError as error:
        print(f"No plot: {error}. Draw it later with: lora-ops bench --plot {path}")
