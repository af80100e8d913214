"""The flags of `lora-ops tune`. Triton is imported only once they are known to be good."""

import argparse
import importlib.util
import os
from pathlib import Path

import torch

from fake_impls import checks
from lora_ops.core.shapes import Shape
from lora_ops.formats import QUANTIZATIONS
from lora_ops.tuning import FOLDER_VARIABLE
from lora_ops.tuning.search import layers

_ROWS = [1 << power for power in range(14)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", nargs="?", type=Path, help="a local Hugging Face config.json, or its folder; put it first")
    add(
        "--dense",
        action="append",
        default=[],
        metavar="K:N,...",
        help="a layer's in_features, and its slices' out_features",
    )
    add("--experts", action="append", default=[], metavar="HIDDEN:INNER:EXPERTS:TOP_K", help="w13 and w2")
    add("--rank", nargs="+", type=int, default=[16], help="the slots' rank capacities (default: 16)")
    add("--rows", nargs="+", type=int, default=_ROWS, help="batch sizes (default: 1, 2, 4, ... 8192)")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--quantization", choices=QUANTIZATIONS, help="of the base weights (default: none)")
    add("--output", type=Path, metavar="FOLDER", help=f"where the table goes (default: ${FOLDER_VARIABLE})")


def _shapes(options: argparse.Namespace, itemsize: int) -> list[Shape]:
    """Lists the distinct rounded shapes that the flags ask for, with each layer's sizes together."""
    chosen = layers.of_config(options.config) if options.config else []
    chosen += [layer for text in options.dense for layer in layers.parse_dense(text)]
    chosen += [layer for text in options.experts for layer in layers.parse_experts(text)]
    if not chosen:
        raise ValueError("name a config.json, or give shapes with --dense or --experts")
    for flag, values, most in (("rank", options.rank, checks.MAX_RANK), ("rows", options.rows, 1 << 20)):
        if bad := [value for value in values if not 1 <= value <= most]:
            raise ValueError(f"--{flag} must be 1 to {most}, got {bad[0]}")
    shapes = (
        Shape(
            rows,
            rank=rank,
            itemsize=itemsize,
            quantization=options.quantization or "",
            **layer._asdict(),
        ).rounded()
        for rank in options.rank
        for layer in chosen
        for rows in sorted(options.rows)
    )
    return list(dict.fromkeys(shapes))


def run(options: argparse.Namespace) -> None:
    dtype = getattr(torch, options.dtype)
    shapes = _shapes(options, dtype.itemsize)
    if not (folder := options.output or os.environ.get(FOLDER_VARIABLE)):
        raise ValueError(f"name a folder for the table with --output, or set {FOLDER_VARIABLE}")
    if not torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        raise ValueError("tuning needs a GPU and Triton; on other devices the ops have no configs")
    from lora_ops.tuning.search.fill import fill_table

    fill_table(Path(folder).expanduser(), shapes, dtype)
    if str(folder) != os.environ.get(FOLDER_VARIABLE):
        print(f"To use it, set {FOLDER_VARIABLE}={Path(folder).expanduser().resolve()}")
