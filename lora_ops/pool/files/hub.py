"""Fetches an adapter's two files from the Hugging Face hub, or from its cache."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?P<subfolder>(?:/\w[\w.+= -]*)*)/?(?:@(?P<revision>\w[\w./+-]*?)/?)?",
    re.ASCII,
)


class Address(NamedTuple):
    repo: str
    subfolder: str
    revision: str | None


def address(source: str) -> Address | None:
    """The parts of "owner/name/subfolder@revision", or None for a path.

    A slip in "adapters/sql" must not fetch a stranger's adapter, so a source that begins with a local
    folder is a path unless it names a revision.
    """
    found = _ID.fullmatch(source)
    if not found or ".." in source or os.path.lexists(source):
        return None
    if not found["revision"] and os.path.isdir(source.partition("/")[0]):
        return None
    return Address(found["repo"], found["subfolder"].lstrip("/"), found["revision"])


def fetch(where: Address, config: str, weights: Sequence[str]) -> tuple[Path, Path]:
    """The cached config, and the first of `weights` that the same commit has."""
    config_file = first_present(where, [config])
    # The cache keeps a file at snapshots/<commit>/<subfolder>/<name>.
    commit = config_file.parents[len(Path(where.subfolder).parts)].name
    return config_file, first_present(where._replace(revision=commit), weights)


def first_present(where: Address, names: Sequence[str]) -> Path:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ValueError("a hub id needs huggingface_hub: pip install 'lora-ops[hf]'") from None
    failures: list[Exception] = []
    for name in names:  # While the hub is down, a later one may still be in the cache.
        try:
            return Path(hf_hub_download(where.repo, name, subfolder=where.subfolder, revision=where.revision))
        except errors.EntryNotFoundError as error:
            failures.append(error)
        except Exception as error:  # Each transport under huggingface_hub has its own types.
            _check_not_refused(error)
            raise ValueError(f"the download of {name} from the hub failed: {error}") from error
    for failure in failures:
        _check_not_refused(failure)
    wanted = " or ".join(names)
    if any(isinstance(error, errors.LocalEntryNotFoundError) for error in failures):
        reason = "the hub is offline or out of reach, and its cache"
    else:
        reason = "the hub's repository"
    raise ValueError(f"{reason} has no {wanted}") from failures[0]


def _check_not_refused(error: Exception) -> None:
    """huggingface_hub reports most of the hub's refusals as a file that is missing from its cache."""
    for link in (error, error.__cause__):
        status = getattr(getattr(link, "response", None), "status_code", None)
        if status in (401, 403):
            raise ValueError(
                f"the hub refused access ({status}): the repository is gated, private or misspelled. "
                "Ask for access on its page, and log in with a token that may read it"
            ) from error
        if status is not None and status != 404:
            raise ValueError(f"the hub answered with status {status}") from error
