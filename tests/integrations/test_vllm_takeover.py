"""Which of vLLM's layers are taken over, and that they give vLLM's results. `.ci/vllm` runs these."""

import os
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

if (os.environ.get("VLLM_TARGET_DEVICE"), os.environ.get("TRITON_INTERPRET")) != ("cpu", "1"):
    pytest.skip("needs vLLM on a CPU: run .ci/vllm", allow_module_level=True)

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.kernels import linear as kernels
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
from lora_ops import torch_backend
from lora_ops.core import invariance
from lora_ops.integrations.vllm.layers import candidate, takeover
from lora_ops.integrations.vllm.wrapper import LoraOpsPunicaWrapper
from lora_ops.kernels.gemm import quantize
from tests.integrations import vllm_layers as layers
from tests.integrations.vllm_stand_ins import fp8_on_the_cpu

DIFFERED = "RESULTS DIFFERED from vLLM's in the check at start-up"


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


def _taken_over(build, config, change=lambda layer: None):
    """The layer, with its adapters, and which way it went."""
    paths = []

    def prepare(layer):
        change(layer)
        layer.set_mapping(LoraOpsPunicaWrapper(16, 8, "cpu", lora_config=config))
        paths.extend(takeover.take_over({"layer": layer}).values())

    torch.manual_seed(0)
    return build(config, prepare), *paths


def _compare(build, path, change=lambda layer: None, tolerance=5e-3, **settings):
    """Against a twin on vLLM's wrapper, whichever way the layer goes."""
    config = layers.lora_config(**settings)
    built, taken = _taken_over(build, config, change)
    assert taken == path
    torch.manual_seed(0)
    twin = build(config, change)
    expected = layers.outputs(twin, PunicaWrapperGPU, config)
    without = [[(0, length) for _, length in batch] for batch in layers.BATCHES]

    def error(batches=layers.BATCHES):
        """Of the worst row."""
        actual = layers.outputs(built, LoraOpsPunicaWrapper, config, batches)
        return ((actual - expected).float().norm(dim=1) / expected.float().norm(dim=1)).max()

    assert error() < tolerance
    assert error(without) > 0.4
    if path == "linear":
        bare = (
            layers.outputs(*own, config, without)
            for own in ((built, LoraOpsPunicaWrapper), (twin, PunicaWrapperGPU))
        )
        assert torch.equal(*bare)
    if path in ("linear", "moe"):
        with layers.our_kernels():
            assert error() < tolerance
    return built


@pytest.mark.parametrize("kind", [*layers.LINEARS, "replicated", "four slices"])
def test_a_linear_layer(kind):
    built = _compare(layers.KINDS[kind], "linear")
    assert built.layer.lora_ranks.tolist() == [16, 0, 8, 0]


def test_a_slots_rank_follows_its_adapter():
    config = layers.lora_config()
    layer = _taken_over(layers.KINDS["merged"], config)[0].layer
    layer.set_lora(0, [None, layers.normal(4, layers.HIDDEN)], [None, layers.normal(24, 4)])
    layer.reset_lora(2)
    assert layer.lora_ranks.tolist() == [4, 0, 0, 0]


@pytest.mark.parametrize("kind", ["merged", "experts"])
def test_the_check_leaves_the_slots_empty_and_the_random_numbers_alone(kind):
    def prepare(layer):
        layer.set_mapping(LoraOpsPunicaWrapper(16, 8, "cpu", lora_config=config))
        state = torch.get_rng_state()
        assert takeover.take_over({"layer": layer})["layer"] in ("linear", "moe")
        assert torch.equal(torch.get_rng_state(), state)
        assert not any(matrix.any() for matrix in (*layer.lora_a_stacked, *layer.lora_b_stacked))
        assert not layer.lora_ranks.any()
        assert kind != "experts" or not layer.adapter_enabled.any()
        assert (layer.punica_wrapper.token_mapping_meta.token_lora_mapping == -1).all()

    config = layers.lora_config()
    layers.KINDS[kind](config, prepare)


class _AsOnAGpu:
    def is_cuda_alike(self):
        return True

    def __getattr__(self, name):
        return getattr(current_platform, name)


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({}, "moe"),
        (dict(is_3d=True), "moe"),
        (dict(activation="gelu"), "moe"),
        (dict(activation="gelu_tanh"), "moe"),
        (dict(activation="relu2_no_mul"), "moe"),
        (dict(activation="swigluoai", has_bias=True), "moe"),
        (dict(activation="swigluoai", has_bias=True, is_3d=True), "moe"),
        (dict(activation="gelu_no_mul"), "activation gelu_no_mul"),
        (dict(swiglu_alpha=2.0), "activation silu with constants of its own"),
    ],
    ids=str,
)
def test_experts(settings, path, monkeypatch):
    # On a CPU, vLLM refuses experts with no gate.
    monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", _AsOnAGpu())
    _compare(partial(layers.build_experts, **settings), path)


@pytest.mark.parametrize("settings", [dict(enable_moe_shared_loras=True), dict(max_lora_rank=32)], ids=str)
def test_experts_with_shared_factors_or_spare_ranks(settings):
    _compare(layers.build_experts, "moe", **settings)


def test_a_warm_up_with_adapters_sizes_the_workspace_of_batches_with_none():
    config = layers.lora_config()
    built, _ = _taken_over(layers.build_experts, config)
    wrapper, manager = (
        LoraOpsPunicaWrapper(64, 8, "cpu", lora_config=config),
        workspace.current_workspace_manager(),
    )
    built.layer.set_mapping(wrapper)
    # vLLM uses its workspace only off the CPU.
    with mock.patch.object(modular_kernel, "current_platform", is_cpu=lambda: False, is_rocm=lambda: False):
        built.call(*layers.select(wrapper, [(7, 64)]))
        manager.lock()
        try:
            assert built.call(*layers.select(wrapper, [(0, 64)])).isfinite().all()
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
    # Square, so that only the values could show a transposed weight.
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
    with mock.patch.object(quantize, "quantized", side_effect=AssertionError("vLLM has quantised x")):
        _compare(_fp8_layer(FP8[name]()), "linear", tolerance=0.06)


def test_with_batch_invariance_x_is_quantised_as_in_training(fp8, monkeypatch):
    monkeypatch.setattr(invariance, "is_on", True)
    with layers.our_kernels(), torch.no_grad():
        (layer, _), _ = _taken_over(_fp8_layer(FP8["static"]()), layers.lora_config())
        layers.select(layer.punica_wrapper, [(7, 3)])
        x, base = layers.normal(3, 256), layer.base_layer
        adapters = lora_ops.Adapters(layer.lora_a_views, layer.lora_b_views)
        routing = lora_ops.route(torch.zeros(3, dtype=torch.int32), len(layers.IDS))
        expected = lora_ops.linear(x, base.weight.t(), adapters, routing, base.bias, base.weight_scale)
        assert torch.equal(layer(x)[0], expected)


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("tensor", dict(kernel=kernels.PerTensorTorchFP8ScaledMMLinearKernel)),
        ("compressed channel", dict(kernel=kernels.ChannelWiseTorchFP8ScaledMMLinearKernel)),
        ("block", dict(block_kernel=kernels.TritonFp8BlockScaledMMKernel)),
    ],
)
def test_vllms_other_fp8_kernels(name, classes, fp8):
    with fp8_on_the_cpu(**classes):
        _compare(_fp8_layer(FP8[name]()), "linear", tolerance=0.06)


@pytest.mark.parametrize(
    ("name", "path"),
    [("tensor", "moe"), ("block", "moe"), ("static", "FP8 experts with static input scales")],
)
def test_fp8_experts(name, path, fp8):
    _compare(
        partial(layers.build_experts, hidden=128, inner=128, quant_config=FP8[name]()), path, tolerance=0.15
    )


def test_an_fp8_weight_that_vllm_has_padded(fp8):
    reason = "weight must be [N of b, K of x] = [40, 32], got [48, 32]"
    _compare(_fp8_layer(Fp8Config(), inputs=32, width=20), reason)


def test_an_fp8_kernel_from_elsewhere(fp8):
    class CutlassFP8ScaledMMLinearKernel(kernels.CutlassFP8ScaledMMLinearKernel): ...

    with fp8_on_the_cpu(CutlassFP8ScaledMMLinearKernel):
        _compare(_fp8_layer(Fp8Config()), f"FP8 in the layout of {__name__}.CutlassFP8ScaledMMLinearKernel")


@pytest.mark.parametrize(("capability", "is_fast"), [((8, 9), False), ((9, 0), True), ((10, 0), False)])
def test_fp8_is_left_to_vllm_where_our_gemm_does_not_run(capability, is_fast, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    if is_fast:
        assert candidate.require_fast_fp8(torch.device("cuda")) is None
    else:
        with pytest.raises(candidate.Unsupported, match="other than Hopper"):
            candidate.require_fast_fp8(torch.device("cuda"))


def test_a_router_is_taken_over_unless_it_changes_the_dtype():
    _compare(layers.linear_builder(GateLinear, [8], [8]), "linear")
    _compare(layers.linear_builder(GateLinear, [8], [8], out_dtype=torch.float32), "output in torch.float32")


class _Doubled(linear.ReplicatedLinear):
    def forward(self, x):
        return super().forward(2 * x)


class _OtherMethod(linear.UnquantizedLinearMethod): ...


def _other_method(layer):
    layer.base_layer.quant_method = _OtherMethod()


def _other_class(layer):
    layer.__class__ = type("Mine", (type(layer),), {"__module__": __name__})


def test_what_is_not_recognised_keeps_the_add_on_path():
    _compare(layers.linear_builder(_Doubled, [8], [8]), f"base layer {__name__}._Doubled")
    _compare(layers.KINDS["row"], f"quantised by {__name__}._OtherMethod", _other_method)
    _compare(layers.KINDS["row"], f"class {__name__}.Mine", _other_class)
    _compare(layers.KINDS["row"], "fully sharded", fully_sharded_loras=True)


def test_a_layer_for_which_vllm_has_a_faster_gemm_keeps_it():
    def skinny(layer):
        layer.base_layer.use_skinny_gemm = True

    def of_a_back_end(layer):
        method = layer.base_layer.quant_method
        method._gemm_impl = partial(method._gemm_impl)

    for change in (skinny, of_a_back_end):
        _compare(layers.KINDS["row"], "vLLM has a GEMM of its own for it", change)


@pytest.mark.parametrize(("kind", "op"), [("merged", "linear"), ("experts", "moe")])
@pytest.mark.parametrize(("warms_up", "sizes"), [(True, {1, 2, 4, 8, 16}), (False, {16})])
def test_the_warm_up_follows_vllms_setting(kind, op, warms_up, sizes, monkeypatch):
    monkeypatch.setattr(get_current_vllm_config().kernel_config, "enable_jit_warmup", warms_up)
    with torch.profiler.profile(record_shapes=True) as profile:
        _taken_over(layers.KINDS[kind], layers.lora_config())
    assert {event.input_shapes[0][0] for event in profile.events() if event.name == f"lora::{op}"} - {
        0
    } == sizes


@pytest.mark.parametrize("kind", ["row", "column"])
@pytest.mark.parametrize("worker", [0, 1])
def test_the_check_and_the_warm_up_have_a_bias_only_if_the_served_calls_do(kind, worker):
    """The kernels are compiled for one or the other."""
    config = layers.lora_config()
    build = layers.linear_builder(getattr(linear, f"{kind.title()}ParallelLinear"), [48], [48])
    with mock.patch.object(torch_backend, "run", wraps=torch_backend.run) as calls:
        built, _ = _taken_over(build, config, lambda layer: setattr(layer, "tp_rank", worker))
        layers.outputs(built, LoraOpsPunicaWrapper, config)
    whole_layers = [operands for (operands, _), _ in calls.call_args_list if operands.weight is not None]
    assert {operands.bias is None for operands in whole_layers} == {(kind, worker) == ("row", 1)}


def test_a_weight_in_another_order_is_noticed():
    """As if vLLM had begun to pack its weights, under the same names and shapes."""

    def permute(layer):
        base = layer.base_layer
        base.weight.data = base.weight.flip(0)
        base.cpu_linear = lambda x, weight, bias: torch.nn.functional.linear(x, weight.flip(0), bias)

    _compare(layers.KINDS["merged"], DIFFERED, permute)


def test_another_meaning_of_the_adapters_is_noticed(monkeypatch):
    add = BaseLinearLayerWithLoRA._apply_lora_to_output
    monkeypatch.setattr(
        BaseLinearLayerWithLoRA, "_apply_lora_to_output", lambda self, x, y: add(self, x / 2, y)
    )
    _compare(layers.KINDS["merged"], DIFFERED)


def test_another_activation_under_the_same_name_is_noticed(monkeypatch):
    gate = torch.ops._C.silu_and_mul
    monkeypatch.setattr(torch.ops._C, "silu_and_mul", lambda y, x: gate(y, x.roll(layers.INNER, -1)))
    _compare(layers.build_experts, DIFFERED)


@pytest.mark.parametrize("fault", [torch.nan, 0])
def test_one_wrong_row_from_our_kernels_is_noticed_and_logged(fault, monkeypatch):
    run = torch_backend.run

    def faulty(operands, scalars):
        run(operands, scalars)
        if operands.weight is not None:
            operands.y[5] = fault

    monkeypatch.setattr(torch_backend, "run", faulty)
    with mock.patch.object(takeover, "_logger") as logger:
        assert _taken_over(layers.KINDS["merged"], layers.lora_config())[1] == DIFFERED
    logger.warning.assert_called_once_with(
        "%s", f"lora-ops: 0 layers run linear, 0 run moe, 1 stay on the add-on path (1: {DIFFERED})"
    )


def test_an_error_in_the_check_names_the_layer_and_the_way_round(monkeypatch):
    monkeypatch.setattr(torch_backend, "run", mock.Mock(side_effect=MemoryError))
    with pytest.raises(RuntimeError, match=r"while it checked layer\. With LORA_OPS_VLLM=add-on"):
        _taken_over(layers.KINDS["merged"], layers.lora_config())


def test_the_compile_cache_tells_the_paths_apart():
    factors = []
    for change in (lambda layer: None, _other_method):
        _taken_over(layers.KINDS["row"], layers.lora_config(), change)
        factors.append(envs.compile_factors())
    assert factors[0] != factors[1]


def test_the_compile_cache_tells_apart_who_quantises_x(fp8, monkeypatch):
    def factors():
        assert _taken_over(_fp8_layer(FP8["block"]()), layers.lora_config())[1] == "linear"
        return envs.compile_factors()

    by_vllm = factors()
    with fp8_on_the_cpu(block_kernel=kernels.TritonFp8BlockScaledMMKernel):
        assert factors() != by_vllm
    monkeypatch.setattr(invariance, "is_on", True)
    with layers.our_kernels():
        assert factors() != by_vllm


def test_a_wrong_result_with_no_adapter_is_noticed(fp8, monkeypatch):
    monkeypatch.setattr("lora_ops.integrations.vllm.layers.fp8.base_output", lambda _, x, *__: x.clone())
    assert _taken_over(_fp8_layer(Fp8Config()), layers.lora_config())[1] == DIFFERED


def test_token_ids_with_a_batch_dimension():
    config = layers.lora_config()
    built, _ = _taken_over(layers.KINDS["embedding"], config)
    torch.manual_seed(0)
    twin = layers.KINDS["embedding"](config)
    expected = layers.outputs(twin, PunicaWrapperGPU, config)

    def batched(own):
        return own._replace(call=lambda rows, _: own.layer(torch.randint(layers.VOCABULARY, (1, rows)))[0])

    layers.assert_same(layers.outputs(batched(built), LoraOpsPunicaWrapper, config), expected)
    # vLLM's own layer is wrong. Once it is not, FlatEmbedding can go.
    assert (layers.outputs(batched(twin), PunicaWrapperGPU, config) - expected).abs().max() > 0.2


@pytest.mark.parametrize("kind", ["merged", "embedding", "logits", "classifier", "experts"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_add_on_path_launches_nothing_for_a_batch_with_no_adapter(kind, is_sharded, monkeypatch):
    config = layers.lora_config(fully_sharded_loras=is_sharded)
    built, bare = layers.KINDS[kind](config), [[(0, 2), (0, 1)]]
    expected = layers.outputs(built, PunicaWrapperGPU, config, bare)
    for name in ("run", "route_moe"):
        monkeypatch.setattr(torch_backend, name, mock.Mock(side_effect=AssertionError))
    assert torch.equal(layers.outputs(built, LoraOpsPunicaWrapper, config, bare), expected)


def test_another_version_of_vllm_gets_no_promise_of_a_batch_with_no_adapter(monkeypatch):
    for version, flag in (("0.35.0", True), ("0.36.0", False)):
        monkeypatch.setattr("vllm.__version__", version)
        wrapper = LoraOpsPunicaWrapper(16, 8, "cpu", lora_config=layers.lora_config())
        layers.select(wrapper, [(0, 2)])
        assert wrapper.token_mapping_meta.no_lora_flag_cpu.item() is flag


@pytest.mark.parametrize("variable", ["VLLM_BATCH_INVARIANT", "LORA_OPS_BATCH_INVARIANT"])
@pytest.mark.parametrize(("kind", "op"), [("merged", "linear"), ("experts", "moe")])
def test_with_batch_invariance_a_row_has_the_same_bits_in_any_batch(kind, op, variable, monkeypatch):
    monkeypatch.setenv(variable, "1")
    monkeypatch.setattr(invariance, "is_on", variable == invariance.VARIABLE)  # as read at the import

    @torch.inference_mode()
    def run(batch, x):
        layers.select(layer.punica_wrapper, batch)
        if kind == "merged":
            return layer(x)[0]
        with set_forward_context(None, get_current_vllm_config(), num_tokens=len(x)):
            return layer(hidden_states=x.clone(), router_logits=x[:, : layers.EXPERTS].float())

    with layers.our_kernels():
        (layer, _), path = _taken_over(layers.KINDS[kind], layers.lora_config())
        assert (path, invariance.is_on) == (op, True)
        x = layers.normal(16, layers.HIDDEN)
        mixed = run([(7, 9), (0, 4), (3, 3)], x)
        assert torch.equal(run([(3, 1)], x[15:]), mixed[15:])
        # Small GEMMs may agree by chance, so also see that a batch with no adapter keeps to ours.
        with torch.profiler.profile() as profile:
            assert torch.equal(run([(0, 2)], x[9:11]), mixed[9:11])
    assert f"lora::{op}" in {event.name for event in profile.events()}
