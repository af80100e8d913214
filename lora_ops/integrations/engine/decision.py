"""Tries the ways to serve each of an engine's layers, and reports where the layers went."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fake_impls import checks
from lora_ops.integrations.engine.check import Candidate, Disagreement, Unsupported, install_checked
from lora_ops.integrations.engine.switch import ADD_ON
from lora_ops.ops import back_ends

ENGINE = "engine"  # the way of a layer that the plugin leaves alone
DIFFERED = "RESULTS DIFFERED in the check at start-up"


class Decision(NamedTuple):
    """The way that a layer went, and why it did not go a faster one."""

    candidate: Candidate | None
    reason: str = ""
    is_alarming: bool = False  # a way that should have served it was wrong, or raised

    @property
    def way(self) -> str:
        return ENGINE if self.candidate is None else self.candidate.way


def describe(error: Exception) -> str:
    """Returns an exception as a reason, on one line."""
    if isinstance(error, Disagreement):
        return DIFFERED
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, Unsupported) else f"{type(error).__name__}: {first_line}"


def require_within_limits(num_slots: int, rank: int, device: torch.device, is_batch_invariant: bool) -> None:
    """Raises `Unsupported` if the ops cannot serve an engine with these settings at all."""
    if device.type not in ("cuda", "cpu"):
        raise Unsupported(f"it serves CUDA, ROCm and CPUs, and the device is {device.type}")
    if num_slots > checks.MAX_SLOTS:
        raise Unsupported(f"it serves at most {checks.MAX_SLOTS} slots, not {num_slots}")
    if rank > checks.MAX_RANK:
        raise Unsupported(f"it serves ranks up to {checks.MAX_RANK}, not {rank}")
    if is_batch_invariant and not back_ends.uses_kernels(torch.empty(0, device=device)):
        raise Unsupported(f"its PyTorch back end, which serves {device.type}, is not batch-invariant")


def refusal(reason: str) -> Callable[[], Candidate]:
    """Returns a way that serves nothing, and gives this reason."""

    def refuse() -> Candidate:
        raise Unsupported(reason)

    return refuse


@torch.no_grad()
def decide(ways: Iterable[Callable[[], Candidate]], warms_up: bool, logger: logging.Logger) -> Decision:
    """Installs the first of a layer's ways that passes the check. Whatever they raise, it does not."""
    reason, is_alarming = "", False
    for make_candidate in ways:
        try:
            candidate = make_candidate()
            install_checked(candidate, warms_up)
        except Exception as error:
            logger.debug("lora-ops passes over a way to serve a layer", exc_info=True)
            is_expected = isinstance(error, Unsupported)
            if not (is_expected and is_alarming):
                reason, is_alarming = describe(error), not is_expected
        else:
            return (
                Decision(candidate, reason, is_alarming) if candidate.way == ADD_ON else Decision(candidate)
            )
    return Decision(None, reason, is_alarming)


def uninstall(decisions: Mapping[str, Decision]) -> None:
    """Gives all these layers back to the engine."""
    for decision in decisions.values():
        if decision.candidate is not None:
            decision.candidate.uninstall()


@contextmanager
def agreeing_with_peers(
    decisions: dict[str, Decision], names: Collection[str], cpu_group: Any
) -> Iterator[Collection[str]]:
    """On leaving, gives the engine back each of the named layers that any worker of the group does not serve.

    `names`, which is yielded and is read then, has the layers whose collectives differ between the engine's
    way and ours. All workers must enter. One that raises inside still answers the others: it serves no
    layer.
    """
    served: set[str] = set()
    try:
        yield names
        served = {name for name in names if decisions[name].way != ENGINE}
    finally:
        served_by_worker: list[Any] = [None] * torch.distributed.get_world_size(cpu_group)
        torch.distributed.all_gather_object(served_by_worker, served, group=cpu_group)
    for name in served - set.intersection(*served_by_worker):
        uninstall({name: decisions[name]})
        decisions[name] = Decision(None, "another worker cannot serve it", True)


def report(decisions: Mapping[str, Decision], engine: str, logger: logging.Logger) -> None:
    """Logs one line, which is a warning if any decision is alarming."""
    counts = Counter(decision.way for decision in decisions.values())

    def reasons(way: str) -> str:
        found = Counter(decision.reason for decision in decisions.values() if decision.way == way)
        return f" ({'; '.join(f'{count}: {reason}' for reason, count in found.items())})" if found else ""

    line = f"{counts['linear']} layers run linear, {counts['moe']} run moe, "
    line += f"{counts[ADD_ON]} stay on the add-on path{reasons(ADD_ON)}"
    if counts[ENGINE]:
        line += f", {counts[ENGINE]} are left to {engine}{reasons(ENGINE)}"
    is_alarming = any(decision.is_alarming for decision in decisions.values())
    logger.log(logging.WARNING if is_alarming else logging.INFO, "lora-ops: %s", line)


def report_failure(error: Exception, engine: str, logger: logging.Logger) -> None:
    """Logs the one line of a plugin that serves nothing."""
    logger.debug("lora-ops cannot start", exc_info=error)
    logger.warning("lora-ops: every layer is left to %s (%s)", engine, describe(error))
