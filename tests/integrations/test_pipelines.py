"""transformers' `pipeline`, against the same pipeline around PEFT's merged model."""

import copy

import pytest
import torch
import transformers

import lora_ops
from tests.integrations.words import tokenizer
from tests.pool.models import VOCABULARY, save_adapter, tiny, with_peft

TEXTS = ["5 6", "6 7 8 9", "5 6", "10 11 12", "5 6"]
NAMES = ["a", "b", None, "a", "b"]
TASKS = {
    "text-classification": ("bert", ["query", "value"], {}),
    # It cuts each input into a chunk for each label.
    "zero-shot-classification": (
        "bert",
        ["query", "value"],
        dict(candidate_labels=["3", "4", "7"], hypothesis_template="{}"),
    ),
    "text-generation": (
        "llama",
        "all-linear",
        dict(max_new_tokens=3, do_sample=False, num_beams=2, num_return_sequences=2),
    ),
}


def rounded(result):
    if isinstance(result, float):
        return pytest.approx(result, abs=1e-5)
    if isinstance(result, dict):
        return {key: rounded(value) for key, value in result.items()}
    return [*map(rounded, result)] if isinstance(result, list) else result


def pipeline_of(task, model):
    return transformers.pipeline(
        task, model, tokenizer=tokenizer(padding_side="left" if "gen" in task else "right"), device="cpu"
    )


def prepared(task, folder, is_inner=False):
    """A pipeline, its pool, and the result that each text should get."""
    family, targets, options = TASKS[task]
    base, results = tiny(family), {}
    folders = {name: save_adapter(base, folder / name, target_modules=targets) for name in "ab"}
    for name in ("a", "b", None):
        model = with_peft(base, folders[name]).merge_and_unload() if name else base
        results[name] = pipeline_of(task, model)(TEXTS, **options)
    assert results["a"] != rounded(results["b"])
    model = copy.deepcopy(base)
    pool = lora_ops.attach(model, 2, 8) if is_inner else None
    pipe = pipeline_of(task, model)
    pool = pool or lora_ops.attach(pipe, 3, 8)
    for name in "ab":
        pool.load(name, folders[name])
    return pipe, pool, rounded([results[name][place] for place, name in enumerate(NAMES)])


@pytest.mark.parametrize("task", TASKS)
def test_each_input_gets_its_adapter_at_any_batch_size(task, tmp_path):
    pipe, pool, expected = prepared(task, tmp_path, is_inner=task != "text-generation")
    with pool.use(NAMES):
        for batch_size in (1, 2, 16):
            assert pipe(TEXTS, batch_size=batch_size, **TASKS[task][2]) == expected
    assert pipe(TEXTS, batch_size=2, adapter_names=NAMES, **TASKS[task][2]) == expected


def test_a_lazy_result_keeps_the_adapters_of_its_block(tmp_path):
    pipe, pool, expected = prepared("text-classification", tmp_path)
    with pool.use(NAMES):
        listed = pipe((text for text in TEXTS), batch_size=2)
        from_dataset = pipe(transformers.pipelines.pt_utils.KeyDataset([[text] for text in TEXTS], 0))
    with pool.use({"a": 1.0}):
        single = pipe((text for text in TEXTS[::3]), batch_size=2)
    assert (list(listed), list(single)) == (expected, expected[::3])
    assert list(from_dataset) == list(from_dataset) == expected


def test_a_lazy_result_keeps_the_base_and_one_from_outside_any_block_follows_its_reader(tmp_path):
    pipe, pool, expected = prepared("text-classification", tmp_path)
    with pool.use(None):
        bare = pipe(text for text in TEXTS[2:3])
    listed, stepwise = (pipe((text for text in TEXTS), batch_size=size) for size in (2, 1))
    with pool.use(NAMES):
        assert (list(bare), list(listed)) == (expected[2:3], expected)
    results = iter(stepwise)
    assert [pool.use(name)(next)(results) for name in NAMES] == expected


def test_a_load_between_batches_changes_none_of_them(tmp_path):
    pipe, pool, expected = prepared("text-classification", tmp_path)
    pipe.model.register_forward_hook(lambda *_: pool.load("a", tmp_path / "b"))
    with pool.use(NAMES):
        assert pipe(TEXTS) == expected


def test_labels_that_a_batch_of_images_would_share_get_each_images_adapter():
    image = pytest.importorskip("PIL.Image")
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.CLIPConfig(
        text_config=dict(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, **sizes),
        vision_config=dict(image_size=8, patch_size=4, **sizes),
    )
    torch.manual_seed(0)
    processor = transformers.CLIPImageProcessorPil(size=8, crop_size=8)
    pipe = transformers.ZeroShotImageClassificationPipeline(
        model=transformers.CLIPModel(config).eval(),
        tokenizer=tokenizer(),
        image_processor=processor,
        device="cpu",
    )
    pool = lora_ops.attach(pipe, 1, 4, ["v_proj"])
    pool.create("a", config=dict(r=4, target_modules=["v_proj"], init_lora_weights=False))
    images, names = [image.new("RGB", (8, 8), "red")] * 2, ["a", None]
    options = dict(candidate_labels=["3", "4"], hypothesis_template="1 {}")
    expected = [pool.use(name)(pipe)(images[0], **options) for name in names]
    assert expected[0] != rounded(expected[1])
    with pool.use(names):
        assert pipe(images, batch_size=2, **options) == rounded(expected)


def test_a_list_of_another_length_is_refused(tmp_path):
    pipe, pool, _ = prepared("text-classification", tmp_path)
    for inputs, count in [(TEXTS[:4], 4), ((text for text in TEXTS), 4), ((text for text in TEXTS[:1]), 1)]:
        with pool.use(["a", "b"]), pytest.raises(ValueError, match=f"2 names, but the pipeline got {count} "):
            list(pipe(inputs, batch_size=2))
