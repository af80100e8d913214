import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import lora_ops
from lora_ops.pool.choice import request, rows
from tests.pool.models import assert_matches_peft, llama, save_adapter, tokens, with_peft


def adds_one_more_input(model):
    """A pool whose adapter "a" adds the input to the output of the 8-wide layer `model[-1]`."""
    pool = lora_ops.attach(model, 1, 8)
    path = f"base_model.model.{len(model) - 1}"
    pool.load("a", {f"{path}.lora_{matrix}.weight": torch.eye(8) for matrix in "AB"}, config={})
    return pool


def test_each_sequence_gets_its_adapter(model, base, pool, sql, chat):
    with pool.use(["sql", None, "chat", "sql"]):
        assert_matches_peft(model, base, [sql, None, chat, sql])


def test_one_name_fits_any_batch(model, base, pool, chat):
    with pool.use("chat"):
        assert_matches_peft(model, base, [chat])
        assert_matches_peft(model, base, [chat] * 3)


def test_nesting_and_exceptions_restore(model, base, pool, sql, chat):
    assert_matches_peft(model, base, [None] * 2)
    with pool.use(["sql", "chat"]):
        with pool.use(None):
            assert_matches_peft(model, base, [None] * 3)
        with pytest.raises(ValueError, match="batch of 2"), pool.use(["chat"] * 3):
            model(tokens(2))
        with pytest.raises(RuntimeError), pool.use("sql"):
            model(tokens(2), position_ids=torch.arange(9)[None])
        assert_matches_peft(model, base, [sql, chat])
    assert_matches_peft(model, base, [None] * 2)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_generate_gives_pefts_tokens(model, base, pool, sql, chat, options):
    ids, mask = tokens(3), torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [0, 1, 1, 1, 1]])
    options = {"attention_mask": mask, "max_new_tokens": 4, "pad_token_id": 0, **options}
    with pool.use(["sql", None, "chat"]):
        result = model.generate(ids, **options)
    for row, folder in enumerate([sql, None, chat]):
        assert torch.equal(result[row], with_peft(base, folder).generate(input_ids=ids, **options)[row])


def test_a_batch_that_does_not_fit_the_names_is_refused(model, pool):
    with pool.use(["sql", "chat"]):
        for sequences in (1, 3, 4):
            with pytest.raises(ValueError, match=f"2 names, but .* a batch of {sequences}"):
                model(tokens(sequences))
        # As many sequences as two beams of two prompts, but they are four prompts.
        with pytest.raises(ValueError, match="for each prompt"):
            model.generate(tokens(4), max_new_tokens=2)
        model.generate(tokens(2), num_beams=2, max_new_tokens=2)
        with pytest.raises(ValueError, match="a batch of 4"):
            model(tokens(4))


def test_flattened_tokens_are_refused_unless_all_share_an_adapter():
    model, x = nn.Sequential(nn.Flatten(0, 1), nn.Linear(8, 8)), torch.randn(2, 3, 8)
    plain = model(x)
    pool = adds_one_more_input(model)
    for names in (["a", None], ["a", None] * 3):
        with pytest.raises(ValueError, match="1 got rows without a dimension"), pool.use(names):
            model(x)
    with pool.use("a"):
        torch.testing.assert_close(model(x), plain + x.flatten(0, 1))


@pytest.mark.parametrize("shape", [(2, 8), (2, 3, 4, 8), (2, 0, 8)])
def test_the_first_dimension_counts_sequences(shape):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(shape)
    plain = model(x)
    with adds_one_more_input(model).use([None, "a"]):
        torch.testing.assert_close(model(x), torch.stack([plain[0], plain[1] + x[1]]))


@pytest.mark.parametrize("shape", [(8,), (0, 8), (request.MAX_SEQUENCES + 1, 8)])
def test_one_name_fits_any_shape(shape):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(shape)
    plain = model(x)
    with adds_one_more_input(model).use("a"):
        torch.testing.assert_close(model(x), plain + x)


def test_a_part_of_the_model_can_be_called_alone(model, base, pool, sql, chat):
    ids = tokens(2)
    for names in (["sql", "chat"], ["chat", None]):
        with pool.use(names):
            torch.testing.assert_close(model.lm_head(model.model(ids)[0]), model(ids).logits)


def test_routing_is_built_once_per_pass_and_row_count(model, base, pool, monkeypatch, tmp_path):
    pool.load("head", save_adapter(base, tmp_path, target_modules=["lm_head", "embed_tokens"]))
    built = []

    def route(slots, *others):
        built.append(len(slots))
        return lora_ops.route(slots, *others)

    monkeypatch.setattr(rows, "route", route)
    with pool.use(["sql", None]):
        model(tokens(2, 5), logits_to_keep=1)
        model(tokens(2, 5))
        model.model(tokens(2, 3))
    assert built == [10, 2, 10, 6]


def test_a_layer_that_no_adapter_uses_keeps_its_own_forward(model, base, pool):
    def products():
        with torch.profiler.profile() as profile, pool.use("sql"):
            model(tokens(2))
        return sum(event.name == "lora::linear" and not event.cpu_parent for event in profile.events())

    with torch.no_grad():
        assert products() == 14
        pool.unload("chat")
        assert products() == 4
        pool.unload("sql")
        assert torch.equal(model(tokens(2)).logits, base(tokens(2)).logits)


def test_rows_that_cannot_be_told_apart_matter_only_to_an_adapter_on_their_layer():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Flatten(0, 1), nn.Linear(8, 8)), torch.randn(2, 3, 8)
    expected = model[1:](model[0](x) + x * torch.tensor([0, 1]).view(2, 1, 1))
    pool = lora_ops.attach(model, 1, 8)
    pool.load("a", {f"base_model.model.0.lora_{matrix}.weight": torch.eye(8) for matrix in "AB"}, config={})
    with torch.no_grad(), pool.use([None, "a"]):
        torch.testing.assert_close(model(x), expected)
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), expected)


def test_inference_mode_can_come_and_go(model, base, sql, chat):
    with torch.inference_mode():
        pool = lora_ops.attach(model, 2, 8)
        pool.load("sql", sql)
        with pool.use(["sql", None]):
            inside = model(tokens(2)).logits
    pool.load("chat", chat)
    with pool.use(["sql", None]):
        assert torch.equal(model(tokens(2)).logits, inside)
    with pool.use(["chat", "sql"]):
        assert_matches_peft(model, base, [chat, sql])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(base, chat, dtype):
    model, ids = llama().to(dtype), tokens(1)
    pool = lora_ops.attach(model, 1, 8)
    pool.load("chat", chat)
    with torch.no_grad():
        exact = with_peft(base, chat)(ids).logits
        with torch.autocast("cpu", torch.bfloat16), pool.use("chat"):
            ours, theirs = model(ids).logits, with_peft(llama().to(dtype), chat)(ids).logits
    assert ours.dtype == theirs.dtype
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()


def test_what_is_in_use_cannot_be_taken_away(pool):
    with pool.use(["sql", None]), pool.use("chat"):
        for name in ("sql", "chat"):
            with pytest.raises(ValueError, match=f"cannot unload '{name}'"):
                pool.unload(name)
        with pytest.raises(ValueError, match="cannot detach"):
            pool.detach()


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ("nope", ValueError, r"no adapter is named 'nope'; the pool has \['sql', 'chat'\]"),
        (["sql", "nope"], ValueError, "'nope'"),
        ([], ValueError, "1 to 65536 entries"),
        ([["sql", "chat"]], TypeError, "must be a string"),
        ({"sql"}, TypeError, "names must be"),
    ],
)
def test_bad_names(model, base, pool, names, error, message):
    with pytest.raises(error, match=message), pool.use(names):
        pass
    assert_matches_peft(model, base, [None])


@pytest.mark.gpu
def test_use_does_not_synchronise_even_to_page_in(model, sql):
    pool = lora_ops.attach(model.cuda(), 1, 4)
    pool.load("other", sql)
    pool.load("sql", sql)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pool.use(["sql", None]), pool.use("sql"), pool.use({"sql": 0.5}):
            pass
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert pool._adapted.selection.scheduler.shared.tensor[:3].tolist() == [1, 1, request.NO_ADAPTER]


def test_a_name_for_each_beam_is_refused(model, pool):
    with pool.use(["sql", "chat"]), pytest.raises(ValueError, match="2 names, but generate got a batch of 1"):
        model.generate(tokens(1), num_beams=2, max_new_tokens=2)


def test_a_streamers_thread_keeps_its_adapter_after_the_open_block(model, base, pool, sql):
    has_begun, has_left = threading.Event(), threading.Event()

    def pause(_, scores):
        has_begun.set()
        has_left.wait(60)
        return scores

    with ThreadPoolExecutor(1) as thread:
        with pool.use("sql"):
            text = thread.submit(
                pool.use("sql")(model.generate), tokens(1), max_new_tokens=3, logits_processor=[pause]
            )
            has_begun.wait(60)
        has_left.set()
    assert torch.equal(text.result(), with_peft(base, sql).generate(input_ids=tokens(1), max_new_tokens=3))
    assert_matches_peft(model, base, [None])
