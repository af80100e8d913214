"""Against the real vLLM, on a CPU. `.ci/vllm` builds the environment, and runs these."""

import inspect
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

if (os.environ.get("VLLM_TARGET_DEVICE"), os.environ.get("TRITON_INTERPRET")) != ("cpu", "1"):
    pytest.skip("needs vLLM on a CPU: run .ci/vllm", allow_module_level=True)

from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.lora.ops import triton_ops
from vllm.lora.punica_wrapper import punica_base
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.platforms import current_platform

from lora_ops.core import invariance
from lora_ops.integrations import vllm as ours
from lora_ops.integrations.vllm.wrapper import LoraOpsPunicaWrapper
from tests.integrations import vllm_layers as layers
from tests.integrations.pairs import assert_near, make_pair, prepared


@pytest.fixture(scope="module", autouse=True)
def engine(tmp_path_factory):
    with layers.engine(tmp_path_factory.mktemp("engine") / "store"):
        yield


@pytest.mark.parametrize("kind", layers.KINDS)
def test_a_layer_gives_what_it_gives_with_vllms_wrappers(kind):
    layers.compare(kind)


@pytest.mark.parametrize("kind", [*layers.LINEARS, "experts"])
def test_fully_sharded_layers_in_one_process(kind):
    layers.compare(kind, fully_sharded_loras=True)


@pytest.mark.parametrize("settings", [dict(enable_moe_shared_loras=True), dict(max_lora_rank=32)])
def test_experts_with_shared_factors_or_spare_ranks(settings):
    layers.compare("experts", **settings)


def test_two_processes(tmp_path):
    torch.multiprocessing.spawn(layers.compare_shards, (tmp_path / "store",), nprocs=2)


def test_experts_take_the_slots_of_tokens_from_other_processes():
    config = layers.lora_config()
    built = layers.KINDS["experts"](config)

    def call(rows, requests):
        context = built.layer._moe_kernel.fused_experts._lora_context
        context.local_token_lora_mapping = torch.tensor([2, -1, 0], dtype=torch.int32)
        return built.call(3, requests)

    layers.assert_same(
        layers.outputs(built._replace(call=call), LoraOpsPunicaWrapper, config, [[(0, 1)]]),
        layers.outputs(built, PunicaWrapperGPU, config, [[(3, 1), (0, 1), (7, 1)]]),
    )


@pytest.mark.parametrize("kind", ["merged", "embedding", "logits", "experts"])
def test_padding_has_no_adapter(kind):
    config, batch = layers.lora_config(), [(3, 1), (7, 1)]
    built = layers.KINDS[kind](config)
    padded = built._replace(call=lambda *_: built.call(7, 7))
    layers.assert_same(
        layers.outputs(padded, LoraOpsPunicaWrapper, config, [[(7, 1)] * 7, batch]),
        layers.outputs(padded, PunicaWrapperGPU, config, [[(7, 1)] * 7, [*batch, *[(0, 1)] * 5]]),
    )


def test_the_delta_alone_as_for_a_second_stream():
    config = layers.lora_config()
    built = layers.KINDS["merged"](config)
    layer = built.layer

    def call(rows, _):
        delta, x = torch.zeros(rows, 48, dtype=layers.DTYPE), layers.normal(rows, layers.HIDDEN)
        a, b = layer.lora_a_stacked, layer.lora_b_stacked
        layer.punica_wrapper.add_lora_linear(delta, x, a, b, 0.5, layer.output_slices, add_inputs=False)
        return delta

    own = built._replace(call=call)
    layers.assert_same(
        *(layers.outputs(own, kind, config) for kind in (LoraOpsPunicaWrapper, PunicaWrapperGPU))
    )


def test_hidden_may_be_a_tuple_of_slices():
    layer = layers.KINDS["merged"](layers.lora_config()).layer
    wrapper = LoraOpsPunicaWrapper(16, 8, "cpu", lora_config=layers.lora_config())
    rows, _ = layers.select(wrapper, layers.BATCHES[0])
    x, (y, expected) = layers.normal(rows, layers.HIDDEN), torch.zeros(2, rows, 48, dtype=layers.DTYPE)
    hidden = tuple(torch.ones(2, rows, layers.CAPACITY))
    wrapper.add_shrink(hidden, x, layer.lora_a_stacked, 1.0)
    wrapper.add_expand(y, hidden, layer.lora_b_stacked, layer.output_slices)
    wrapper.add_lora_linear(expected, x, layer.lora_a_stacked, layer.lora_b_stacked, 1.0, layer.output_slices)
    assert expected.any()
    layers.assert_same(y, expected)


@pytest.mark.parametrize("is_sharded", [False, True])
@torch.inference_mode()
def test_vllms_compiler_traces_once_for_every_size_and_mapping(is_sharded, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    # This pass looks up vLLM's compiled CUDA ops, and rewrites only those.
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)
    config = layers.lora_config(fully_sharded_loras=is_sharded)
    parts = [layers.KINDS[kind](config).layer for kind in ("embedding", "q/k/v", "row")]
    wrapper = LoraOpsPunicaWrapper(16, 8, "cpu", lora_config=config)
    for part in parts:
        part.set_mapping(wrapper)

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
            layers.select(wrapper, batch)
            ids = torch.randint(layers.VOCABULARY, (rows,))
            layers.assert_same(model(ids), model.forward(ids))
    traced = "".join(path.read_text() for path in tmp_path.rglob("computation_graph.py"))
    assert traced.count("= torch.ops.lora_vllm.") == (5 if is_sharded else 3)
    assert "lora.route" not in traced


def test_the_three_names_have_vllms_parameters():
    def parameters(function):
        return [(own.name, own.kind, own.default) for own in inspect.signature(function).parameters.values()]

    assert parameters(ours.lora_shrink) == parameters(triton_ops.lora_shrink_op._lora_shrink)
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


def test_prompt_logprobs_get_the_slots_of_the_sampled_rows_as_with_vllms_wrapper():
    config = layers.lora_config()
    built = layers.KINDS["logits"](config)
    prompts = built._replace(call=lambda rows, _: built.call(rows, rows))
    own, theirs, base = (
        layers.outputs(prompts, kind, config, [[(0, 3), (adapter, 2)]])
        for kind, adapter in ((LoraOpsPunicaWrapper, 7), (PunicaWrapperGPU, 7), (LoraOpsPunicaWrapper, 0))
    )
    layers.assert_same(own, theirs)
    assert (own != base).any(1).tolist() == [False, True, False, False, False]


def test_the_fields_that_vllms_experts_read():
    meta = _serving_two_tokens().token_mapping_meta
    assert meta.token_lora_mapping[:3].tolist() == [0, 0, -1]
    assert not meta.no_lora_flag_cpu.item()


@pytest.mark.parametrize(("version", "loops"), [("0.35.0", False), ("0.36.0", True)])
def test_the_indices_are_vllms_without_its_loop_over_the_tokens(version, loops, monkeypatch):
    monkeypatch.setattr("vllm.__version__", version)
    own, theirs = (
        kind(16, 8, "cpu", lora_config=layers.lora_config())
        for kind in (LoraOpsPunicaWrapper, PunicaWrapperGPU)
    )
    names = "_token_lora_indices", "_sampler_indices", "_sampler_indices_padded", "_embeddings_indices"
    # The first fills the buffers, so that what the others leave in them is compared too.
    for batch in ([(3, 1), (7, 1)] * 8, *layers.BATCHES, [(-1, 2), (5, 1)], []):
        ids, lengths = np.array(batch, np.int32).reshape(-1, 2).T
        arguments = LoRAMapping(ids.repeat(lengths), ids), layers.IDS, len(layers.IDS) + 1, layers.VOCABULARY
        theirs._update_base_metadata(*arguments)
        with mock.patch.object(punica_base, "convert_mapping", wraps=punica_base.convert_mapping) as loop:
            own.update_metadata(*arguments)
        assert (loop.called, own.indices_len) == (loops, theirs.indices_len)
        for name in names:
            assert torch.equal(getattr(own, name), getattr(theirs, name)), name
    with pytest.raises(KeyError, match="9"):
        layers.select(own, [(7, 1), (9, 1)])


def _serving_two_tokens():
    wrapper = LoraOpsPunicaWrapper(16, 8, "cpu", lora_config=layers.lora_config())
    layers.select(wrapper, [(7, 2)])
    return wrapper


def _refusal(obstacle):
    return rf"lora-ops cannot serve: .*{obstacle}\. Unset LORA_OPS_VLLM"


@pytest.mark.parametrize(
    ("change", "obstacle"),
    [
        (dict(x=torch.zeros(2, 32).bfloat16()), "inputs must be in lora_dtype, .* got torch.bfloat16"),
        (dict(y=torch.zeros(4, 192).bfloat16()), "outputs must be in lora_dtype, .* got torch.bfloat16"),
        (dict(x=torch.zeros(2, 64).half()), "inputs must have the adapters' 32 columns, .* got 64"),
        (dict(y=torch.zeros(4, 256).half()), "outputs must have the adapters' 192 columns, .* got 256"),
        (dict(experts=1025), "at most 1024 local experts, got 1025"),
        (dict(inner=torch.zeros(4, 128).half()), "inputs must have the adapters' 96 columns, .* got 128"),
        (dict(inner=torch.zeros(4, 96).to(torch.float8_e4m3fn)), "lora_dtype, .* got torch.float8_e4m3fn"),
    ],
)
def test_experts_that_cannot_be_served_are_refused(change, obstacle):
    wrapper, normal = _serving_two_tokens(), layers.normal
    ids, weights, enabled = torch.tensor([[0, 1], [2, 3]]), torch.rand(2, 2), torch.ones(5).int()

    def run(y, x, inner, experts):
        a, b = [normal(4, 4, 16, 32)] * 2, [normal(4, 4, 96, 16)] * 2
        routed = wrapper.add_lora_w13(
            y, x, a, b, ids, weights, None, None, None, 2, 2, 4, enabled, experts, 2, 2, False, False
        )
        y, a, b = normal(2, 2, 32), [normal(4, 4, 16, 96)], [normal(4, 4, 32, 16)]
        wrapper.add_lora_w2(
            y, inner, a, b, weights, *routed, 2, None, None, 2, 4, enabled, 2, False, 0, False
        )

    usual = dict(y=normal(4, 192), x=normal(2, 32), inner=normal(4, 96), experts=4)
    run(**usual)
    with pytest.raises(ValueError, match=_refusal(obstacle)):
        run(**usual | change)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_more_than_eight_slices_are_refused(is_compiled):
    wrapper, normal = _serving_two_tokens(), layers.normal
    y, x, hidden = normal(2, 144), normal(2, 32), torch.zeros(9, 2, 16)
    a, b = [normal(4, 1, 16, 32)] * 9, [normal(4, 1, 16, 16)] * 9
    for call in (
        lambda: wrapper.add_lora_linear(y, x, a, b, 1.0, [16] * 9),
        lambda: wrapper.add_shrink(hidden, x, a, 1.0),
        lambda: wrapper.add_expand(y, hidden, b, [16] * 9),
    ):
        # The compiler raises its own error, which quotes ours.
        kind = torch._dynamo.exc.Unsupported if is_compiled else ValueError
        with pytest.raises(kind, match=_refusal("at most 8 slices, got 9")):
            (torch.compile(call, backend="eager", fullgraph=True) if is_compiled else call)()


def test_what_cannot_be_served_is_refused_at_start_up(monkeypatch):
    def start(**settings):
        LoraOpsPunicaWrapper(16, 8, "cpu", lora_config=layers.lora_config(**settings))

    with pytest.raises(ValueError, match=r"max_loras must be at most 1024, got 1025\. Unset LORA_OPS_VLLM"):
        start(max_loras=1025)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT is set, which the PyTorch back end cannot"):
        start()
    assert not invariance.is_on
    monkeypatch.setattr(type(current_platform), "is_cpu", lambda _: False)
    with pytest.raises(ValueError, match="it serves CUDA, ROCm and CPUs"):
        start()


START_UP = """
from vllm import envs
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.config.lora import LoRAConfig
from vllm.lora.punica_wrapper import get_punica_wrapper
wrapper = get_punica_wrapper(16, max_batches=8, device="cpu", lora_config=LoRAConfig())
print(type(wrapper).__name__, "LORA_OPS_VLLM" in envs.compile_factors())
"""


@pytest.mark.parametrize(
    ("setting", "printed"), [("1", "LoraOpsPunicaWrapper True"), ("", "PunicaWrapperCPU False")]
)
def test_the_entry_point_redirects_the_wrapper_and_keys_the_compile_cache(setting, printed):
    environment = os.environ | {"LORA_OPS_VLLM": setting}
    done = subprocess.run([sys.executable, "-c", START_UP], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == [printed], done.stderr
    assert "lora-ops is tested with" not in done.stderr
