"""The add-on path and the three calls, against the real vLLM on a CPU. `.ci/vllm` runs these."""

import inspect
import os
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch

if (os.environ.get("VLLM_TARGET_DEVICE"), os.environ.get("TRITON_INTERPRET")) != ("cpu", "1"):
    pytest.skip("needs vLLM on a CPU: run .ci/vllm", allow_module_level=True)

from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.lora.ops import triton_ops
from vllm.lora.punica_wrapper import punica_base
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from lora_ops.integrations import vllm as ours
from lora_ops.ops.back_ends import PYTORCH
from tests.integrations import vllm_layers as layers
from tests.integrations.pairs import assert_near, make_pair, prepared


@pytest.fixture(scope="module", autouse=True)
def engine(tmp_path_factory):
    with layers.engine(tmp_path_factory.mktemp("engine") / "store"):
        yield


@pytest.fixture(autouse=True)
def add_on(monkeypatch):
    monkeypatch.setenv("LORA_OPS_VLLM", "add-on")


def _twins(kind, **settings):
    """A layer on our kernels, and the same on vLLM's."""
    config = layers.lora_config(**settings)
    return [layers.make(layers.KINDS[kind], config, is_served)[0] for is_served in (True, False)]


def _assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=8e-3, atol=8e-3)


@pytest.mark.parametrize("kind", [kind for kind in layers.KINDS if kind != "classifier"])
def test_a_layer_gives_what_it_gives_on_vllms_kernels(kind):
    layers.compare(layers.KINDS[kind], "add-on", on_kernels=kind in ("q/k/v", "mla", "embedding", "experts"))


def test_a_classifier_is_left_to_vllm():
    layers.compare(layers.KINDS["classifier"], "engine", "class ClassificationHeadWithLoRA")


@pytest.mark.parametrize("kind", [*layers.LINEARS, "experts"])
def test_fully_sharded_layers_in_one_process(kind):
    layers.compare(layers.KINDS[kind], "add-on", fully_sharded_loras=True)


@pytest.mark.parametrize("settings", [dict(enable_moe_shared_loras=True), dict(max_lora_rank=32)])
def test_experts_with_shared_factors_or_spare_ranks(settings):
    layers.compare(layers.build_experts, "add-on", **settings)


@pytest.mark.parametrize("is_3d", [False, True])
def test_experts_with_biases(is_3d):
    layers.compare(
        partial(layers.build_experts, is_3d=is_3d, activation="swigluoai", has_bias=True), "add-on"
    )


def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_OPS_VLLM", "1")
    torch.multiprocessing.spawn(layers.compare_shards, (tmp_path / "store",), nprocs=2)


def test_the_cpus_wrapper_serves_as_well():
    ours, decision = layers.make(layers.KINDS["merged"], layers.lora_config(), wrapper_class=PunicaWrapperCPU)
    assert decision.way == "add-on"
    _assert_same(layers.outputs(ours), layers.outputs(_twins("merged")[1]))


def test_experts_that_exchange_tokens_are_checked_alone_and_take_the_slots_of_other_processes():
    def exchange(layer):
        layer._moe_kernel.prepare_finalize.prepare = mock.Mock(side_effect=AssertionError("a collective"))
        layer.moe_config.moe_parallel_config.pcp_size = 2

    ours, decision = layers.make(layers.build_experts, layers.lora_config(), change=exchange)
    assert decision.way == "add-on"
    del ours.layer._moe_kernel.prepare_finalize.prepare
    ours.layer.moe_config.moe_parallel_config.pcp_size = 1
    layers.select(ours.layer, [(3, 1), (0, 1)])
    assert ours.layer.managers_wrapper.token_mapping_meta.token_lora_mapping[:2].tolist() == [2, -1]

    def call(rows, requests):
        context = ours.layer._moe_kernel.fused_experts._lora_context
        context.local_token_lora_mapping = torch.tensor([2, -1, 0], dtype=torch.int32)
        return ours.call(3, requests)

    expected = layers.outputs(_twins("experts")[1], [[(3, 1), (0, 1), (7, 1)]])
    _assert_same(layers.outputs(ours._replace(call=call), [[(0, 1)]]), expected)


@pytest.mark.parametrize("kind", ["merged", "embedding", "logits", "experts"])
def test_padding_has_no_adapter(kind):
    batch = [(3, 1), (7, 1)]
    ours, theirs = (twin._replace(call=lambda *_, call=twin.call: call(7, 7)) for twin in _twins(kind))
    _assert_same(
        layers.outputs(ours, [[(7, 1)] * 7, batch]),
        layers.outputs(theirs, [[(7, 1)] * 7, [*batch, *[(0, 1)] * 5]]),
    )


def test_token_ids_with_a_batch_dimension():
    ours, theirs = _twins("embedding")
    batched = ours._replace(call=lambda rows, _: ours.layer(torch.randint(layers.VOCABULARY, (1, rows)))[0])
    _assert_same(layers.outputs(batched), layers.outputs(theirs))


def test_the_delta_alone_as_for_a_second_stream():
    def call(layer, rows, _):
        delta, x = torch.zeros(rows, 48, dtype=layers.DTYPE), layers.normal(rows, layers.HIDDEN)
        a, b = layer.lora_a_stacked, layer.lora_b_stacked
        layer.punica_wrapper.add_lora_linear(delta, x, a, b, 0.5, layer.output_slices, add_inputs=False)
        return delta

    _assert_same(
        *(layers.outputs(twin._replace(call=partial(call, twin.layer))) for twin in _twins("merged"))
    )


def test_hidden_may_be_a_tuple_of_slices():
    layer = _twins("merged")[0].layer
    wrapper, (rows, _) = layer.punica_wrapper, layers.select(layer, layers.BATCHES[0])
    x, (y, expected) = layers.normal(rows, layers.HIDDEN), torch.zeros(2, rows, 48, dtype=layers.DTYPE)
    hidden = tuple(torch.ones(2, rows, layers.CAPACITY))
    wrapper.add_shrink(hidden, x, layer.lora_a_stacked, 1.0)
    wrapper.add_expand(y, hidden, layer.lora_b_stacked, layer.output_slices)
    wrapper.add_lora_linear(expected, x, layer.lora_a_stacked, layer.lora_b_stacked, 1.0, layer.output_slices)
    assert expected.any()
    _assert_same(y, expected)


@pytest.mark.parametrize("kind", ["merged", *layers.MLA, "embedding", "logits", "experts"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_nothing_is_launched_for_a_batch_with_no_adapter(kind, is_sharded, monkeypatch):
    (ours, theirs), bare = _twins(kind, fully_sharded_loras=is_sharded), [[(0, 2), (0, 1)]]
    for name in ("run", "route_moe"):
        monkeypatch.setattr(PYTORCH, name, mock.Mock(side_effect=AssertionError))
    assert torch.equal(layers.outputs(ours, bare), layers.outputs(theirs, bare))


@pytest.mark.parametrize("is_sharded", [False, True])
@torch.inference_mode()
def test_vllms_compiler_traces_once_for_every_size_and_mapping(is_sharded, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    # This pass looks up vLLM's compiled CUDA ops, and rewrites only those.
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)
    config = layers.lora_config(fully_sharded_loras=is_sharded)
    parts = [layers.make(layers.KINDS[kind], config)[0].layer for kind in ("embedding", "q/k/v", "row")]

    @support_torch_compile
    class Model(torch.nn.Module):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__()
            self.embedding, self.first, self.second = parts

        def forward(self, ids: torch.Tensor):
            return self.second(self.first(self.embedding(ids))[0][:, : layers.HIDDEN].tanh())[0]

    engine_config = VllmConfig()
    # On a CPU, vLLM would leave a model with adapters uncompiled.
    engine_config.compilation_config.mode = CompilationMode.VLLM_COMPILE
    engine_config.compilation_config.backend = "inductor"
    engine_config.compilation_config.compile_sizes = []
    with set_current_vllm_config(engine_config), set_forward_context(None, engine_config):
        model = Model(vllm_config=engine_config)
        for rows, batch in ((16, [(0, 16)]), (8, layers.BATCHES[0]), (1, [(3, 1)]), (16, [(7, 9), (3, 7)])):
            for part in parts:
                layers.select(part, batch)
            ids = torch.randint(layers.VOCABULARY, (rows,))
            _assert_same(model(ids), model.forward(ids))
    traced = "".join(path.read_text() for path in tmp_path.rglob("computation_graph.py"))
    assert traced.count("= torch.ops.lora_vllm.") == (5 if is_sharded else 3)
    assert "lora.route" not in traced


def test_the_three_names_have_vllms_parameters():
    def parameters(function):
        return [(own.name, own.kind, own.default) for own in inspect.signature(function).parameters.values()]

    shrink = parameters(ours.lora_shrink)[: -1 if layers.IS_BEFORE_0_35 else None]
    assert shrink == parameters(triton_ops.lora_shrink_op._lora_shrink)
    assert parameters(ours.lora_expand) == parameters(triton_ops.lora_expand_op._lora_expand)
    for name in ("make", "prepare_tensors", "meta_args"):
        assert parameters(getattr(ours.LoRAKernelMeta, name)) == parameters(
            getattr(triton_ops.LoRAKernelMeta, name)
        )


@pytest.mark.parametrize("add_inputs", [False, True])
def test_the_three_names_agree_with_vllms_kernels(add_inputs):
    slots, pair = [2, -1, 0, 2], make_pair("cpu", 6, offset=3, scaling=0.5, add_inputs=add_inputs)
    theirs = prepared(slots, "cpu", library=triton_ops).meta_args(6, True)
    for own, expected in zip(
        pair.run(prepared(slots, "cpu").meta_args(6, True)), pair.run(theirs, triton_ops), strict=True
    ):
        assert_near(own, expected, torch.float16)


def test_the_arguments_of_vllms_class_are_refused():
    meta = prepared([1, 1, 2, 2], "cpu", library=triton_ops)
    meta.prepare_tensors(torch.tensor([0, 1]))
    assert meta.token_lora_mapping[:4].tolist() == [0, 1, 2, 2]
    with pytest.raises(ValueError, match="not of vLLM's class"):
        make_pair("cpu", 4).run(meta.meta_args(4, False))


def test_prompt_logprobs_get_the_slots_of_the_sampled_rows_as_on_vllms_kernels():
    ours, theirs = (
        twin._replace(call=lambda rows, _, call=twin.call: call(rows, rows)) for twin in _twins("logits")
    )
    actual = layers.outputs(ours, [[(0, 3), (7, 2)]])
    _assert_same(actual, layers.outputs(theirs, [[(0, 3), (7, 2)]]))
    assert (actual != layers.outputs(ours, [[(0, 3), (0, 2)]])).any(1).tolist() == [
        False,
        True,
        False,
        False,
        False,
    ]


def test_vllms_loop_over_the_tokens_runs_only_once_something_reads_its_results():
    layer = _twins("merged")[0].layer
    with mock.patch.object(punica_base, "convert_mapping", wraps=punica_base.convert_mapping) as loop:
        layers.select(layer, [(7, 2), (-1, 1), (3, 1)])
        assert layer.punica_wrapper.token_lora_indices.tolist() == [0, 0, -1, 2]
        assert not hasattr(layer.punica_wrapper, "no_such_field")
        assert not loop.called
        assert layer.punica_wrapper.sampler_indices.tolist() == [0, -1, 2]
        layers.select(layer, [(5, 1)])
        assert loop.call_count == 2
    with pytest.raises(KeyError, match="9"):
        layers.select(layer, [(7, 1), (9, 1)])


START_UP = """
from vllm import envs
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.config import LoRAConfig, VllmConfig
from vllm.v1.worker.worker_base import WorkerBase
config = VllmConfig()
config.lora_config = LoRAConfig()
WorkerBase(config, 0, 0, "")
from vllm.lora.model_manager import LoRAModelManager
is_hooked = hasattr(LoRAModelManager._create_lora_modules, "__wrapped__")
print(is_hooked, "LORA_OPS_VLLM" in envs.compile_factors())
"""


@pytest.mark.parametrize(("setting", "printed"), [("1", "True True"), ("", "False False")])
def test_the_entry_point_hooks_the_manager_and_keys_the_compile_cache(setting, printed):
    environment = os.environ | {"LORA_OPS_VLLM": setting}
    done = subprocess.run([sys.executable, "-c", START_UP], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == [printed], done.stderr
