"""Tensor and expert parallelism on torch.distributed. The names in `__all__` are public."""

from lora_ops.parallel.layers import gather, linear, replicated, sum_experts
from lora_ops.parallel.shards import Shard, shard_base, shard_columns, shard_experts, shard_rows, unshard

__all__ = [
    "Shard",
    "gather",
    "linear",
    "replicated",
    "shard_base",
    "shard_columns",
    "shard_experts",
    "shard_rows",
    "sum_experts",
    "unshard",
]
