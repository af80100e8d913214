"""Reads JSON that people have edited, so that every complaint names the file and the key."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn


class _Object(dict[str, Any]):
    """JSON would silently keep the last of two equal keys."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        keys = [key for key, _ in pairs]
        self.repeated = [key for key in self if keys.count(key) > 1] if len(keys) > len(self) else []


class Node(NamedTuple):
    """A value in a file, and the keys that lead to it."""

    path: Path
    key: str
    value: Any

    def fail(self, complaint: str) -> NoReturn:
        raise ValueError(f"{self.path}: {self.key or 'the top level'} {complaint}")

    def refuse(self, expected: str) -> NoReturn:
        came = json.dumps(self.value)
        self.fail(f"must be {expected}, got {came if len(came) <= 60 else came[:57] + '...'}")

    def child(self, name: str, value: Any = None) -> "Node":
        return Node(self.path, f"{self.key}.{name}" if self.key else name, value)

    def members(
        self, known: Collection[str] | None = None, required: Collection[str] = ()
    ) -> dict[str, "Node"]:
        if not isinstance(self.value, dict):
            self.refuse("an object")
        for name in getattr(self.value, "repeated", ()):
            self.child(name).fail("is given twice")
        for name in self.value:
            if known is not None and name not in known:
                self.child(name).fail(f"is not a key here; expected one of {', '.join(known)}")
        for name in required:
            if name not in self.value:
                self.child(name).fail("is missing")
        return {name: self.child(name, value) for name, value in self.value.items()}

    def numbered(self) -> dict[int, "Node"]:
        """The members of an object whose keys are whole numbers."""
        members = {}
        for name, member in self.members().items():
            if not (name.isascii() and name.isdigit() and len(name) <= 18):
                member.fail("is not a key here; expected a whole number")
            if int(name) in members:
                member.fail("is given twice")
            members[int(name)] = member
        return members

    def elements(self) -> list["Node"]:
        if not isinstance(self.value, list):
            self.refuse("a list")
        return [Node(self.path, f"{self.key}[{index}]", value) for index, value in enumerate(self.value)]

    def integer(self, allowed: Sequence[int]) -> int:
        if type(self.value) is not int or self.value not in allowed:
            is_range = isinstance(allowed, range)
            self.refuse(
                f"a whole number from {allowed[0]} to {allowed[-1]}"
                if is_range
                else f"one of {list(allowed)}"
            )
        return self.value


def read_text(path: Path) -> str:
    """In UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace")


def parse(path: Path, text: str) -> Node:
    try:
        return Node(path, "", json.loads(text, object_pairs_hook=_Object))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None
