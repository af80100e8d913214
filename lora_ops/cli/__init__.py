"""The `lora-ops` command.

Each command is a module with `add_arguments(parser)` and `run(options)`. What the parser refuses ends with
exit status 2. What `run` raises from `_USER_ERRORS` becomes one line and exit status 1.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch

from lora_ops import __version__
from lora_ops._files import printable
from lora_ops.cli import bench, demo, generate, tune

_COMMANDS = {
    "demo": (demo, "run a compiled batch of mixed adapters, check it against float64, and time it"),
    "generate": (generate, "run prompts on a Hugging Face model in one batch, each with its own adapter"),
    "bench": (bench, "time the adapters beside the base layer, their floors, vLLM and SGLang"),
    "tune": (
        tune,
        "search for the fastest configs of a model's layers on this GPU, and write them to a table",
    ),
}
# A bad value, a file that cannot be read or written, a missing extra, a failed check of values, a full GPU.
_USER_ERRORS = (ValueError, OSError, ImportError, ArithmeticError, torch.OutOfMemoryError)


def _error_line(prog: str, error: object) -> str:
    return f"{prog}: error: {printable(' '.join(str(error).splitlines()))}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{_error_line(self.prog, message)} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lora-ops", description="Multi-LoRA kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, (module, summary) in _COMMANDS.items():
        # An abbreviation would stop working when a later flag shares its prefix.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run, prog=command.prog)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except _USER_ERRORS as error:
        sys.exit(_error_line(options.prog, error))
    except KeyboardInterrupt:
        print(f"{options.prog}: interrupted", file=sys.stderr)
        sys.exit(130)
