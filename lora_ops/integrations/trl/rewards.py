"""GRPO's statistics that span a whole generation batch, computed here on one adapter's completions.

`scores` is always [completions, reward functions], with NaN where a function gave None. The completions of
one prompt are adjacent.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from trl.trainer.utils import nanstd

from lora_ops.integrations.transformers.training.collation import NO_ADAPTER

_EPSILON = 1e-4  # what TRL adds to a standard deviation


def total_rewards(scores: Tensor, weights: Tensor) -> Tensor:
    """Returns each completion's weighted sum of scores, or NaN if no function has scored it."""
    return (scores * weights).nansum(-1).masked_fill(scores.isnan().all(-1), torch.nan)


def _centred(values: Tensor, group_size: int) -> Tensor:
    """Returns the values less their group's mean, as [groups, group_size, ...]."""
    groups = values.unflatten(0, (-1, group_size))
    # Shifted by a member first, so that a group of equal values gives exact zeros.
    groups = groups - groups.nanmedian(1, keepdim=True).values
    return groups - groups.nanmean(1, keepdim=True)


def batch_scaled_advantages(
    scores: Tensor, weights: Tensor, group_size: int, normalises_first: bool
) -> Tensor:
    """Returns the advantages under `scale_rewards="batch"`, or under `"normalize_then_sum"`."""
    if normalises_first:
        centred = _centred(scores, group_size)
        normalised = (centred / (nanstd(centred, 1, keepdim=True) + _EPSILON)).flatten(0, 1)
        rewards = total_rewards(normalised.nan_to_num().where(~scores.isnan(), torch.nan), weights)
        deviations = rewards - rewards.nanmean()
    else:
        rewards = total_rewards(scores, weights)
        deviations = _centred(rewards, group_size).flatten()
    return (deviations / (nanstd(rewards) + _EPSILON)).nan_to_num()


class RewardLog:
    """The completions since the last log. An adapter's share varies, so batches cannot be averaged."""

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, adapter_ids: Tensor, scores: Tensor, lengths: Tensor) -> None:
        self._batches.append((adapter_ids, scores, lengths))

    def take(self, weights: Tensor, function_names: Sequence[str]) -> dict[int, dict[str, float]]:
        """Returns the statistics by adapter id, and forgets the completions."""
        if not self._batches:
            return {}
        ids, scores, lengths = map(torch.cat, zip(*self._batches, strict=True))
        self._batches = []
        return {
            adapter_id: _statistics(
                scores[ids == adapter_id], lengths[ids == adapter_id], weights, function_names
            )
            for adapter_id in ids[ids != NO_ADAPTER].unique().tolist()
        }


def _statistics(
    scores: Tensor, lengths: Tensor, weights: Tensor, function_names: Sequence[str]
) -> dict[str, float]:
    """Returns the rewards' mean and standard deviation and the completions' mean length, by TRL's names."""
    rewards = total_rewards(scores, weights)
    found = {"reward": rewards.nanmean(), "reward_std": nanstd(rewards)}
    found["completions/mean_length"] = lengths.float().mean()
    for name, column in zip(function_names, scores.T, strict=True):
        found |= {f"rewards/{name}/mean": column.nanmean(), f"rewards/{name}/std": nanstd(column)}
    return {key: float(value) for key, value in found.items()}
