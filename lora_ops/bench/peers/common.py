"""What the peers' callers share."""

import functools
import importlib
from typing import Any

# For experts a peer runs the best of these: the rows of a tile, and the depth of a shrink step.
CONFIGS = ((16, 64), (16, 256), (32, 128), (64, 64))


@functools.cache
def _attempt(module: str) -> Any:
    """Returns the module, or why it failed. A second try would trip over what the first one registered."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        return f"cannot import {module} ({type(error).__name__}: {error})"


def load(module: str) -> Any:
    """Imports a peer's module. Any failure becomes an ImportError."""
    loaded = _attempt(module)
    if isinstance(loaded, str):
        raise ImportError(loaded)
    return loaded


def rank_tile(rank: int) -> int:
    """Returns the size of a tile that holds `rank`. Triton's `dot` needs at least 16."""
    return max(rank, 16)
