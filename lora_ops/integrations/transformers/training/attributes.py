"""A trainer reads its state from attributes, so a call is steered by setting them around it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def temporarily(owner: object, **values: object) -> Iterator[None]:
    """Sets attributes of `owner` until the block ends."""
    earlier = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in earlier.items():
            setattr(owner, name, value)
