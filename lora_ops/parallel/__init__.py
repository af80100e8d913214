"""Tensor and expert parallelism on torch.distributed. The names in `__all__` are public."""

from lora_ops.parallel.layers import linear, sum_experts
from lora_ops.parallel.shards import Shard, shard_base, shard_columns, shard_experts, shard_rows

__all__ = ["Shard", "linear", "shard_base", "shard_columns", "shard_experts", "shard_rows", "sum_experts"]
