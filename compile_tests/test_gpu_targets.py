"""Every kernel compiles for every supported GPU, with the configs that the heuristics give it there."""

import importlib
import pkgutil
import re

import pytest
import torch

from compile_tests.ops import overload
from fake_impls import layout
from tests.support.back_ends import batch_invariance, prepare_on_triton
from tests.support.expert_layers import make_experts, op_arguments
from tests.support.four_bit import random_packed
from tests.support.layers import planning

triton = pytest.importorskip("triton")

from lora_ops import formats, kernels  # noqa: E402
from tests.support.ahead_of_time import GPUS, compiling_for  # noqa: E402

# Of each model: experts, top_k, and the inputs and widths of w13 and of w2.
MODELS = {
    "Qwen3-30B-A3B": (128, 8, {"w13": (2048, [768, 768]), "w2": (768, [2048])}),
    "GPT-OSS-120B": (128, 4, {"w13": (2880, [2880, 2880]), "w2": (2880, [2880])}),
}
FOR_HOPPER = {"persistent_gemm_kernel", "quantize_kernel"}
FOR_PACKED = {"packed_gemm_kernel", "shrink_behind_kernel"}  # on Hopper too


def launch(
    name,
    rows,
    inputs,
    widths,
    rank,
    dtype=torch.bfloat16,
    projection=None,
    experts=0,
    top_k=0,
    slots=8,
    **given,
):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    pairs, groups = ((rows, top_k), (slots, experts)) if projection else ((rows,), (slots,))
    words = layout.moe_shape(rows, top_k, slots) if projection else [layout.length(rows, slots)]
    values = {
        "slots": empty(rows, dtype=torch.int64),
        "token_ids": empty(rows, dtype=torch.int64),
        "topk_ids": empty(rows, top_k, dtype=torch.int32),
        "num_slots": slots,
        "num_experts": experts,
        "expert_map": empty(2 * experts, dtype=torch.int32),
        "topk_weights": empty(*pairs, dtype=torch.float32) if projection == "w2" else None,
        "routing": empty(*words, dtype=torch.int32),
        "x": empty(*(pairs if projection == "w2" else [rows]), inputs),
        "y": empty(*pairs, sum(widths)),
        "hidden": empty(len(widths), *pairs, rank, dtype=torch.float32),
        "weight": empty(sum(widths), inputs),
        "a": [empty(*groups, rank, inputs) for _ in widths],
        "b": [empty(*groups, width, rank) for width in widths],
        "scaling": empty(slots, dtype=torch.float32),
        "ranks": empty(slots, dtype=torch.int32),
    }
    if "embedding" in name:
        values["a"] = [empty(slots, inputs, rank).mT for _ in widths]
    if "gradient" in name:
        values |= {"hidden": values["hidden"].to(dtype), "d_y": values["y"], "transposed": False}
    values |= {"scalars": [0] * 12, **given}
    names = [argument.name for argument in overload(name)._schema.arguments]
    prepare_on_triton(name, **{name: values[name] for name in names if name in values})


def launch_experts(name, model, projection, tokens, rank=16, dtype=torch.bfloat16):
    experts, top_k, projections = MODELS[model]
    launch(name, tokens, *projections[projection], rank, dtype, projection, experts, top_k)


def launch_moe(model, tokens, rank=16, dtype=torch.bfloat16, scales=None, slot=0, packed=None, **given):
    experts, top_k, projections = MODELS[model]
    hidden, (inner, _) = projections["w13"]
    sizes = {"hidden": hidden, "inner": inner, "experts": experts, "top_k": top_k, "rank": rank}
    layer = make_experts(
        "meta", [slot] * tokens, **sizes, dtype=dtype, scales=scales, ranks=[rank] * 3, **given
    )
    for name in ("w13", "w2") if packed else ():
        weight = formats.named(packed).pack(layer[name])
        layer |= {name: weight.codes, f"{name}_scale": weight.scale, f"{name}_format": str(weight.packing)}
    prepare_on_triton("moe", **op_arguments(layer))


def launch_blend(name, rows, size, **given):
    routing = torch.empty(layout.weighted_shape(rows, 0, size, 8), dtype=torch.int32, device="meta")
    launch(name, rows, 4096, [4096, 1024], 16, routing=routing, **given)


def launch_activation_gradient(activation, inner, slices=1):
    def pairs(*width):
        return torch.empty(4096, 8, *width, dtype=torch.bfloat16, device="meta")

    z, d_inner = pairs(inner * (1 + (activation != "relu2"))), pairs(inner)
    prepare_on_triton("_activation_gradient", z, z, d_inner, d_inner, pairs(), activation, slices)


def launch_transposed_gemm(tokens, inputs, outputs):
    x, weight = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for shape in ((tokens, 8, inputs), (128, inputs, outputs))
    )
    topk_ids = torch.empty(tokens, 8, dtype=torch.int64, device="meta")
    prepare_on_triton("_expert_gemm", x, weight, None, None, topk_ids, None, True)


def all_kernels():
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.walk_packages(kernels.__path__, "lora_ops.kernels.")
    ]
    return {
        name for module in modules for name in vars(module) if name.endswith("_kernel") and name[0] != "_"
    }


@pytest.mark.parametrize(
    "gpu", [gpu if gpu == "sm90" else pytest.param(gpu, marks=pytest.mark.slow) for gpu in GPUS]
)
def test_every_kernel_compiles_and_fits(gpu):
    with compiling_for(gpu) as compiled:
        for name in ("route", "shrink", "shrink_embedding", "expand", "linear"):
            launch(name, 32, 4096, [4096, 1024], 16)
        launch("route", 4096, 0, [], 0, slots=200)
        launch_activation_gradient("swiglu_oai", 2880, slices=2)
        launch_transposed_gemm(256, 2048, 768)
        launch("linear", 128, 4096, [14336, 14336], 64, torch.float16)
        launch("linear", 8192, 4096, [4096, 1024, 1024], 512)
        launch("linear", 8192, 4096, [4096], 64, torch.float32)
        launch_experts("route_moe", "Qwen3-30B-A3B", "w13", 4)
        launch_experts("route_moe", "GPT-OSS-120B", "w13", 512)
        launch_experts("fused_moe_lora", "Qwen3-30B-A3B", "w13", 1)
        launch_experts("fused_moe_lora", "GPT-OSS-120B", "w13", 8192, 128)
        with planning("FusedShrinkExpand"):
            launch_experts("fused_moe_lora", "Qwen3-30B-A3B", "w2", 256)
        launch_moe("Qwen3-30B-A3B", 4, scales="block", slot=[0, 1])
        launch_moe("GPT-OSS-120B", 8192, activation="swiglu_oai", biased=True)
        launch("_input_gradient", 8192, 4096, [0, 0], 16)
        launch("_factor_gradient", 16384, 1024, [0], 16)  # in partials
        launch("linear", 32, 4096, [4096], 16, torch.float32, **fp8_weight(4096, 4096, has_blocks=True))
        launch("linear", 8192, 4096, [4096], 16, **packed_weight(4096, 4096, "nf4"))
        launch("expand", 8192, 4096, [4096], 64, torch.float16)
        launch(
            "_factor_gradient",
            8192,
            4096,
            [0],
            16,
            torch.float16,
            hidden=torch.empty(1, 8192, 16, device="meta"),
        )
        with batch_invariance():
            launch("linear", 32, 1001, [1000], 16)
        launch("_factor_gradient", 1024, 2048, [0, 0], 16, projection="w13", experts=1, top_k=8)
    assert_fit(compiled, gpu)
    not_on_amd = {"splitk_linear_kernel"} if gpu == "gfx942" else set()
    assert all_kernels() - {kernel.name for kernel in compiled} <= FOR_HOPPER | FOR_PACKED | not_on_amd


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm80", "sm89", "sm100", "sm120"])
def test_the_gemm_for_few_rows_compiles_and_fits_without_tma(gpu):
    with compiling_for(gpu) as compiled:
        launch("linear", 64, 4096, [4096], 16)
        launch("linear", 128, 4096, [4096], 16, **fp8_weight(4096, 4096, has_blocks=True))
        launch("linear", 128, 4096, [4096], 16, **packed_weight(4096, 4096, "nf4"))
    gemms = [kernel for kernel in compiled if kernel.name == "splitk_linear_kernel"]
    assert len(gemms) == 3
    assert not any("cp.async.bulk" in kernel.asm["ptx"] for kernel in gemms)
    assert_fit(compiled, gpu)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm89", "gfx942"])
def test_four_bit_experts_compile_and_fit(gpu):
    with compiling_for(gpu) as compiled:
        launch_moe("GPT-OSS-120B", 4096, packed="fp4")
    assert_fit(compiled, gpu)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["awq", "int4_by_16"])
def test_a_packed_weight_reaches_the_mma_in_registers(kind):
    """Triton sends it through shared memory if anything but loads and constants goes into its values."""
    weight = random_packed(kind, (4096, 512)).to("meta")
    given = dict(zip(("weight", "weight_scale", "weight_format"), vars(weight).values(), strict=True))
    with compiling_for("sm90") as compiled:
        launch("linear", 16, 512, [4096], 16, **given)
    assert "warp_group_dot" in compiled[0].asm["ttgir"]
    assert not re.search(r"local_alloc %\S+ : \(tensor<128x128x", compiled[0].asm["ttgir"])


def packed_weight(outputs, inputs, name):
    weight = formats.named(name).pack(torch.empty(outputs, inputs, device="meta"))
    return {"weight": weight.codes, "weight_scale": weight.scale, "weight_format": str(weight.packing)}


def fp8_weight(outputs, inputs, has_blocks):
    scales = (-(-outputs // 128), -(-inputs // 128)) if has_blocks else (outputs, 1)
    return {
        "weight": torch.empty(outputs, inputs, dtype=torch.float8_e4m3fn, device="meta"),
        "weight_scale": torch.empty(scales, device="meta"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("has_blocks", [False, True])
def test_fp8_compiles_and_fits_hopper(has_blocks):
    bias = torch.empty(6144, dtype=torch.bfloat16, device="meta")
    with compiling_for("sm90") as compiled:
        for rows in (32, 8192):
            launch(
                "linear", rows, 4096, [4096, 1024, 1024], 16, bias=bias, **fp8_weight(6144, 4096, has_blocks)
            )
    assert {kernel.name for kernel in compiled} >= FOR_HOPPER
    assert_fit(compiled, "sm90")


def assert_fit(compiled, gpu):
    for kernel in compiled:
        assert kernel.metadata.shared <= GPUS[gpu][1].shared_memory, kernel.name


@pytest.mark.parametrize(("rank", "dtype"), [(512, torch.float16), (64, torch.float32)])
def test_the_largest_tiles_of_the_gradients_fit_the_smallest_gpu(rank, dtype):
    with compiling_for("gfx942") as compiled:
        for name in ("_factor_gradient", "_input_gradient"):
            launch(name, 8192, 4096, [0], rank, dtype)
    assert len(compiled) == 2
    assert_fit(compiled, "gfx942")


@pytest.mark.parametrize("gpu", ["sm90", "gfx942"])
def test_the_gradient_of_an_embedding_compiles(gpu):
    token_ids = torch.empty(512, dtype=torch.int64, device="meta")
    with compiling_for(gpu) as compiled:
        launch("_factor_gradient", 512, 50257, [0], 16, x=token_ids, transposed=True)
    assert [kernel.name for kernel in compiled] == ["weight_gradient_kernel"]
    assert_fit(compiled, gpu)


def test_routing_for_the_most_slots_and_experts_fits_the_smallest_gpu():
    with compiling_for("gfx942") as compiled:
        launch("route_moe", 8192, 0, [], 0, projection="w13", experts=1024, top_k=8, slots=1024)
    assert len(compiled) == 2
    assert_fit(compiled, "gfx942")


@pytest.mark.parametrize(("rows", "rank"), [(32, 8), (8192, 64)])
def test_aligned_layers_are_read_in_vectors(rows, rank):
    """A lost alignment costs several times the speed, and no test of values sees it."""
    with compiling_for("sm90") as compiled:
        launch("linear", rows, 4096, [4096, 1024, 1024], rank)
        launch("shrink_embedding", rows, 50257, [768], rank)
        launch_experts("fused_moe_lora", "Qwen3-30B-A3B", "w2", rows, rank)
        with planning("FusedShrinkExpand"):
            launch_experts("fused_moe_lora", "GPT-OSS-120B", "w13", rows, rank)
    assert len(compiled) >= 3
    for kernel in compiled:
        assert "ld.global.b16" not in kernel.asm["ptx"], kernel.name


@pytest.mark.slow
def test_the_backward_pass_reads_and_writes_in_vectors():
    with compiling_for("sm90") as compiled:
        launch("_linear_gradients", 8192, 4096, [4096, 4096], 16)
    assert len(compiled) == 6
    for kernel in compiled:
        assert ".global.b16" not in kernel.asm["ptx"], kernel.name


@pytest.mark.parametrize("name", ["route_moe", "fused_moe_lora"])
@pytest.mark.parametrize("is_on", [True, False])
def test_an_ops_first_launch_triggers_and_only_its_second_starts_early(name, is_on):
    with compiling_for("sm90", has_dependent_launch=is_on) as compiled, planning("ShrinkThenExpand"):
        launch_experts(name, "GPT-OSS-120B", "w13", 8192)
    assert ["griddepcontrol.launch_dependents" in kernel.asm["ptx"] for kernel in compiled] == [is_on, False]
    assert ["griddepcontrol.wait" in kernel.asm["ptx"] for kernel in compiled] == [False, is_on]
    assert [kernel.metadata.launch_pdl for kernel in compiled] == [False, is_on]


@pytest.mark.parametrize("gpu", ["sm90", "gfx942"])
def test_dropout_compiles_and_fits(gpu):
    seed = torch.empty(2, dtype=torch.int32, device="meta")
    with compiling_for(gpu) as compiled:
        for name in ("shrink", "_factor_gradient", "_input_gradient"):
            launch(name, 8192, 4096, [0], 16, dropout=torch.empty(8, device="meta"), seed=seed)
    assert_fit(compiled, gpu)
    assert not any("wgmma" in kernel.asm.get("ptx", "") for kernel in compiled[:2])


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "rows"), [("sm90", 32), ("sm90", 8192), ("gfx942", 32)])
def test_blends_compile_and_fit(gpu, rows):
    with compiling_for(gpu) as compiled:
        launch_blend("linear", rows, 3)
    assert_fit(compiled, gpu)
    assert not any("ld.global.b16" in kernel.asm.get("ptx", "") for kernel in compiled)
