"""Whole vLLM engines on a CPU, against PEFT's logprobs. `.ci/vllm` builds the environment, and runs these."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

if (os.environ.get("VLLM_TARGET_DEVICE"), os.environ.get("TRITON_INTERPRET")) != ("cpu", "1"):
    pytest.skip("needs vLLM on a CPU: run .ci/vllm", allow_module_level=True)

from tests.integrations.engine_benchmark import check_benchmark
from tests.integrations.vllm_engines import SETTINGS, Request, offline, served
from tests.integrations.vllm_layers import IS_BEFORE_0_35
from tests.integrations.vllm_models import IMAGE_SIZE, IMAGE_TOKEN, Model, prompt

# vLLM runs Llama through its Transformers back end, where x is [1, T, K], and Qwen3-MoE through its own code.
FAMILIES = ["llama", "qwen3_moe"]
TAKEN_OVER = {
    "llama": "8 layers run linear, 0 run moe",
    "qwen3_moe": "6 layers run linear, 2 run moe",
}
# Before 0.35 the embedding and the head always have LoRA layers, and there is no setting for them.
WITH_EMBEDDINGS = {} if IS_BEFORE_0_35 else dict(enable_lora_embedding_modules=True)
EMBEDDINGS_ADD_ON = "2 stay on the add-on path (1: embedding; 1: logits)"
# Four adapters for two slots. The first prompt takes two steps, and shares the second with its neighbours.
MIXED = [
    Request("wide", prompt(40, 0)),
    Request(None, prompt(5, 1)),
    Request("narrow", prompt(7, 2)),
    Request("attention", prompt(9, 3)),
    Request("mlp", prompt(6, 4)),
    Request("wide", prompt(4, 5)),
]
SHORT = [Request("wide", prompt(6, 6)), Request(None, prompt(4, 7)), Request("narrow", prompt(5, 8))]
BARE = [Request(None, prompt(6, 9))]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: Model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def engine(models, family, tmp_path_factory):
    with offline(models[family], tmp_path_factory.mktemp("engine")) as started:
        yield started


def _add_on_path(count, reason):
    """What the log line says when so many of the decoder's layers stay on the add-on path."""
    if IS_BEFORE_0_35:
        return f"{count + 2} stay on the add-on path (1: embedding; {count}: {reason}; 1: logits)"
    return f"{count} stay on the add-on path ({count}: {reason})"


def test_one_line_says_which_way_the_layers_went(engine, family):
    lines = [line for line in engine.log.read_text().splitlines() if "lora-ops:" in line]
    add_on = EMBEDDINGS_ADD_ON if IS_BEFORE_0_35 else "0 stay on the add-on path"
    assert [line.partition("lora-ops: ")[2] for line in lines] == [f"{TAKEN_OVER[family]}, {add_on}"]


def test_a_mixed_batch_with_chunked_prefill_and_more_adapters_than_slots(engine):
    engine.check(MIXED, scores_prompts=True)


def test_a_cached_prefix_serves_only_its_own_adapter(engine):
    prefix, cached = prompt(17, 10), []
    for seed, name in enumerate(["wide", "wide", "narrow", None, "narrow"]):
        (answer,) = engine.check([Request(name, prefix + prompt(2, seed))])
        cached.append(answer.cached_tokens)
    assert cached == [0, 16, 0, 0, 16]


def test_the_whole_layers_run_on_our_ops_and_a_batch_with_no_adapter_runs_none(engine, family):
    def ops(adapter):
        seen = engine.ops_of([Request(adapter, prompt(3, 11), new_tokens=1)])
        return {
            name: count for name, count in seen.items() if name not in ("lora::route", "lora_vllm::_linear")
        }

    layers = {"lora::linear": 8} if family == "llama" else {"lora::linear": 4, "lora::moe": 2}
    # These two are called for every batch, and return at once if it has no adapter.
    embeddings = {"lora_vllm::_expand": 1, "lora_vllm::_add_lora": 1} if IS_BEFORE_0_35 else {}
    assert ops("wide") == layers | embeddings
    assert ops(None) == embeddings


def test_weights_reloaded_after_sleep_are_served_and_stay_on_our_ops(engine, family, tmp_path):
    first, second = engine.model, Model(tmp_path, family, seed=2)
    before = engine.ops_of(SHORT)
    try:
        engine.call("sleep", level=2)
        engine.call("wake_up")
        engine.reload(second)
        engine.check(SHORT)
        assert engine.ops_of(SHORT) == before
    finally:
        engine.reload(first)


def test_a_mixed_batch_gets_its_own_embeddings_and_heads(models, family, tmp_path):
    batch = [Request(name, prompt(5, seed)) for seed, name in enumerate([None, "more tokens", "tokens"])]
    with offline(models[family], tmp_path, **WITH_EMBEDDINGS) as engine:
        engine.check(batch)
        engine.check(BARE)
        assert EMBEDDINGS_ADD_ON in engine.log.read_text()
        if not IS_BEFORE_0_35:
            with pytest.raises(Exception, match="unsupported when lm_head LoRA is enabled"):
                engine.generate(batch, scores_prompts=True)


def test_one_compiled_model_serves_batches_with_and_without_adapters(models, family, tmp_path):
    with offline(models[family], tmp_path, additional_config=dict(compiles=True)) as engine:
        for batch in (BARE, SHORT, BARE):
            engine.check(batch)
        assert "lora::linear" not in engine.ops_of(BARE)
    (graph,) = tmp_path.rglob("computation_graph.py")
    assert graph.read_text().count("= torch.ops.lora_vllm._linear") == (8 if family == "llama" else 4)


def test_a_restart_serves_from_the_compile_cache(models, tmp_path):
    """vLLM keeps no such cache for Llama. Attention is in FP8, so that transposed weights are in it too."""
    fp8 = dict(
        quantization="online", quantization_config=dict(targets={"*.self_attn.*_proj": "fp8_per_tensor"})
    )
    answers = []
    for is_restart in (False, True):
        with offline(models["qwen3_moe"], tmp_path, additional_config=dict(compiles=True), **fp8) as engine:
            answers.append([engine.check(batch, True, tolerance=0.25) for batch in (SHORT, BARE)])
            assert engine.ops_of(BARE)["lora_vllm::_fp8_linear"] == 4 * BARE[0].new_tokens
            assert ("Directly load AOT" in engine.log.read_text()) == is_restart
    assert answers[0] == answers[1]


def test_the_add_on_path_alone(models, family, tmp_path):
    with offline(models[family], tmp_path, dict(LORA_OPS_VLLM="add-on")) as engine:
        engine.check(SHORT)
        assert _add_on_path(8, "LORA_OPS_VLLM=add-on") in engine.log.read_text()
        assert not {"lora::linear", "lora::moe"} & set(engine.ops_of(SHORT))


def test_fp8_weights(models, tmp_path):
    with offline(models["llama"], tmp_path, quantization="fp8") as engine:
        engine.check(SHORT, scores_prompts=True, tolerance=0.25)
        assert TAKEN_OVER["llama"] in engine.log.read_text()


def test_a_4_bit_checkpoint_compiled_and_then_reloaded_after_sleep(tmp_path_factory, tmp_path):
    first, second = (Model(tmp_path_factory.mktemp("int4"), "qwen3_moe", seed).in_int4() for seed in (0, 2))
    with offline(first, tmp_path, additional_config=dict(compiles=True)) as engine:
        assert TAKEN_OVER["qwen3_moe"] in engine.log.read_text()
        engine.check(SHORT, scores_prompts=True)
        assert engine.ops_of(BARE)["lora_vllm::_packed_linear"] == 4 * BARE[0].new_tokens
        engine.call("sleep", level=2)
        engine.call("wake_up")
        engine.reload(second)
        (saved := tmp_path / "saved").mkdir()
        with pytest.raises(Exception, match="would miss the 4-bit weights"):
            engine.call("collective_rpc", "save_sharded_state", args=(str(saved),))
        assert not list(saved.iterdir())
        for batch in (SHORT, BARE):
            engine.check(batch)


def test_speculative_decoding(models, tmp_path):
    """A step then has several rows for each request, and logits for each."""
    drafts = dict(method="ngram", num_speculative_tokens=2, prompt_lookup_min=1, prompt_lookup_max=2)
    batch = [Request(name, prompt(60, seed), 10) for seed, name in enumerate(["tokens", None, "wide"])]
    settings = dict(speculative_config=drafts, disable_log_stats=False, **WITH_EMBEDDINGS)
    with offline(models["llama"], tmp_path, **settings) as engine:
        engine.check(batch)
        counters = {metric.name: getattr(metric, "value", None) for metric in engine.call("get_metrics")}
        assert counters["vllm:spec_decode_num_draft_tokens"] > 0
        assert TAKEN_OVER["llama"] in engine.log.read_text()


@pytest.mark.skipif(
    IS_BEFORE_0_35, reason="its LLaVA is not Transformers', even with no adapter and no plugin"
)
def test_a_multimodal_model_with_adapters_on_its_tower_and_connector(tmp_path):
    from PIL import Image

    adapters = {"all": (8, ("q_proj", "v_proj", "fc1", "linear_1")), "images": (16, ("fc2", "linear_2"))}
    pixels = torch.randint(256, (3, IMAGE_SIZE, IMAGE_SIZE, 3), generator=torch.manual_seed(0))
    batch = [
        Request(name, [5, IMAGE_TOKEN, 7 + index], image=Image.fromarray(pixels[index].byte().numpy()))
        for index, name in enumerate(["images", None, "all"])
    ]
    settings = dict(enable_tower_connector_lora=True, mm_processor_cache_gb=0)
    with offline(Model(tmp_path, "llava", adapters=adapters), tmp_path, **settings) as engine:
        engine.check([*batch, Request("all", [3, 4, 5])])
        assert "14 layers run linear, 0 run moe, 0 stay" in engine.log.read_text()


def test_latent_attention_with_adapters_on_the_projection_that_a_decode_absorbs(tmp_path):
    """Against vLLM's own kernels, whose logprobs are not PEFT's with such adapters."""
    if not hasattr(pytest.importorskip("vllm.lora.layers"), "MLAKVBProjWithLoRA"):
        pytest.skip("this vLLM does not adapt it in a decode")
    adapters = {"wide": (16, ("kv_b_proj", "q_b_proj", "o_proj", "up_proj")), "narrow": (4, ("kv_b_proj",))}
    model, logprobs = Model(tmp_path, "deepseek_v3", adapters=adapters), []
    batch = [Request(name, prompt(6, 0)) for name in (None, *adapters)]
    for setting in ("0", "1"):
        settings = dict(max_num_batched_tokens=96, attention_backend="CPU_MLA")
        with offline(model, tmp_path, dict(LORA_OPS_VLLM=setting), **settings) as engine:
            logprobs.append(torch.tensor([answer.logprobs for answer in engine.generate(batch)]))
            assert ("lora::fused_moe_lora" in engine.ops_of(batch)) == (setting == "1")
    torch.testing.assert_close(logprobs[1], logprobs[0], rtol=0, atol=0.02)
    assert ((logprobs[1][1:] - logprobs[1][0]).abs().amax(1) > 0.06).all()


@pytest.mark.parametrize(
    ("name", "settings", "logged"),
    [
        ("llama", {}, TAKEN_OVER["llama"]),
        ("qwen3_moe", {}, TAKEN_OVER["qwen3_moe"]),
        ("qwen3_moe", dict(enable_expert_parallel=True), TAKEN_OVER["qwen3_moe"]),
        ("qwen3_moe", dict(fully_sharded_loras=True), _add_on_path(6, "fully sharded")),
    ],
    ids=["tensor", "tensor with experts", "expert", "fully sharded"],
)
def test_two_workers(models, name, settings, logged, tmp_path):
    with offline(models[name], tmp_path, tensor_parallel_size=2, **settings) as engine:
        engine.check(SHORT, scores_prompts=True)
        engine.check(BARE)
        assert engine.log.read_text().count(logged) == 2


def test_a_server_loads_and_unloads_adapters_while_it_serves(models, family, tmp_path):
    model = models[family]

    def complete(served_name, tokens, new_tokens=3):
        body = dict(model=served_name, prompt=tokens, max_tokens=new_tokens, temperature=0, logprobs=0)
        return server.request("/v1/completions", body | dict(return_token_ids=True))

    def check(served_name, adapter, tokens, new_tokens=3):
        response = complete(served_name, tokens, new_tokens)
        assert response.ok, response.text
        (choice,) = response.json()["choices"]
        model.assert_served(adapter, tokens + choice["token_ids"], choice["logprobs"]["token_logprobs"])

    def load(served_name, adapter, **options):
        body = dict(lora_name=served_name, lora_path=model.adapter(adapter), **options)
        assert server.request("/v1/load_lora_adapter", body).ok

    for name, tokens, *_ in MIXED:  # Transformers cannot load in several threads at once
        model.logprobs(name, tokens)
    with (
        served(model, tmp_path, "--lora-modules", f"wide={model.adapter('wide')}") as server,
        ThreadPoolExecutor(8) as clients,
    ):
        assert TAKEN_OVER[family] in server.log.read_text()
        running = clients.submit(check, "wide", "wide", prompt(4, 12), 40)
        for name in ("narrow", "attention", "mlp"):
            load(name, name)
        for request in [clients.submit(check, name or "base", name, tokens) for name, tokens, *_ in MIXED]:
            request.result()

        assert server.request("/v1/unload_lora_adapter", dict(lora_name="narrow")).ok
        assert complete("narrow", prompt(4, 13)).status_code == 404
        assert not running.done()
        load("narrow", "mlp")
        check("narrow", "mlp", prompt(4, 13))
        # In its slot, under the same id, by an adapter of a higher rank.
        load("narrow", "wide", load_inplace=True)
        check("narrow", "wide", prompt(4, 14))
        running.result()


def test_the_benchmark(tmp_path, monkeypatch):
    arguments = {
        name: SETTINGS[name] for name in ("worker_cls", "compilation_config", "kv_cache_memory_bytes")
    }
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    check_benchmark("vllm", "int4", arguments | dict(block_size=16), tmp_path, monkeypatch)
