"""The keys of PEFT's `rank_pattern` and `alpha_pattern`, matched in bounded time.

A key is a regular expression for a layer's whole path, or for its tail after a dot. Most only spell
out a path, and are looked up in tables. The others are compiled, and draw on a `Budget`.
"""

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
_MAX_DEPTH = 16
_SIZE_OF_EMPTY_KEY = 10

_SPELLED = re.compile(r"(?P<start>\^?\.\*|\^|)(?P<text>(?:[\w.-]|\\[._-])+)\$?")
_WILDCARD = re.compile(r"(?<!\\)\.")
# The syntax that `regex`, which has a timeout, reads as PEFT's `re` does.
_TOKEN = re.compile(
    r"""(?P<open>\((?:\?(?:i?:|<?[=!]|P<\w+>)|(?![?*])))
    | (?P<close>\))
    | (?P<repeat>\+|\{(?=,?\d)(?P<least>\d{0,9})(?:,\d{0,9})?\})
    | \[\^?(?:\\[dDsSwW\W]|[^\\\[\]])+\]
    | \\[AbBdDsSwWZ\W_]
    | [^\\\[({]""",
    re.VERBOSE | re.ASCII,
)


class PatternError(ValueError):
    """A fault of the config, though it may show only when the weights' paths are matched."""


@dataclass
class Budget:
    """What the compiled keys of one config may still take: their size, and processor time to match."""

    size: int = 30_000
    seconds: float = 0.75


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
        self._cut: Callable[[str], Any] = itemgetter(*pieces)
        self._indices: dict[Any, int] = {}

    def add(self, text: str, index: int) -> None:
        self._indices.setdefault(self._cut(text), index)

    def find(self, path: str) -> int | None:
        at = len(path) - self._length
        if at < 0 or (at and (self._start == "^" or (not self._start and path[at - 1] != "."))):
            return None
        return self._indices.get(self._cut(path[at:]))


class Patterns:
    """The keys of the config's `field`, in file order."""

    def __init__(self, field: str, keys: Collection[str], budget: Budget) -> None:
        if len(keys) > _MAX_KEYS:
            raise ValueError(f"{field} has {len(keys):,} keys, above the limit of {_MAX_KEYS:,}")
        self._field, self._budget = field, budget
        self._tables: dict[_Layout, _Table] = {}
        self._found: dict[str, int | None] = {}
        # All are measured before any is compiled, which is the slow part.
        rest = [(index, key) for index, key in enumerate(keys) if self._needs_compiling(index, key)]
        self._compiled = [(index, key, self._compile(key)) for index, key in rest]

    def first(self, path: str) -> int | None:
        """The position of the first key that matches."""
        if path not in self._found:
            found = (table.find(path) for table in self._tables.values())
            spelled = min((index for index in found if index is not None), default=None)
            self._found[path] = self._first_compiled(path, spelled)
        return self._found[path]

    def _first_compiled(self, path: str, spelled: int | None) -> int | None:
        for index, key, pattern in self._compiled:
            if spelled is not None and spelled < index:
                break
            started = time.thread_time()
            try:
                found = pattern.fullmatch(path, timeout=max(self._budget.seconds, 0))
                self._budget.seconds -= time.thread_time() - started
            except (TimeoutError, MemoryError):
                self._budget.seconds = 0
            if self._budget.seconds <= 0:
                raise self._refusal(key, f"and those before it take too long to match {path}")
            if found:
                return index
        return spelled

    def _needs_compiling(self, index: int, key: object) -> bool:
        if not isinstance(key, str):
            raise self._refusal(key, "must be a string")
        if self._tabulate(index, key):
            return False
        self._budget.size -= _SIZE_OF_EMPTY_KEY + self._size(key)
        return True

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

    def _size(self, key: str) -> int:
        """The key's length with its repeats written out, as `regex` writes them when it compiles."""
        groups, last, at = [0], 0, 0
        while at < len(key):
            if not (token := _TOKEN.match(key, at, at + self._budget.size + 1)):
                raise self._refusal(key, f"is no regular expression that is supported, at position {at}")
            at = token.end()
            if token["open"]:
                groups.append(1)
            elif token["close"] and len(groups) > 1:
                last = groups.pop()
                groups[-1] += last
            elif token["close"]:
                raise self._refusal(key, "is no regular expression: a parenthesis is never opened")
            elif token["repeat"]:
                groups[-1] += 1 + last * int(token["least"] or 1)
            else:
                last = len(token[0])
                groups[-1] += last
            if len(groups) > _MAX_DEPTH:
                raise self._refusal(key, "is nested too deeply")
            if sum(groups) + _SIZE_OF_EMPTY_KEY >= self._budget.size:
                raise self._refusal(key, "and those before it are too long, with their repeats written out")
        return sum(groups)

    def _compile(self, key: str) -> Any:
        try:
            return regex.compile(rf"(?:.*\.)?(?:{key})", regex.VERSION0, cache_pattern=False)
        except regex.error as error:
            raise self._refusal(key, f"is no regular expression: {error.msg}") from None

    def _refusal(self, key: object, reason: str) -> PatternError:
        return PatternError(f"{self._field} key {reprlib.repr(key)} {reason}")
