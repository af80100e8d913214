"""4-bit layers in the real vLLM, against twins on its own kernels. `.ci/vllm` runs these."""

import os
from functools import partial
from unittest import mock

import pytest
import torch

if (os.environ.get("VLLM_TARGET_DEVICE"), os.environ.get("TRITON_INTERPRET")) != ("cpu", "1"):
    pytest.skip("needs vLLM on a CPU: run .ci/vllm", allow_module_level=True)

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config

from lora_ops.integrations.engine import hardware
from lora_ops.integrations.engine.decision import DIFFERED
from lora_ops.integrations.vllm.four_bit import checkpoints, loading
from lora_ops.integrations.vllm.layers import takeover
from tests.integrations import vllm_layers as layers
from tests.integrations.vllm_layers import lora_config, make
from tests.integrations.vllm_stand_ins import four_bit_on_the_cpu


@pytest.fixture(scope="module", autouse=True)
def engine(tmp_path_factory):
    with layers.engine(tmp_path_factory.mktemp("engine") / "store"), four_bit_on_the_cpu():
        get_current_vllm_config().kernel_config.enable_jit_warmup = False
        yield


def _compressed(symmetric=True, **grouping):
    weights = dict(num_bits=4, type="int", symmetric=symmetric)
    weights |= grouping or dict(strategy="group", group_size=32)
    groups = dict(all=dict(targets=["Linear"], weights=weights))
    return CompressedTensorsConfig.from_config(dict(format="pack-quantized", config_groups=groups))


CONFIGS = {
    "awq": lambda: AutoAWQConfig.from_config(dict(bits=4, group_size=32, zero_point=True)),
    "gptq": lambda: AutoGPTQConfig.from_config(dict(bits=4, group_size=32, desc_act=False, sym=True)),
    "compressed": _compressed,
    "compressed, zero points": partial(_compressed, symmetric=False),
}


def _linear(quant_config):
    return layers.linear_builder(
        linear.QKVParallelLinear, [8, 4, 1], [32, 8, 8], 64, quant_config=quant_config
    )


def _experts(quant_config, **settings):
    return partial(layers.build_experts, **dict(hidden=64, inner=64, quant_config=quant_config) | settings)


def _serve(build, way, reason="", **settings):
    """Returns a layer that went this way, and gives its twin's results with and without adapters."""
    twin, _ = make(build, lora_config(**settings), is_served=False)
    loading.begin()
    built, decision = make(build, lora_config(**settings))
    assert (decision.way, decision.reason) == (way, reason)
    expected, bare = layers.outputs(twin), layers.outputs(twin, layers.without_adapters())
    assert layers.worst_row(layers.outputs(built), expected) < 0.02
    assert layers.worst_row(layers.outputs(built, layers.without_adapters()), bare) < 0.02
    assert layers.worst_row(bare, expected) > 0.3
    assert not loading._waiting
    return built.layer, twin.layer


def _weight_bytes(layer):
    matrices = [(name, one) for name, one in layer.named_parameters() if one.numel() > layers.EXPERTS]
    return sum(matrix.nbytes for name, matrix in matrices if not name.endswith(("bias", "shape")))


@pytest.mark.parametrize("name", [*CONFIGS, "one scale for each output"])
def test_a_linear_layer_runs_on_our_gemm_and_vllms_copy_is_freed(name):
    ours, twin = _serve(_linear(CONFIGS.get(name, partial(_compressed, strategy="channel"))()), "linear")
    assert _weight_bytes(ours) == 0 < _weight_bytes(twin)
    x = layers.normal(3, 64)
    layers.select(ours, [(7, 3)])
    assert layers.worst_row(ours.base_layer(x)[0], twin.base_layer(x)[0]) < 5e-3


@pytest.mark.parametrize("name", CONFIGS)
def test_experts_run_on_moe_and_vllms_copy_is_freed(name):
    ours, twin = _serve(_experts(CONFIGS[name]()), "moe")
    assert _weight_bytes(ours) == 0 < _weight_bytes(twin)


@pytest.mark.parametrize("inner", [64, 48], ids=["whole", "padded"])
def test_gpt_oss(inner):
    build = _experts(GptOssMxfp4Config(), inner=inner, is_3d=True, activation="swigluoai", has_bias=True)
    assert _weight_bytes(_serve(build, "moe")[0]) == 0


@pytest.mark.parametrize("build", [_linear, _experts])
def test_a_layout_that_we_misread_stays_on_vllms_gemm(build, monkeypatch):
    codes = checkpoints._codes
    monkeypatch.setattr(checkpoints, "_codes", lambda words: codes(words).roll(1, -1))
    ours, twin = _serve(build(_compressed()), "add-on", DIFFERED)
    assert _weight_bytes(ours) == _weight_bytes(twin)


@pytest.mark.parametrize("build", [_linear, _experts])
def test_fully_sharded_layers_or_an_error_keep_vllms_copy(build, monkeypatch):
    if build is _linear:
        _serve(build(_compressed()), "add-on", "fully sharded", fully_sharded_loras=True)
    monkeypatch.setattr(checkpoints, "pack_weight", mock.Mock(side_effect=MemoryError("none left")))
    _serve(build(_compressed()), "add-on", "MemoryError: none left")


@pytest.mark.parametrize("build", [_linear, _experts])
def test_a_later_layer_that_stops_the_plugin_costs_no_weights(build, monkeypatch):
    serve, build = takeover.serve, build(_compressed())
    twin, _ = make(build, lora_config(), is_served=False)

    def serve_with_another_layer(manager):
        """It has a class that we know, from a release that has renamed `base_layer`."""
        kind = type("RowParallelLinearWithLoRA", (), {"__module__": "vllm.lora"})
        kind.punica_wrapper = manager.modules["layer"].punica_wrapper
        manager.modules["another"] = kind()
        return serve(manager)

    monkeypatch.setattr(takeover, "serve", serve_with_another_layer)
    loading.begin()
    built, decision = make(build, lora_config())
    assert decision is None
    assert layers.worst_row(layers.outputs(built), layers.outputs(twin)) < 5e-3


def test_a_host_with_little_memory_holds_no_weights(monkeypatch):
    assert loading._spare_host_bytes() > 1 << 20
    monkeypatch.setattr(loading, "_RESERVE", 1)
    _serve(_linear(_compressed()), "add-on", "too little host memory to hold 4-bit weights until the check")


def test_a_cpu_keeps_vllms_gemm(monkeypatch):
    monkeypatch.setattr(loading, "require_hopper", hardware.require_hopper)
    _serve(_linear(_compressed()), "add-on", "4-bit weights on cpu")


@pytest.mark.parametrize("build", [_linear, _experts])
@torch.no_grad()
def test_on_our_kernels(build):
    with layers.our_kernels():
        _serve(build(CONFIGS["awq"]()), "linear" if build is _linear else "moe")
