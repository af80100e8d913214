"""Which way each of vLLM's layers goes, and that it gives the right results. `.ci/vllm` runs these."""

import dataclasses
import logging
import os
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

if (os.environ.get("VLLM_TARGET_DEVICE"), os.environ.get("TRITON_INTERPRET")) != ("cpu", "1"):
    pytest.skip("needs vLLM on a CPU: run .ci/vllm", allow_module_level=True)

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.platforms import current_platform
from vllm.v1.worker import workspace

import lora_ops
from lora_ops.core import invariance
from lora_ops.integrations.engine import samples
from lora_ops.integrations.engine.decision import DIFFERED
from lora_ops.integrations.vllm import interface, metadata, plugin
from lora_ops.ops.back_ends import PYTORCH
from tests.integrations import vllm_layers as layers
from tests.integrations.vllm_layers import KINDS, compare, lora_config, make
from tests.integrations.vllm_stand_ins import fp8_kernel, fp8_on_the_cpu


@pytest.fixture(scope="module", autouse=True)
def engine(tmp_path_factory):
    with layers.engine(tmp_path_factory.mktemp("engine") / "store"):
        yield


@pytest.fixture
def fp8(monkeypatch):
    """What the FP8 methods read of a loading model."""
    model_config = SimpleNamespace(dtype=layers.DTYPE, hf_text_config=None, hf_config=None, is_moe=False)
    monkeypatch.setattr(get_current_vllm_config(), "model_config", model_config)
    torch.set_default_dtype(layers.DTYPE)
    with fp8_on_the_cpu():
        yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def logged(monkeypatch):
    """The level and the text of each of the plugin's lines."""
    lines = []
    monkeypatch.setattr(plugin.logger, "handle", lambda line: lines.append((line.levelno, line.getMessage())))
    return lines


@pytest.mark.parametrize("kind", [*layers.LINEARS, "replicated", "four slices"])
def test_a_linear_layer(kind):
    built = compare(KINDS[kind], "linear", on_kernels=kind == "q/k/v")
    assert built.layer.lora_ranks.tolist() == [16, 0, 8, 0]


def test_a_slots_rank_follows_its_adapter():
    layer = make(KINDS["merged"], lora_config())[0].layer
    layer.set_lora(0, [None, layers.normal(4, layers.HIDDEN)], [None, layers.normal(24, 4)])
    layer.reset_lora(2)
    assert layer.lora_ranks.tolist() == [4, 0, 0, 0]


@pytest.mark.parametrize(("kind", "way"), [("merged", "linear"), ("experts", "moe")])
def test_the_check_leaves_the_slots_empty_and_the_random_numbers_alone(kind, way):
    def build(config, serve):
        def serve_and_look(layer):
            state = torch.get_rng_state()
            serve(layer)
            assert torch.equal(torch.get_rng_state(), state)
            assert not any(matrix.any() for matrix in (*layer.lora_a_stacked, *layer.lora_b_stacked))
            assert not layer.lora_ranks.any()
            assert kind != "experts" or not layer.adapter_enabled.any()
            assert (layer.punica_wrapper.tokens.slots == -1).all()

        return KINDS[kind](config, serve_and_look)

    assert make(build, lora_config())[1].way == way


@pytest.mark.parametrize("kind", ["merged", "embedding", "logits", "experts"])
def test_the_checks_adapters_are_freed_while_its_candidate_lives(kind, monkeypatch):
    made, random_adapters = [], samples.random_adapters

    def watched(*args, **kwargs):
        adapters = random_adapters(*args, **kwargs)
        made.extend(map(weakref.ref, (*adapters.a, *adapters.b)))
        return adapters

    monkeypatch.setattr(samples, "random_adapters", watched)
    _, decision = make(KINDS[kind], lora_config())
    assert decision.candidate is not None
    assert {factor() is None for factor in made} == {True}


class _AsOnAGpu:
    def is_cuda_alike(self):
        return True

    def __getattr__(self, name):
        return getattr(current_platform, name)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, ""),
        (dict(is_3d=True), ""),
        (dict(activation="gelu"), ""),
        (dict(activation="gelu_tanh"), ""),
        (dict(activation="relu2_no_mul"), ""),
        (dict(activation="swigluoai", has_bias=True), ""),
        (dict(activation="swigluoai", has_bias=True, is_3d=True), ""),
        (dict(activation="gelu_no_mul"), "activation gelu_no_mul"),
        (dict(swiglu_alpha=2.0), "activation silu with constants of its own"),
    ],
    ids=str,
)
def test_experts(settings, reason, monkeypatch):
    # On a CPU, vLLM refuses experts with no gate.
    monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", _AsOnAGpu())
    way = "add-on" if reason else "moe"
    compare(partial(layers.build_experts, **settings), way, reason, on_kernels=not settings)


@pytest.mark.parametrize("settings", [dict(enable_moe_shared_loras=True), dict(max_lora_rank=32)], ids=str)
def test_experts_with_shared_factors_or_spare_ranks(settings):
    compare(layers.build_experts, "moe", **settings)


def _pad_weights(layer):
    """As Marlin does after the adapters' sizes are fixed: gate and up each get 32 more outputs."""
    routed = layer.base_layer.routed_experts
    routed.w13_weight.data = F.pad(routed.w13_weight.unflatten(1, (2, -1)), (0, 0, 0, 32)).flatten(1, 2)
    routed.w2_weight.data = F.pad(routed.w2_weight, (0, 32))


def _with_padded_slots(build):
    """As vLLM does for a kernel that announces its sizes: the slots are padded like the weights."""

    def build_padded(config, prepare):
        def pad(layer):
            _pad_weights(layer)
            layer.moe_config.intermediate_size_per_partition += 32
            layer.create_lora_weights(len(layers.IDS), config, mock.Mock(architectures=["Qwen3VLMoe"]))
            prepare(layer)

        return build(config, pad)

    return build_padded


@pytest.mark.parametrize("kind", ["experts", "fused experts"])
@pytest.mark.parametrize(("padded", "way"), [("weights", "add-on"), ("slots", "moe"), ("slots", "add-on")])
def test_padded_experts_give_what_they_give_unpadded(kind, padded, way, monkeypatch):
    if (padded, way) == ("slots", "add-on"):
        monkeypatch.setenv("LORA_OPS_VLLM", "add-on")
    if padded == "weights":
        built, decision = make(KINDS[kind], lora_config(), change=_pad_weights)
    else:
        built, decision = make(_with_padded_slots(KINDS[kind]), lora_config())
    assert (decision.way, decision.is_alarming) == (way, False)
    expected = layers.outputs(make(KINDS[kind], lora_config(), is_served=False)[0])
    assert layers.worst_row(layers.outputs(built), expected) < 5e-3


def test_a_warm_up_with_adapters_sizes_the_workspace_of_batches_with_none():
    built, _ = make(layers.build_experts, lora_config(), rows=64)
    manager, built.layer._moe_kernel.most_tokens = workspace.current_workspace_manager(), 0
    # vLLM uses its workspace only off the CPU.
    with mock.patch.object(modular_kernel, "current_platform", is_cpu=lambda: False, is_rocm=lambda: False):
        built.call(*layers.select(built.layer, [(7, 64)]))
        manager.lock()
        try:
            assert built.call(*layers.select(built.layer, [(0, 64)])).isfinite().all()
        finally:
            manager.unlock()


def _compressed(strategy, **weights):
    def scheme(**fields):
        return dict(num_bits=8, type="float", symmetric=True, **fields)

    inputs = dict(strategy="group", group_size=128) if weights else dict(strategy="token")
    group = dict(
        targets=["Linear"],
        weights=scheme(strategy=strategy, dynamic=False, **weights),
        input_activations=scheme(dynamic=True, **inputs),
    )
    config = CompressedTensorsConfig.from_config(
        dict(format="float-quantized", config_groups=dict(all=group))
    )
    config._check_scheme_supported = lambda *_, **__: True
    return config


def _fp8_layer(quant_config, inputs=256, width=128):
    # Square, so that no shape could show a transposed weight.
    return layers.linear_builder(
        linear.MergedColumnParallelLinear, [[width] * 2], [width] * 2, inputs, quant_config=quant_config
    )


FP8 = {
    "tensor": Fp8Config,
    "static": partial(Fp8Config, activation_scheme="static"),
    "block": partial(Fp8Config, weight_block_size=[128, 128]),
    "compressed tensor": partial(_compressed, "tensor"),
    "compressed channel": partial(_compressed, "channel"),
    "compressed block": partial(_compressed, "block", block_structure=[128, 128]),
}


@pytest.mark.parametrize("name", FP8)
def test_fp8_linear_layers(name, fp8):
    built = compare(_fp8_layer(FP8[name]()), "linear", tolerance=0.06, on_kernels=name in ("static", "block"))
    assert built.layer.shares_quantizer == (name == "static" or not layers.IS_BEFORE_0_35)


def test_with_batch_invariance_x_is_quantised_as_in_training(fp8, monkeypatch):
    monkeypatch.setattr(invariance, "is_on", True)
    with layers.our_kernels(), torch.no_grad():
        (layer, _), _ = make(_fp8_layer(FP8["static"]()), lora_config(), rows=4)
        layers.select(layer, [(7, 3)])
        x, base = layers.normal(3, 256), layer.base_layer
        adapters = lora_ops.Adapters(layer.lora_a_views, layer.lora_b_views)
        routing = lora_ops.route(torch.zeros(3, dtype=torch.int32), len(layers.IDS))
        expected = lora_ops.linear(x, base.weight.t(), adapters, routing, base.bias, base.weight_scale)
        assert torch.equal(layer(x)[0], expected)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("tensor", "PerTensorTorch"), ("compressed channel", "ChannelWise"), ("block", "Triton")],
)
def test_vllms_other_fp8_kernels(name, kernel, fp8):
    has_blocks = name == "block"
    with fp8_on_the_cpu(**{"block_kernel" if has_blocks else "kernel": fp8_kernel(kernel, has_blocks)}):
        assert not compare(_fp8_layer(FP8[name]()), "linear", tolerance=0.06).layer.shares_quantizer


@pytest.mark.parametrize(
    ("name", "reason"), [("tensor", ""), ("block", ""), ("static", "FP8 experts with static input scales")]
)
def test_fp8_experts(name, reason, fp8):
    build = partial(layers.build_experts, hidden=128, inner=128, quant_config=FP8[name]())
    compare(build, "add-on" if reason else "moe", reason, tolerance=0.15)


def test_an_fp8_weight_that_vllm_has_padded(fp8):
    compare(_fp8_layer(Fp8Config(), inputs=32, width=20), "add-on")


def test_an_fp8_kernel_of_any_name_is_taken_over_unless_it_reorders_the_scales(fp8):
    class Renamed(fp8_kernel("Cutlass")): ...

    class Reordering(Renamed):
        def process_weights_after_loading(self, layer):
            layer.weight_scale.data = layer.weight_scale.flip(0)

        def apply_scaled_mm(self, *, Bs, **arguments):
            return super().apply_scaled_mm(Bs=Bs.flip(0), **arguments)

    with fp8_on_the_cpu(Renamed):
        compare(_fp8_layer(_compressed("channel")), "linear", tolerance=0.06)
    with fp8_on_the_cpu(Reordering):
        compare(_fp8_layer(_compressed("channel")), "add-on", DIFFERED)


def test_a_router_is_taken_over_unless_it_changes_the_dtype():
    compare(layers.linear_builder(GateLinear, [8], [8]), "linear")
    in_float32 = layers.linear_builder(GateLinear, [8], [8], out_dtype=torch.float32)
    compare(in_float32, "add-on", "output in torch.float32")


class _Doubled(linear.ReplicatedLinear):
    def forward(self, x):
        return super().forward(2 * x)


class _OtherMethod(linear.UnquantizedLinearMethod): ...


def _other_method(layer):
    layer.base_layer.quant_method = _OtherMethod()


def _other_class(layer):
    layer.__class__ = type("Mine", (type(layer),), {"__module__": __name__})


def test_what_is_not_recognised_is_not_taken_over():
    compare(layers.linear_builder(_Doubled, [8], [8]), "add-on", f"base layer {__name__}._Doubled")
    compare(KINDS["row"], "add-on", f"quantised by {__name__}._OtherMethod", _other_method)
    compare(KINDS["row"], "add-on", "fully sharded", fully_sharded_loras=True)
    compare(KINDS["row"], "engine", f"class {__name__}.Mine", _other_class)
    nine_slices = layers.linear_builder(linear.MergedColumnParallelLinear, [[8] * 9], [8] * 9)
    compare(nine_slices, "engine", "more than 8 slices")


def test_a_layer_for_which_vllm_has_a_faster_gemm_keeps_it():
    def skinny(layer):
        layer.base_layer.use_skinny_gemm = True

    def of_a_back_end(layer):
        method = layer.base_layer.quant_method
        method._gemm_impl = partial(method._gemm_impl)

    for change in (skinny, of_a_back_end):
        compare(KINDS["row"], "add-on", "vLLM has a GEMM of its own for it", change)


@pytest.mark.parametrize(("kind", "op"), [("merged", "linear"), ("experts", "moe")])
@pytest.mark.parametrize(("warms_up", "sizes"), [(True, {1, 2, 4, 8, 16}), (False, {16})])
def test_the_warm_up_follows_vllms_setting(kind, op, warms_up, sizes, monkeypatch):
    monkeypatch.setattr(get_current_vllm_config().kernel_config, "enable_jit_warmup", warms_up)
    with torch.profiler.profile(record_shapes=True) as profile:
        make(KINDS[kind], lora_config())
    rows = {event.input_shapes[0][0] for event in profile.events() if event.name == f"lora::{op}"}
    assert rows - {0} == sizes


def test_a_weight_in_another_order_is_noticed():
    """As if vLLM had begun to pack its weights, under the same names and shapes."""

    def permute(layer):
        base = layer.base_layer
        base.weight.data = base.weight.flip(0)
        base.cpu_linear = lambda x, weight, bias: F.linear(x, weight.flip(0), bias)

    compare(KINDS["merged"], "add-on", DIFFERED, permute)


def test_another_activation_under_the_same_name_is_noticed(monkeypatch):
    gate = torch.ops._C.silu_and_mul
    monkeypatch.setattr(torch.ops._C, "silu_and_mul", lambda y, x: gate(y, x.roll(layers.INNER, -1)))
    compare(layers.build_experts, "add-on", DIFFERED)


@pytest.mark.parametrize("kind", ["merged", "experts"])
def test_slots_that_mean_something_else_are_left_to_vllm(kind, monkeypatch):
    """As if vLLM had begun to store A doubled, and to halve it in its kernels."""

    class Halving(PunicaWrapperGPU):
        def add_shrink(self, y, x, lora_a_stacked, scale, **kwargs):
            super().add_shrink(y, x, lora_a_stacked, scale / 2, **kwargs)

        def add_lora_fused_moe(self, y, x, *args, **kwargs):
            super().add_lora_fused_moe(y, x / 2, *args, **kwargs)

    expected = make(KINDS[kind], lora_config(), is_served=False)[0]
    set_lora = type(expected.layer).set_lora
    monkeypatch.setattr(
        type(expected.layer),
        "set_lora",
        lambda self, index, lora_a, lora_b: set_lora(self, index, [2 * a for a in lora_a], lora_b),
    )
    built, decision = make(KINDS[kind], lora_config(), wrapper_class=Halving)
    assert (decision.way, decision.reason) == ("engine", DIFFERED)
    assert layers.worst_row(layers.outputs(built), layers.outputs(expected)) < 5e-3


def test_a_new_parameter_of_a_layer_is_noticed(monkeypatch):
    set_lora, apply = BaseLinearLayerWithLoRA.set_lora, BaseLinearLayerWithLoRA.apply
    interface.with_mixin.cache_clear()
    monkeypatch.setattr(
        BaseLinearLayerWithLoRA, "apply", lambda self, x, bias, out=None: apply(self, x, bias)
    )
    compare(KINDS["row"], "add-on", "RowParallelLinearWithLoRA.apply has a new parameter, out")
    monkeypatch.setattr(
        BaseLinearLayerWithLoRA,
        "set_lora",
        lambda self, index, lora_a, lora_b, scale=1: set_lora(self, index, lora_a, lora_b),
    )
    compare(KINDS["row"], "engine", "RowParallelLinearWithLoRA.set_lora has a new parameter, scale")


class _WithNewMethod(PunicaWrapperGPU):
    def add_lora_newly(self, *args, **kwargs):
        PunicaWrapperGPU.add_lora_linear(self, *args, **kwargs)


def test_a_new_method_of_the_wrapper_runs_on_vllms_kernels(monkeypatch):
    def apply_newly(self, x, y):
        self.punica_wrapper.add_lora_newly(
            y, x, self.lora_a_stacked, self.lora_b_stacked, 1.0, self.output_slices
        )
        return y

    expected = layers.outputs(make(KINDS["row"], lora_config(), is_served=False)[0])
    monkeypatch.setattr(BaseLinearLayerWithLoRA, "_apply_lora_to_output", apply_newly)
    built, decision = make(KINDS["row"], lora_config(), wrapper_class=_WithNewMethod)
    assert decision.way == "linear"
    # As a model's own code might, which the check never runs.
    by_model = built._replace(
        call=lambda rows, _: built.layer._apply_sync(layers.normal(rows, 32), built.layer.bias)
    )
    assert built.layer.punica_wrapper.metadata.is_vllm_current
    assert layers.worst_row(layers.outputs(by_model), expected) < 5e-3


class _WithNewArgument(PunicaWrapperGPU):
    def update_metadata(self, mapping, lora_index_to_id, max_loras, vocab_size, strengths=None):
        super().update_metadata(mapping, lora_index_to_id, max_loras, vocab_size)


class _WithOtherSlots(PunicaWrapperGPU):
    def update_metadata(self, mapping, lora_index_to_id, max_loras, vocab_size):
        super().update_metadata(mapping, lora_index_to_id[::-1], max_loras, vocab_size)


@pytest.mark.parametrize(
    ("wrapper_class", "settings", "reason"),
    [
        (_WithNewArgument, {}, "_WithNewArgument.update_metadata has a new parameter, strengths"),
        (_WithOtherSlots, {}, DIFFERED),
        (PunicaWrapperGPU, dict(max_loras=1025), "it serves at most 1024 slots, not 1025"),
    ],
)
def test_a_wrapper_that_we_cannot_follow_keeps_all_its_layers(wrapper_class, settings, reason, logged):
    built, _ = make(KINDS["row"], lora_config(**settings), wrapper_class=wrapper_class)
    assert logged == [(logging.WARNING, f"lora-ops: every layer is left to vLLM ({reason})")]
    assert built.layer.punica_wrapper is built.layer.managers_wrapper
    assert "update_metadata" not in vars(built.layer.managers_wrapper)


def test_a_new_field_of_the_mapping_leaves_every_layer_to_vllm(monkeypatch, logged):
    longer = dataclasses.make_dataclass("LoRAMapping", [("strengths", tuple, ())], bases=(LoRAMapping,))
    monkeypatch.setattr(metadata, "LoRAMapping", longer)
    assert make(KINDS["row"], lora_config())[1] is None
    assert "LoRAMapping has a new field, strengths" in logged[0][1]


def test_without_a_flag_of_vllms_own_a_batch_with_no_adapter_still_launches():
    class WithoutFlag(PunicaWrapperGPU):
        def update_metadata(self, mapping, lora_index_to_id, max_loras, vocab_size):
            super().update_metadata(mapping, lora_index_to_id, max_loras, vocab_size)
            self.token_mapping_meta.no_lora_flag_cpu.fill_(False)

    for wrapper_class, is_idle in ((PunicaWrapperGPU, True), (WithoutFlag, False)):
        layer = make(KINDS["row"], lora_config(), wrapper_class=wrapper_class)[0].layer
        layers.select(layer, [(0, 2)])
        assert layer.has_no_lora() is is_idle


@pytest.mark.parametrize("fault", [torch.nan, 0])
def test_one_wrong_row_from_our_kernels_is_noticed_and_logged(fault, monkeypatch, logged):
    run = PYTORCH.run

    def faulty(operands, scalars):
        result = run(operands, scalars)
        if operands.weight is not None:
            operands.y[5] = fault
        return result

    monkeypatch.setattr(PYTORCH, "run", faulty)
    compare(KINDS["merged"], "add-on")
    line = f"lora-ops: 0 layers run linear, 0 run moe, 1 stay on the add-on path (1: {DIFFERED})"
    assert logged == [(logging.WARNING, line)]


@pytest.mark.parametrize("kind", ["merged", "embedding", "experts"])
def test_an_error_in_our_kernels_leaves_the_layer_to_vllm(kind, monkeypatch, logged):
    for name in ("run", "moe"):
        monkeypatch.setattr(PYTORCH, name, mock.Mock(side_effect=MemoryError("none left")))
    compare(KINDS[kind], "engine")
    assert logged[0][0] == logging.WARNING
    assert logged[0][1].endswith("1 are left to vLLM (1: MemoryError: none left)")


def test_batch_invariance_on_a_cpu_is_left_to_vllm(monkeypatch, logged):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert make(KINDS["row"], lora_config())[1] is None
    assert "is not batch-invariant" in logged[0][1]
    assert not invariance.is_on


def test_the_compile_cache_tells_the_ways_apart():
    factors = []
    for change in (lambda layer: None, _other_method):
        make(KINDS["row"], lora_config(), change=change)
        factors.append(envs.compile_factors())
    assert factors[0] != factors[1]


@pytest.mark.skipif(layers.IS_BEFORE_0_35, reason="`linear` quantises x either way")
def test_the_compile_cache_tells_apart_who_quantises_x(fp8):
    def factors():
        assert make(_fp8_layer(FP8["block"]()), lora_config())[1].way == "linear"
        return envs.compile_factors()

    by_vllm = factors()
    with fp8_on_the_cpu(block_kernel=fp8_kernel("Triton", has_blocks=True)):
        assert factors() != by_vllm


def test_a_wrong_result_with_no_adapter_is_noticed(fp8, monkeypatch):
    monkeypatch.setattr("lora_ops.integrations.vllm.layers.fp8.base_output", lambda _, x, *__: x.clone())
    assert make(_fp8_layer(Fp8Config()), lora_config())[1].reason == DIFFERED


@pytest.mark.parametrize("variable", ["VLLM_BATCH_INVARIANT", "LORA_OPS_BATCH_INVARIANT"])
@pytest.mark.parametrize(("kind", "op"), [("merged", "linear"), ("experts", "moe")])
def test_with_batch_invariance_a_row_has_the_same_bits_in_any_batch(kind, op, variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    monkeypatch.setattr(invariance, "is_on", variable == invariance.VARIABLE)  # as read at the import
    monkeypatch.setattr(get_current_vllm_config().kernel_config, "enable_jit_warmup", False)

    @torch.inference_mode()
    def run(batch, x):
        layers.select(layer, batch)
        if kind == "merged":
            return layer(x)[0]
        with set_forward_context(None, get_current_vllm_config(), num_tokens=len(x)):
            return layer(hidden_states=x.clone(), router_logits=x[:, : layers.EXPERTS].float())

    with layers.our_kernels():
        (layer, _), decision = make(KINDS[kind], lora_config())
        assert (decision.way, invariance.is_on) == (op, True)
        x = layers.normal(16, layers.HIDDEN)
        mixed = run([(7, 9), (0, 4), (3, 3)], x)
        assert torch.equal(run([(3, 1)], x[15:]), mixed[15:])
        # Small GEMMs may agree by chance, so also see that a batch with no adapter keeps to ours.
        with torch.profiler.profile() as profile:
            assert torch.equal(run([(0, 2)], x[9:11]), mixed[9:11])
    assert f"lora::{op}" in {event.name for event in profile.events()}
