"""Regular expressions from a config, matched in bounded time.

A key of `rank_pattern` or `alpha_pattern` is an expression for a layer's whole path, or for its tail after
a dot. Most only spell out a path, and are looked up in tables. The others are compiled, and draw on a
`Budget`.
"""

import math
import re
import reprlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import regex

_MAX_KEYS = 50_000
_MAX_TABLES = 256
_MAX_SPELLED_LENGTH = 256
_SIZE_OF_EMPTY_PATTERN = 10

_SPELLED = re.compile(r"(?P<start>\^?\.\*|\^|)(?P<text>(?:[\w.-]|\\[._-])+)\$?")
_WILDCARD = re.compile(r"(?<!\\)\.")
# Fuzzy matches and POSIX classes: `regex`, which has the timeout, would not read them as PEFT's `re` does.
_OTHER_DIALECT = re.compile(r"(?<!\\)\{(?!\d{0,9}(,\d{0,9})?\})|\[:")
_REPEAT = re.compile(r"(?P<character>[\w.\]])?(?:\+|\{(?P<least>\d{1,9}))")


class PatternError(ValueError):
    """A fault of the config, though it may show only when the weights' paths are matched."""


@dataclass
class Budget:
    """What the compiled patterns of one config may still take: their size, and processor time to match."""

    size: int = 30_000
    seconds: float = 0.75


def targets_budget() -> Budget:
    """For an expression that selects modules: a program may have joined thousands of paths into one."""
    return Budget(size=200_000, seconds=2)


class Pattern:
    """A regular expression for whole paths, between `before` and `after`. `label` names it in errors."""

    def __init__(self, label: str, text: str, budget: Budget, before: str = "", after: str = "") -> None:
        self._label, self._budget = f"{label} {reprlib.repr(text)}", budget
        if len(text) < budget.size and (found := _OTHER_DIALECT.search(text)):
            raise self._refusal(f"is no regular expression that is supported, at position {found.start()}")
        budget.size -= _SIZE_OF_EMPTY_PATTERN + (_size(text) if len(text) < budget.size else len(text))
        if budget.size <= 0:
            raise self._refusal("and any before it are too long, with their repeats written out")
        whole = f"{before}(?:{text}){after}" if before else text
        try:
            re.compile(text)
            self._compiled = regex.compile(whole, regex.VERSION0, cache_pattern=False)
        except (re.error, regex.error) as error:
            raise self._refusal(f"is no regular expression: {error.msg}") from None
        except RecursionError:
            raise self._refusal("is nested too deeply") from None

    def fullmatch(self, path: str) -> Any:
        budget, started = self._budget, time.thread_time()
        try:
            found = self._compiled.fullmatch(path, timeout=max(budget.seconds, 0))
            budget.seconds -= time.thread_time() - started
        except (TimeoutError, MemoryError):
            budget.seconds = 0
        if budget.seconds <= 0:
            raise self._refusal(f"and any before it take too long to match {path}")
        return found

    def _refusal(self, reason: str) -> PatternError:
        return PatternError(f"{self._label} {reason}")


def _size(text: str) -> int:
    """An upper bound on the length with repeats written out, as `regex` does, with no timeout, to compile."""
    repeats = [(found["character"], int(found["least"] or 1)) for found in _REPEAT.finditer(text)]
    of_characters = max((least for character, least in repeats if character), default=1)
    of_groups = math.prod(least + 1 for character, least in repeats if not character)
    return len(text) * max(of_characters, 1) * of_groups


class _Layout(NamedTuple):
    """How a spelled-out key starts, and the lengths of its pieces between wildcards."""

    start: str
    lengths: tuple[int, ...]


class _Table:
    """The spelled-out keys of one layout, by their pieces."""

    def __init__(self, layout: _Layout) -> None:
        self._start, self._length = layout.start, sum(layout.lengths) + len(layout.lengths) - 1
        pieces, at = [], 0
        for length in layout.lengths:
            pieces.append(slice(at, at + length))
            at += length + 1
        self._pieces: Callable[[str], Any] = itemgetter(*pieces)
        self._indices: dict[Any, int] = {}

    def add(self, text: str, index: int) -> None:
        self._indices.setdefault(self._pieces(text), index)

    def find(self, path: str) -> int | None:
        at = len(path) - self._length
        if at < 0 or (at and (self._start == "^" or (not self._start and path[at - 1] != "."))):
            return None
        return self._indices.get(self._pieces(path[at:]))


class Patterns:
    """The keys of the config's `field`, in file order."""

    def __init__(self, field: str, keys: Collection[str], budget: Budget) -> None:
        if len(keys) > _MAX_KEYS:
            raise ValueError(f"{field} has {len(keys):,} keys, above the limit of {_MAX_KEYS:,}")
        if others := [key for key in keys if not isinstance(key, str)]:
            raise PatternError(f"{field} key {reprlib.repr(others[0])} must be a string")
        self._tables: dict[_Layout, _Table] = {}
        self._found: dict[str, int | None] = {}
        self._compiled = [
            (index, Pattern(f"{field} key", key, budget, before=r"(.*\.)?"))
            for index, key in enumerate(keys)
            if not self._tabulate(index, key)
        ]

    def first(self, path: str) -> int | None:
        """The position of the first key that matches."""
        if path not in self._found:
            found = (table.find(path) for table in self._tables.values())
            spelled = min((index for index in found if index is not None), default=None)
            self._found[path] = self._first_compiled(path, spelled)
        return self._found[path]

    def _first_compiled(self, path: str, spelled: int | None) -> int | None:
        for index, pattern in self._compiled:
            if spelled is not None and spelled < index:
                break
            if pattern.fullmatch(path):
                return index
        return spelled

    def _tabulate(self, index: int, key: str) -> bool:
        found = _SPELLED.fullmatch(key) if len(key) <= _MAX_SPELLED_LENGTH else None
        if not found:
            return False
        pieces = [piece.replace("\\", "") for piece in _WILDCARD.split(found["text"])]
        layout = _Layout(found["start"], tuple(map(len, pieces)))
        if layout not in self._tables:
            if len(self._tables) == _MAX_TABLES:
                return False
            self._tables[layout] = _Table(layout)
        self._tables[layout].add(".".join(pieces), index)
        return True
