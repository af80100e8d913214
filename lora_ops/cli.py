"""The `lora-ops` command."""

import argparse
from collections.abc import Sequence

from lora_ops import demo


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="lora-ops", description="Multi-LoRA kernels for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="command")
    summary = "run a compiled batch of mixed adapters, check it against float64, and time it"
    commands.add_parser("demo", help=summary, description=summary).set_defaults(run=demo.run)
    parser.parse_args(arguments).run()
