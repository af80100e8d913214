"""The types of flags that several commands have."""

import argparse
from collections.abc import Callable


def count(most: int | None = None) -> Callable[[str], int]:
    """Returns argparse's `type` for a whole number from 1, up to `most` if that is given."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and int(text) >= 1 and (most is None or int(text) <= most)):
            limit = "up" if most is None else f"to {most}"
            raise argparse.ArgumentTypeError(f"expected a whole number from 1 {limit}, got {text!r}")
        return int(text)

    return parse
