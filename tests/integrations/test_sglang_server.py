"""Whole SGLang servers on a CPU, against PEFT's logprobs. `.ci/sglang` runs these."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest

if importlib.util.find_spec("sglang") is None:
    pytest.skip("needs SGLang on a CPU: run .ci/sglang", allow_module_level=True)

from tests.integrations.engine_benchmark import check_benchmark
from tests.integrations.sglang_servers import SETTINGS, TARGETS, environment, served
from tests.integrations.vllm_models import Model, prompt

TAKEN_OVER = {
    "llama": "8 layers run linear, 0 run moe, 0 stay on the add-on path",
    "qwen3_moe": "4 layers run linear, 2 run moe, 0 stay on the add-on path",
}
ADAPTERS = ["wide", "narrow", "attention", "mlp"]
# Four adapters for two slots. The first prompt takes two steps.
MIXED = [
    ("wide", prompt(40, 0), 3),
    (None, prompt(5, 1), 3),
    ("narrow", prompt(7, 2), 3),
    ("attention", prompt(9, 3), 3),
    ("mlp", prompt(6, 4), 3),
    ("wide", prompt(4, 5), 3),
]
SHORT = [("wide", prompt(6, 6), 3), (None, prompt(4, 7), 3), ("narrow", prompt(5, 8), 3)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: Model(tmp_path_factory.mktemp(family), family) for family in TAKEN_OVER}


@pytest.fixture(scope="module", params=TAKEN_OVER)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def server(models, family, tmp_path_factory):
    with served(models[family], tmp_path_factory.mktemp("server"), ADAPTERS) as started:
        yield started


def test_one_line_says_which_way_the_layers_went(server, family):
    assert server.plugins_lines() == [TAKEN_OVER[family]]


def test_a_mixed_batch_with_chunked_prefill_and_more_adapters_than_slots(server):
    server.check(MIXED)


def test_whole_layers_run_on_our_ops_and_a_batch_with_no_adapter_runs_none(server, family):
    assert server.ops_of([(None, prompt(3, 11), 1)]) == {}
    seen = server.ops_of([("wide", prompt(3, 11), 1)])
    assert seen == ({"linear": 8} if family == "llama" else {"linear": 4, "moe": 2})


def test_adapters_are_loaded_and_unloaded_while_it_serves(server):
    with ThreadPoolExecutor(1) as client:
        server.model.logprobs("wide", prompt(2, 0))  # Transformers cannot load in several threads at once
        running = client.submit(server.check, [("wide", prompt(4, 12), 80)])
        for adapter in ("mlp", "narrow"):
            server.load("new", adapter)
            server.check([(adapter, prompt(4, 13), 3)], served_as=["new"])
            server.post("/unload_lora_adapter", lora_name="new")
        running.result()


def test_updated_base_weights_are_served(server, family, tmp_path):
    if family == "qwen3_moe":
        pytest.skip("with LoRA on, SGLang does not update the experts' weights")
    first, second = server.model, Model(tmp_path, family, seed=2)
    try:
        server.post("/update_weights_from_disk", model_path=second.folder)
        server.model = second
        assert server.ops_of(SHORT)["linear"]
    finally:
        server.post("/update_weights_from_disk", model_path=first.folder)
        server.model = first


def test_the_add_on_path_beside_layers_that_are_left_to_sglang(tmp_path):
    ranks_and_targets = {"wide": (16, tuple(TARGETS)), "narrow": (4, tuple(TARGETS))}
    model = Model(tmp_path, "llama", adapters=ranks_and_targets | {"tokens": (4, ("embed_tokens", "o_proj"))})
    targets, batch = [*TARGETS, "embed_tokens"], [*SHORT, ("tokens", prompt(5, 14), 3)]
    variables = dict(LORA_OPS_SGLANG="add-on")
    with served(model, tmp_path, model.adapters, variables, lora_target_modules=targets) as server:
        assert set(server.ops_of(batch)) == {"with_lora"}
        line = "8 stay on the add-on path (8: LORA_OPS_SGLANG=add-on), 1 are left to SGLang (1: embedding)"
        assert server.plugins_lines()[0].endswith(line)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama", dict(lora_backend="csgmv")), ("qwen3_moe", dict(lora_backend="triton"))],
    ids=["csgmv", "triton"],
)
def test_on_top_of_the_back_ends_for_gpus(models, name, settings, tmp_path):
    with served(models[name], tmp_path, ["wide", "narrow"], **settings) as server:
        assert server.plugins_lines() == [TAKEN_OVER[name]]
        server.check(SHORT)


def test_on_top_of_triton_v2(models, tmp_path):
    with served(models["llama"], tmp_path, ["wide", "narrow"], lora_backend="triton_v2") as server:
        assert server.plugins_lines() == [TAKEN_OVER["llama"]]
        server.check(SHORT)


def test_fp8_weights(models, tmp_path):
    variables = dict(STAND_IN_FOR_FP8="1")
    with served(models["qwen3_moe"], tmp_path, ["wide", "narrow"], variables, quantization="fp8") as server:
        assert server.plugins_lines() == [TAKEN_OVER["qwen3_moe"]]
        server.check(SHORT, tolerance=0.25)


def test_a_failure_is_logged_and_sglang_serves_alone(models, tmp_path):
    with served(models["llama"], tmp_path, ["wide", "narrow"], max_device_loras=1025) as server:
        assert server.plugins_lines() == [
            "every layer is left to SGLang (it serves at most 1024 slots, not 1025)"
        ]
        assert server.ops_of(SHORT) == {}


def _served_by_two_workers(name, folder, variables=(), **settings):
    # On a CPU, SGLang would pad smaller sizes, and then fail to load an adapter.
    model = Model(folder, name, intermediate_size=64, num_key_value_heads=2)
    variables = dict(variables, SGLANG_CPU_OMP_THREADS_BIND="0|0", STAND_IN_FOR_EXPERTS="1")
    variables["SGLANG_NCCL_SO_PATH"] = str(folder / "no NCCL")
    return served(model, folder, ["wide", "narrow"], variables, tp_size=2, **settings)


@pytest.mark.parametrize(
    ("name", "settings"), [("llama", {}), ("qwen3_moe", {}), ("qwen3_moe", dict(ep_size=2))], ids=str
)
def test_two_workers(name, settings, tmp_path):
    with _served_by_two_workers(name, tmp_path, **settings) as server:
        server.check(SHORT)
        assert server.plugins_lines() == [TAKEN_OVER[name]] * 2


def test_when_one_worker_fails_before_its_first_check_both_serve_without_the_plugin(tmp_path):
    with _served_by_two_workers("llama", tmp_path, dict(FAIL_ON_THE_SECOND_WORKER="1")) as server:
        assert server.ops_of(SHORT) == {}
        first, second = sorted(server.plugins_lines())
        assert first.endswith("8 are left to SGLang (8: another worker cannot serve it)")
        assert second == "every layer is left to SGLang (MemoryError: none left)"


def test_the_benchmark(tmp_path, monkeypatch):
    for name, value in environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delenv("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE")  # three engines cannot share one store
    names = ("device", "attention_backend", "sampling_backend", "grammar_backend", "lora_backend")
    check_benchmark("sglang", "16-bit", {name: SETTINGS[name] for name in names}, tmp_path, monkeypatch)
