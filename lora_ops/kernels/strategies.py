"""The strategies, in order of preference. The last serves every call."""

from lora_ops.kernels.gemm.packed.strategy import PackedLinear
from lora_ops.kernels.gemm.persistent.strategy import PersistentLinear
from lora_ops.kernels.gemm.splitk import SplitKLinear
from lora_ops.kernels.lora.fused_shrink_expand import FusedShrinkExpand
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategy import Strategy

STRATEGIES: tuple[type[Strategy], ...] = (
    PackedLinear,
    SplitKLinear,
    PersistentLinear,
    FusedShrinkExpand,
    ShrinkThenExpand,
)
