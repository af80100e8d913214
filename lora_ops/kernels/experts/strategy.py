"""How the lookup, the tables and the tuner see one GEMM of an expert layer, with its shrink."""

from lora_ops import formats
from lora_ops.core.configs import CONFIG_VALUES, Config
from lora_ops.core.shapes import Op, Shape
from lora_ops.core.target import Target
from lora_ops.kernels.experts import heuristics
from lora_ops.kernels.gemm import promotion
from lora_ops.kernels.strategy import Plan, Strategy, Values


class ExpertGemm(Strategy):
    """The only strategy for `Op.MOE`. layer.py prepares it, since both GEMMs share one order of the pairs."""

    key = "gemm"
    values = CONFIG_VALUES | {"split": (1, 2, 4, 8)}
    has_base_gemm = True

    @classmethod
    def applies(cls, op: Op, shape: Shape, target: Target) -> bool:
        return op is Op.MOE

    @classmethod
    def default_config(cls, shape: Shape, target: Target) -> Config:
        return cls.completed(Plan(cls), shape, target).main

    @classmethod
    def completed(cls, given: Plan, shape: Shape, target: Target) -> Plan:
        main, weight_format = given.main, formats.named(shape.quantization)
        if weight_format.scales_inputs:  # a step has one scale for each output
            block = weight_format.scale_block[1]
            depth = block if weight_format.quantizes_x(shape.itemsize, target) else main.block_size_k
            main = main._replace(block_size_k=min(depth, block))
        elif weight_format.is_quantized and main.block_size_k:  # the depth of an MMA of bytes
            main = main._replace(block_size_k=max(32, main.block_size_k))
        shrink = heuristics.shrink(shape, target, given.shrink) if shape.rank else Config()
        gemm = heuristics.packed_gemm if weight_format.is_packed else heuristics.gemm
        main, is_long = gemm(shape, target, main), shape.in_features > promotion.MOST_UNPROMOTED
        if is_long and weight_format.quantizes_x(shape.itemsize, target):
            main = promotion.with_room_for_two_sums(main)
        return Plan(cls, shrink, main=main)

    @classmethod
    def search_space(cls, shape: Shape, target: Target) -> dict[str, Values]:
        rows = heuristics.rows_per_expert(shape)
        heights = (16,) if rows <= 4 else (16, 32, 64) if rows <= 32 else (64, 128)
        weight_format = formats.named(shape.quantization)
        main: Values = {
            "block_size_m": heights,
            "block_size_n": (32, 64, 128, 256),
            "block_size_k": weight_format.scale_block[1:] if weight_format.scales_inputs else (64, 128, 256),
            "num_warps": (4, 8),
            "num_stages": (2, 3, 4, 5),
            "split": (1, 2, 4),
            "group_size_m": (1, 4, 16),
        }
        if weight_format.is_packed:
            main |= {"block_size_n": (64, 128, 256), "block_size_k": (128, 256)}
        shrink: Values = {
            "block_size_m": (16, *heights),
            "block_size_n": (32, 64, 128),
            "block_size_k": (64, 128, 256),
            "num_stages": (2, 3, 4),
            "split": (1, 2, 4, 8),
        }
        return {"main": main, "shrink": shrink} if shape.rank else {"main": main}

    @classmethod
    def kernels(cls, plan: Plan) -> dict[str, Config]:
        return ({"shrink": plan.shrink} if any(plan.shrink) else {}) | {cls.key: plan.main}
