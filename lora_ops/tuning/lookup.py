"""The plan that a call gets."""

import functools

from lora_ops.tuning import rules
from lora_ops.tuning.tiles import Call, Plan, Target, Tiles


@functools.lru_cache(maxsize=1 << 14)
def plan(call: Call, target: Target, forced_shrink: Tiles, forced_expand: Tiles) -> Plan:
    return rules.plan(call.op, call.shape.rounded(), target, forced_shrink, forced_expand)
