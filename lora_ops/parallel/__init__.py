"""Tensor and expert parallelism on torch.distributed. The names in `__all__` are public."""

from lora_ops.parallel.experts import MoeShard, moe, shard_moe
from lora_ops.parallel.layers import gather, linear, replicated, sum_experts
from lora_ops.parallel.shards import Shard, shard_base, shard_columns, shard_experts, shard_rows, unshard

__all__ = [
    "MoeShard",
    "Shard",
    "gather",
    "linear",
    "moe",
    "replicated",
    "shard_base",
    "shard_columns",
    "shard_experts",
    "shard_moe",
    "shard_rows",
    "sum_experts",
    "unshard",
]
