"""The `lora-ops` command.

Each command is a module with `add_arguments(parser)` and `run(options)`. What the parser refuses ends with
exit status 2. What `run` raises from `_USER_ERRORS` becomes one line and exit status 1.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch

from lora_ops import __version__
from lora_ops._files import printable

_COMMANDS = {
    "demo": "run a compiled batch of mixed adapters, check it against float64, and time it",
    "generate": "run prompts on a Hugging Face model in one batch, each with its own adapter",
    "bench": "time the adapters beside the base layer, their floors, vLLM and SGLang",
    "tune": "search for the fastest configs of a model's layers on this GPU, and write them to a table",
}
# A bad value, a file that cannot be read or written, a missing extra, a failed check of values, a full GPU.
_USER_ERRORS = (ValueError, OSError, ImportError, ArithmeticError, torch.OutOfMemoryError)


def _error_line(prog: str, error: object) -> str:
    return f"{prog}: error: {printable(' '.join(str(error).splitlines()))}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{_error_line(self.prog, message)} (see {self.prog} --help)\n")


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    """Builds the parser. If the arguments start with a command, it imports no other."""
    parser = _Parser(prog="lora-ops", description="Multi-LoRA kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name in arguments[:1] if arguments and arguments[0] in _COMMANDS else _COMMANDS:
        module, summary = importlib.import_module(f"{__name__}.{name}"), _COMMANDS[name]
        # An abbreviation would stop working when a later flag shares its prefix.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run, prog=command.prog)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser(arguments).parse_args(arguments)
    try:
        options.run(options)
    except _USER_ERRORS as error:
        sys.exit(_error_line(options.prog, error))
    except KeyboardInterrupt:
        print(f"{options.prog}: interrupted", file=sys.stderr)
        sys.exit(130)
