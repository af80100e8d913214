"""The PyTorch back end, for every device without Triton. It accepts the tuning scalars and has no use for them."""

from lora_ops.portable.dense import add_lora, expand, linear, shrink
from lora_ops.portable.routing import route

__all__ = ["add_lora", "expand", "linear", "route", "shrink"]
