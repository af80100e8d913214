"""The strategies, in order of preference. The last serves every call."""

from lora_ops.kernels.fused_shrink_expand import FusedShrinkExpand
from lora_ops.kernels.persistent_linear import PersistentLinear
from lora_ops.kernels.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.splitk_linear import SplitKLinear
from lora_ops.kernels.strategy import Strategy

STRATEGIES: tuple[type[Strategy], ...] = (
    SplitKLinear,
    PersistentLinear,
    FusedShrinkExpand,
    ShrinkThenExpand,
)
