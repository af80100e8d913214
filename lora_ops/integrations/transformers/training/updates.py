"""What each adapter has for itself in an optimiser's step: its rate, its clipping and its logs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lora_ops.pool.training.shards import is_shard

Parameters = Mapping[str, Sequence[nn.Parameter]]  # by the adapters' names

_GROUP_KEY = "adapter"


def check_held(optimizer: Any, parameters: Parameters) -> None:
    """Refuses an optimiser that leaves out an adapter, or holds anything else."""
    held = {tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad}
    if missing := [name for name, trained in parameters.items() if held.isdisjoint(trained)]:
        raise ValueError(
            f"the optimiser has no parameter of {missing[0]!r} that needs a gradient: give it "
            "pool.parameters(name), or make a new trainer if the adapter is newer than this one's first run"
        )
    if held.difference(*parameters.values()):
        raise ValueError(
            "the optimiser has a parameter that is no adapter's, which all would share and no checkpoint "
            "would hold: leave the base frozen, and use modules_to_save"
        )


def split_groups(optimizer: Any, parameters: Parameters, rates: Mapping[str, float]) -> None:
    """Splits each of the optimiser's groups into one for each adapter, with that adapter's rate.

    They are sorted by name, so that a saved state fits whatever the order in which the adapters were made.
    """
    members = [(group, set(group["params"])) for group in optimizer.param_groups]
    if rates and len({float(group["lr"] or 0) for group, held in members if held}) > 1:
        raise ValueError("learning_rates would overwrite the different rates of the optimiser's groups")
    optimizer.param_groups = [
        group | {"params": shared, _GROUP_KEY: name} | ({"lr": rates[name]} if name in rates else {})
        for name in sorted(parameters)
        for group, held in members
        if (shared := [parameter for parameter in parameters[name] if parameter in held])
    ]


def rates_of(optimizer: Any, parameters: Parameters) -> dict[str, float]:
    """Returns each adapter's current learning rate."""
    groups = {tensor: group for group in optimizer.param_groups for tensor in group["params"]}
    return {
        name: float(group["lr"])
        for name, held in parameters.items()
        if (group := next(filter(None, map(groups.get, held)), None)) and group["lr"] is not None
    }


def clear_gradients(parameters: Sequence[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.grad = None


def norms_of(parameters: Parameters) -> dict[str, float]:
    """Returns the norm of each adapter's gradient. Under FSDP2 this is a collective."""
    norms: dict[str, Any] = {
        name: torch.nn.utils.get_total_norm([tensor.grad for tensor in held if tensor.grad is not None])
        for name, held in parameters.items()
    }
    return {name: float(norm.full_tensor() if is_shard(norm) else norm) for name, norm in norms.items()}


def loss_logs(key: str, losses: Mapping[str, float], diverged: Collection[str]) -> dict[str, float]:
    """Returns each adapter's loss and their mean. The mean picks checkpoints, so it leaves out a NaN."""
    sound = [loss for name, loss in losses.items() if name not in diverged and math.isfinite(loss)]
    logs = {f"{key}/{name}": loss for name, loss in losses.items()}
    return logs | {key: statistics.fmean(sound or [math.nan])} if losses else logs


class StepLogs:
    """Each adapter's losses in the steps since the last log, and its latest norm and rate."""

    def __init__(self) -> None:
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._latest: dict[str, float] = {}

    def add(self, losses: Mapping[str, float], **latest: Mapping[str, float]) -> None:
        for name, loss in losses.items():
            self._losses[name].append(loss)
        self._latest |= {
            f"{kind}/{name}": value for kind, by_name in latest.items() for name, value in by_name.items()
        }

    def take(self, diverged: Collection[str]) -> dict[str, float]:
        """Returns the entries to log, and forgets them."""
        means = {name: statistics.fmean(losses) for name, losses in self._losses.items()}
        logs = loss_logs("loss", means, diverged) | self._latest
        self._losses.clear()
        self._latest = {}
        return logs
