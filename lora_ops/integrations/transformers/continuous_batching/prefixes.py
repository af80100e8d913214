"""Keeps the cached prefixes of different adapters apart.

transformers finds a block by a hash of its tokens and of the block before it. So it is shown a request's
first tokens with the salt of its adapters mixed in, which changes the hash of every block.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from lora_ops.integrations.transformers.continuous_batching.turns import ticket_of
from lora_ops.pool import patches


def keep_apart(cache: Any, scheduler: Any) -> None:
    """Changes a `PagedAttentionCache`, whose requests this `Scheduler` has."""
    is_older = hasattr(cache, "mark_shareable_blocks_as_complete")  # as in transformers 5.17
    patches.surround(
        cache, "mark_shareable_blocks_as_complete" if is_older else "mark_complete_blocks", _mark
    )
    patches.surround(cache, "search_prefix_match", functools.partial(_search, scheduler))


def _search(scheduler: Any, method: Callable[..., int], request_id: str, tokens: list[int]) -> int:
    return method(request_id, _salted(scheduler.waiting_requests[request_id], tokens))


def _mark(method: Callable[..., None], state: Any, blocks: Any) -> None:
    if blocks:
        shown = copy.copy(state)
        shown.initial_tokens = _salted(state, state.initial_tokens + state.generated_tokens)
        shown.generated_tokens = []
        method(shown, blocks)


def _salted(state: Any, tokens: list[int]) -> list[int]:
    turn = ticket_of(state).turn
    assert turn is not None
    return [token ^ word for token, word in zip(tokens, turn.salt, strict=False)] + tokens[len(turn.salt) :]
