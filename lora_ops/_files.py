"""Reading a JSON file, quoting a file in a message, and writing a file that others may be reading."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

_MAX_JSON_BYTES = 8 << 20


def printable(message: object) -> str:
    """Escapes the control characters of a message that quotes a file, since a terminal would act on them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(message))


def read_json_object(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object. Any failure is a ValueError that names the file."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_JSON_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is too large for a config: the limit is {_MAX_JSON_BYTES:,} bytes")
    try:
        fields = json.loads(content)  # as bytes, so that any byte-order mark is understood
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(fields).__name__}")
    return fields


def replace_file(path: Path, content: bytes) -> None:
    """Writes a file atomically: a reader sees the old one or the new one, whenever the writer stops."""
    path = path.resolve()  # a link keeps pointing at the file
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
