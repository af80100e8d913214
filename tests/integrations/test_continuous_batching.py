"""transformers' continuous batching, against PEFT's result for each prompt alone."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
import transformers

import lora_ops
from lora_ops.pool import patches
from tests.pool.models import llama, save_adapter, tiny, tokens, with_peft

NEW_TOKENS = 4
PROMPT = tokens(1, 21)[0].tolist()
FIELDS = {
    "a": {},
    "b": dict(r=7, target_modules="all-linear"),
    "c": dict(target_modules=["k_proj", "embed_tokens", "lm_head"]),
    "d": dict(target_modules=["v_proj"], use_dora=True),
}


class Served:
    """A model with a pool of the four adapters, and what PEFT gives for them."""

    def __init__(self, base, folders, num_slots=4, device="cpu"):
        self.base, self.folders, self.model = base, folders, copy.deepcopy(base).to(device)
        self.pool = lora_ops.attach(self.model, num_slots, 8)
        for name, folder in folders.items():
            self.pool.load(name, folder)
        self.batches = []  # the tokens of each step

    def count_tokens(self):
        def note(module, args, kwargs):
            if "logits_indices" in kwargs:
                self.batches.append(kwargs["input_ids"].shape[1])

        self.model.register_forward_pre_hook(note, with_kwargs=True)

    @contextlib.contextmanager
    def manager(self, **fields):
        """It is not started yet."""
        manager = self.model.init_continuous_batching(**options(**fields))
        try:
            yield manager
        finally:
            manager.stop(hard_stop=True)

    def reference(self, entry):
        if not isinstance(entry, dict):
            return with_peft(self.base, self.folders.get(entry))
        model = copy.deepcopy(self.base)
        for name, strength in entry.items():
            merged = with_peft(self.base, self.folders[name]).merge_and_unload().state_dict()
            for key, weight in model.state_dict().items():
                weight += strength * (merged[key] - self.base.state_dict()[key])
        return model

    @torch.no_grad()
    def check(self, result, entry):
        assert result.error is None
        ids, start = torch.tensor([result.prompt_ids + result.generated_tokens]), len(result.prompt_ids)
        best = self.reference(entry)(ids).logits[0, start - 1 : -1].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(result.logprobs), best.values, atol=2e-4, rtol=0)

    def check_batch(self, prompts, entries, **fields):
        results = self.model.generate_batch(prompts, adapter_names=entries, **options(**fields))
        for result, prompt, entry in zip(results.values(), prompts, entries, strict=True):
            assert result.prompt_ids == prompt
            self.check(result, entry)


def options(new_tokens=NEW_TOKENS, sequences=1, **fields):
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    fields = {page: 4, "num_blocks": 128, "max_batch_tokens": 64, "return_logprobs": True} | fields
    generation = transformers.GenerationConfig(max_new_tokens=new_tokens, eos_token_id=-1, do_sample=False)
    generation.num_return_sequences = sequences
    return dict(
        generation_config=generation,
        continuous_batching_config=transformers.ContinuousBatchingConfig(**fields),
    )


def results_of(manager, count):
    results = [manager.get_result(timeout=30) for _ in range(count)]
    return {result.request_id: result for result in results}


def prompts_of(count):
    return [row[: 2 + 5 * index % 17] for index, row in enumerate(tokens(count, 20).tolist())]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    base = llama()
    return {name: save_adapter(base, tmp_path_factory.mktemp(name), **FIELDS[name]) for name in FIELDS}


@pytest.fixture
def served(folders):
    return Served(llama(), folders)


def test_requests_keep_their_adapters_after_their_blocks_and_share_a_batch(served):
    served.count_tokens()
    entries = ["a", "b", None, {"a": 0.5, "b": -1.0}, "c", "d"]
    with served.manager(allow_block_sharing=False) as manager:
        for index, entry in enumerate(entries):
            with served.pool.use(entry):
                manager.add_request(PROMPT[:7], request_id=str(index))
        manager.start()
        for index, result in results_of(manager, len(entries)).items():
            served.check(result, entries[int(index)])
        served.pool.unload("a")
    assert served.batches == [7 * len(entries)] + [len(entries)] * (NEW_TOKENS - 1)


def test_a_list_follows_the_prompts_as_they_are_sorted_and_cut(served):
    entries, prompts = ["b", None, "c", {"b": 2.0}, "a"], prompts_of(5)
    with served.pool.use(entries):
        results = served.model.generate_batch(prompts, **options(max_batch_tokens=9))
    for result, entry in zip(results.values(), entries, strict=True):
        served.check(result, entry)


def test_prefixes_are_shared_only_within_an_adapter_and_its_strengths(served, folders):
    served.count_tokens()

    def prefilled(entry, reference):
        served.batches.clear()
        manager.add_request(PROMPT, adapter_names=[entry])
        served.check(manager.get_result(timeout=30), reference)
        return served.batches[0]

    with served.manager() as manager:
        manager.start()
        for entry in ("b", None, "a", {"b": 0.5}, {"b": 0.25}):
            assert prefilled(entry, entry) == len(PROMPT)
        for entry in ("b", None, {"b": 0.5}):
            assert prefilled(entry, entry) == 1
        served.pool.load("b", folders["c"])
        assert [prefilled("b", "c"), prefilled("b", "c"), prefilled("a", "a")] == [len(PROMPT), 1, 1]


def test_equal_blocks_of_one_batch_are_not_merged(served):
    served.check_batch([PROMPT[:2]] * 3 + [PROMPT] * 3, ["a", "b", None] * 2, new_tokens=9)


def test_a_trained_adapter_leaves_no_prefixes_behind(served):
    parameters = served.pool.parameters("b")
    with served.manager() as manager:
        manager.start()
        for reference in ("b", None):
            manager.add_request(PROMPT, adapter_names=["b"])
            served.check(manager.get_result(timeout=30), reference)
            for parameter in parameters:
                parameter.data.zero_()


def test_requests_wait_for_a_slot(folders):
    served = Served(llama(), folders, num_slots=2)
    served.count_tokens()
    served.check_batch(prompts_of(11), [*"abcd", None, {"a": 1.0, "c": 0.5}, *"abcd", None])
    assert max(served.batches[1:NEW_TOKENS]) >= 3


def test_a_block_can_name_an_adapter_while_requests_hold_every_slot(folders):
    served = Served(llama(), folders, num_slots=1)
    with served.manager(num_blocks=512) as manager:
        manager.start()
        manager.add_request(PROMPT, "long", max_new_tokens=1500, streaming=True, adapter_names=["a"])
        manager.get_result(timeout=30)
        with served.pool.use("b"):
            manager.add_request(PROMPT, "b")
            with pytest.raises(ValueError, match="num_slots is 1"):
                served.model(tokens(1))
        # It may not keep the earlier request waiting.
        manager.add_request(PROMPT, "a", adapter_names=["a"])
        manager.cancel_request("long")
        results = (result for result in manager if result.request_id != "long")
        for name in "ba":
            result = next(results)
            assert result.request_id == name
            served.check(result, name)
    with pytest.raises(ValueError, match="num_slots is 1"), served.pool.use(["a", "b"]):
        pass


def test_cancelled_requests_let_go_of_their_adapters(folders):
    served = Served(llama(), folders, num_slots=1)
    with served.manager(num_blocks=512) as manager:
        manager.start()
        manager.add_request(PROMPT, "running", max_new_tokens=1500, streaming=True, adapter_names=["a"])
        manager.get_result(timeout=30)
        manager.add_request(PROMPT, "waiting", max_new_tokens=1500, adapter_names=["b"])
        manager.add_request(PROMPT, "c", adapter_names=["c"])
        manager.cancel_request("waiting")
        manager.cancel_request("running")
        served.check(next(result for result in manager if result.request_id == "c"), "c")
        for name in "abc":
            served.pool.unload(name)


def test_a_block_that_waits_for_its_result_is_not_stuck_behind_a_request_for_its_slot(folders):
    served = Served(llama(), folders, num_slots=1)
    with served.manager() as manager:
        manager.add_request(PROMPT, adapter_names=["b"])
        with served.pool.use("a"):
            manager.add_request(PROMPT)
            manager.start()
            served.check(manager.get_result(timeout=30), "a")
        served.check(manager.get_result(timeout=30), "b")


def test_a_request_keeps_the_adapter_that_its_name_had(served, folders):
    with served.manager() as manager:
        manager.add_request(PROMPT, "b", adapter_names=["b"])
        served.pool.load("b", folders["a"])
        manager.add_request(PROMPT, "a", adapter_names=["b"])
        manager.add_request(PROMPT, "c", adapter_names=["c"])
        served.pool.unload("c")
        manager.start()
        for name, result in results_of(manager, 3).items():
            served.check(result, name)


def test_further_sequences_have_their_prompts_adapter(served):
    with served.pool.use(["a", "b"]):
        results = served.model.generate_batch([PROMPT, PROMPT[:9]], **options(sequences=3))
    assert len(results) == 6
    for result in results.values():
        served.check(result, "a" if result.prompt_ids == PROMPT else "b")


def test_requests_that_a_full_cache_sends_back_keep_their_adapters(served):
    served.count_tokens()
    served.check_batch([PROMPT[:3]] * 4, [*"abcd"], new_tokens=24, num_blocks=16)
    assert sum(served.batches) > 4 * (3 + 23)


@pytest.mark.slow
def test_the_head_of_a_padded_compiled_step_gets_the_slots_of_the_kept_tokens(served):
    config = transformers.CompileConfig(backend="eager", mode=None, dynamic=True)
    entries = ["c", None, {"c": 0.5, "a": 1.0}]
    fields = dict(varlen_compile_config=config, decode_compile_config=config, q_padding_interval_size=32)
    served.check_batch(prompts_of(3), entries, max_batch_tokens=32, max_requests_per_batch=32, **fields)


def test_experts(tmp_path):
    base = tiny("qwen3_moe")
    experts = dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    served = Served(base, {name: save_adapter(base, tmp_path / name, r=2, **experts) for name in "ab"})
    served.check_batch(prompts_of(3), ["a", None, "b"])


def test_bad_requests_raise_in_the_callers_thread(folders):
    served = Served(llama(), folders, num_slots=1)
    for entries, message in [
        (["a", "a"], "2 names, but continuous batching got 1 inputs"),
        (["e"], "no adapter is named 'e'"),
        ([{"a": 1, "b": 1}], "blends 2 adapters, but num_slots is 1"),
        ([{"d": 1}], "DoRA"),
    ]:
        with pytest.raises(ValueError, match=message):
            served.model.generate_batch([PROMPT], adapter_names=entries, **options())
    with served.pool.use(["a"], index=torch.zeros(1, 21).long()), pytest.raises(ValueError, match="index"):
        served.model.generate_batch([PROMPT], **options())


def test_a_request_that_cannot_be_served_fails_alone(served):
    served.model.model.layers[0].self_attn.v_proj.weight.detach().mul_(2)
    with served.manager() as manager:
        for name in "da":
            manager.add_request(PROMPT, name, adapter_names=[name])
        manager.start()
        results = results_of(manager, 2)
    assert "load it again" in results["d"].error
    assert results["a"].error is None


def test_a_manager_from_before_attach_is_refused():
    manager = (model := llama()).init_continuous_batching(**options())
    lora_ops.attach(model, 1, 8)
    manager.add_request(PROMPT)
    manager.start()
    result = manager.output_router.output_queue.get(timeout=30)
    manager.stop()
    assert "make it after attach" in result.error


def test_a_kept_manager_follows_a_merge_and_a_new_pool(served, folders):
    def check(reference):
        (result,) = served.model.generate_batch([PROMPT], persistent_manager=True, **options()).values()
        served.check(result, reference)

    check(None)
    with served.pool.use("a"):
        check("a")
    served.pool.merge("b")
    check("b")
    pool = lora_ops.attach(served.model, 1, 8)
    pool.load("a", folders["a"])
    with pool.use("a"):
        check({"a": 1.0, "b": 1.0})


def test_nothing_outlives_its_requests_or_its_manager(served, folders):
    packed_adapters = lora_ops.pool.pool.adapted_model(served.pool).selection.pager.packed_adapters
    with served.manager() as manager:
        manager.start()
        loaded = weakref.WeakSet()
        for _ in range(12):
            served.pool.load("a", folders["a"])
            loaded.add(packed_adapters["a"])
            manager.add_request(PROMPT, max_new_tokens=1, adapter_names=["a"])
            manager.get_result(timeout=30)
        gc.collect()
        assert len(loaded) == 1
        cache = weakref.ref(manager.batch_processor.cache)
    assert cache() is None
    served.pool.detach()


@pytest.mark.gpu
@pytest.mark.parametrize("is_async", [False, True])
def test_cuda_graphs_follow_adapters_that_come_after_their_capture(folders, is_async):
    served = Served(llama(), {"a": folders["a"]}, num_slots=2, device="cuda")
    with served.manager(use_cuda_graph=True, use_async_batching=is_async) as manager:
        manager.warmup()
        manager.start()
        served.folders = folders
        for entries in (["a", None], ["b", "a"], [*"abcd", None] * 2, [{"a": 0.5, "c": 2.0}, "b", "c"]):
            for name in set(folders).intersection(map(str, entries)) - set(served.pool.names()):
                served.pool.load(name, folders[name])
            ids = manager.add_requests(prompts_of(len(entries)), adapter_names=entries)
            results = results_of(manager, len(entries))
            for request_id, entry in zip(ids, entries, strict=True):
                served.check(results[request_id], entry)


@pytest.mark.gpu
def test_the_first_batch_follows_the_clearing_of_its_inputs(folders):
    """With transformers 5.17 and a busy GPU, that clearing could be as late as the batch's run."""
    served = Served(llama(), {"a": folders["a"]}, device="cuda")
    with served.manager(use_cuda_graph=True, use_async_batching=True) as manager:
        manager.warmup()
        manager.add_request(PROMPT, adapter_names=["a"])
        torch.cuda._sleep(1_000_000_000)
        manager.start()
        served.check(manager.get_result(timeout=30), "a")


@pytest.mark.gpu
def test_a_synchronous_step_waits_for_its_inputs(folders):
    def late(method, *args, **kwargs):
        method(*args, **kwargs)
        written = inputs.input_ids.clone()
        inputs.input_ids.zero_()
        torch.cuda._sleep(100_000_000)
        inputs.input_ids.copy_(written)

    served = Served(llama(), {"a": folders["a"]}, device="cuda")
    with served.manager(use_cuda_graph=True, use_async_batching=False) as manager:
        manager.warmup()
        inputs = manager.batch_processor.inputs_and_outputs
        patches.surround(inputs, "prepare_batch_tensors", late)
        manager.add_request(PROMPT, adapter_names=["a"])
        manager.start()
        served.check(manager.get_result(timeout=30), "a")
