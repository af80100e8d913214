"""How the lookup, the tables and the tuner see one GEMM of an expert layer, with its shrink."""

from fake_impls.checks import SCALE_BLOCK
from lora_ops.kernels.strategy import Plan, Strategy, Values
from lora_ops.tuning import expert_heuristics
from lora_ops.tuning.configs import CONFIG_VALUES, Config, Op, Shape, Target


class ExpertGemm(Strategy):
    """The only strategy for `Op.MOE`. layer.py launches it, since both GEMMs share one order of the pairs."""

    key = "gemm"
    values = CONFIG_VALUES | {"split": (1, 2, 4, 8)}
    has_base_gemm = True
    table_version = 2

    @classmethod
    def applies(cls, op: Op, shape: Shape, target: Target) -> bool:
        return op is Op.MOE

    @classmethod
    def default_config(cls, shape: Shape, target: Target) -> Config:
        return cls.completed(Plan(cls), shape, target).own

    @classmethod
    def completed(cls, given: Plan, shape: Shape, target: Target) -> Plan:
        own = given.own
        if shape.quantization == "fp8_block":  # a step has one scale for each output
            depth = SCALE_BLOCK if expert_heuristics.quantizes_x(shape.itemsize, target) else own.block_size_k
            own = own._replace(block_size_k=min(depth, SCALE_BLOCK))
        elif shape.quantization and own.block_size_k:  # the depth of an FP8 MMA
            own = own._replace(block_size_k=max(32, own.block_size_k))
        shrink = expert_heuristics.shrink(shape, target, given.shrink) if shape.rank else Config()
        return Plan(cls, shrink, own=expert_heuristics.gemm(shape, target, own))

    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        rows = expert_heuristics.rows_per_expert(shape)
        heights = (16,) if rows <= 4 else (16, 32, 64) if rows <= 32 else (64, 128)
        own: Values = {
            "block_size_m": heights,
            "block_size_n": (32, 64, 128, 256),
            "block_size_k": (SCALE_BLOCK,) if shape.quantization == "fp8_block" else (64, 128, 256),
            "num_warps": (4, 8),
            "num_stages": (2, 3, 4, 5),
            "split": (1, 2, 4),
            "group_size_m": (1, 4, 16),
        }
        shrink: Values = {
            "block_size_m": (16, *heights),
            "block_size_n": (32, 64, 128),
            "block_size_k": (64, 128, 256),
            "num_stages": (2, 3, 4),
            "split": (1, 2, 4, 8),
        }
        return {"own": own, "shrink": shrink} if shape.rank else {"own": own}

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        return ({"shrink": plan.shrink} if any(plan.shrink) else {}) | {cls.key: plan.own}
