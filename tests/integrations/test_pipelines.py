"""transformers' `pipeline`, against the same pipeline around PEFT's merged model."""

import copy

import pytest
import transformers

import lora_ops
from tests.integrations.words import tokenizer
from tests.pool.models import save_adapter, tiny, with_peft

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
    pool = pool or lora_ops.attach(pipe, 2, 8)
    for name in "ab":
        pool.load(name, folders[name])
    return pipe, pool, rounded([results[name][place] for place, name in enumerate(NAMES)])


@pytest.mark.parametrize("task", TASKS)
def test_each_input_gets_its_adapter_at_any_batch_size(task, tmp_path):
    pipe, pool, expected = prepared(task, tmp_path, is_inner=task != "text-generation")
    with pool.use(NAMES):
        for batch_size in (1, 2, 16):
            assert pipe(TEXTS, batch_size=batch_size, **TASKS[task][2]) == expected


def test_a_lazy_result_keeps_the_adapters_of_its_block(tmp_path):
    pipe, pool, expected = prepared("text-classification", tmp_path)
    with pool.use(NAMES):
        listed = pipe((text for text in TEXTS), batch_size=2)
        from_dataset = pipe(transformers.pipelines.pt_utils.KeyDataset([[text] for text in TEXTS], 0))
    with pool.use({"a": 1.0}):
        single = pipe((text for text in TEXTS[::3]), batch_size=2)
    assert (list(listed), list(single)) == (expected, expected[::3])
    assert list(from_dataset) == list(from_dataset) == expected


def test_a_list_of_another_length_is_refused(tmp_path):
    pipe, pool, _ = prepared("text-classification", tmp_path)
    for inputs, count in [(TEXTS[:4], 4), ((text for text in TEXTS), 4), ((text for text in TEXTS[:1]), 1)]:
        with pool.use(["a", "b"]), pytest.raises(ValueError, match=f"2 names, but the pipeline got {count} "):
            list(pipe(inputs, batch_size=2))
