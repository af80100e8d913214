"""The Triton back end. Importing it imports Triton, so the registry does that at the first GPU call."""

from lora_ops.kernels.dense import add_lora, expand, linear, shrink
from lora_ops.kernels.routing import route

__all__ = ["add_lora", "expand", "linear", "route", "shrink"]
