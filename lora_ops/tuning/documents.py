"""Reads JSON that people have edited against a pydantic schema. Every error names the file and the key."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    StrictInt,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    create_model,
)


class _Object(dict[str, Any]):
    """A JSON object that lists its repeated keys, of which `json` would silently keep the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


def _without_repeats(value: Any) -> Any:
    if not isinstance(value, _Object):
        raise ValueError("Input should be an object")
    if value.repeated:
        raise ValueError(f"{value.repeated[0]} is given twice")
    return value


def object_of(
    fields: dict[str, Any], required: Collection[str] = (), extra: Literal["forbid", "ignore"] = "forbid"
) -> Any:
    """The schema of an object, which gives a dict of the fields that it has."""
    members: Any = {name: (schema, ... if name in required else None) for name, schema in fields.items()}
    model = create_model("Object", __config__=ConfigDict(extra=extra), **members)
    as_dict = AfterValidator(
        lambda found: {name: value for name, value in found if name in found.model_fields_set}
    )
    return Annotated[model, BeforeValidator(_without_repeats), as_dict]


def numbered(member: Any) -> Any:
    """The schema of an object whose keys are whole numbers. They stay strings."""
    key = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,18}$")]
    return Annotated[dict[key, member], BeforeValidator(_without_repeats)]


def integer(allowed: Sequence[int], or_zero: bool = False) -> Any:
    choices = (
        f"from {allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else f"one of {list(allowed)}"
    )

    def check(value: int) -> int:
        if value not in allowed and not (or_zero and value == 0):
            raise ValueError(f"Input should be {choices}")
        return value

    return Annotated[StrictInt, AfterValidator(check)]


def read_text(path: Path) -> str:
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content), errors="replace")


def parse(path: Path, text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_Object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None


def validated(path: Path, value: Any, schema: TypeAdapter[Any], under: str = "") -> Any:
    """Returns `value` as `schema` parses it. `under` is the value's key, if it is not the whole file."""
    try:
        return schema.validate_python(value)
    except ValidationError as errors:
        error = errors.errors()[0]
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"] if step != "[key]"]
    key = (under + "".join(steps)).lstrip(".") or "the top level"
    got = "" if isinstance(error["input"], dict) else f", got {json.dumps(error['input']):.60}"
    raise ValueError(f"{path}: {key}: {error['msg'].removeprefix('Value error, ')}{got}")
