"""Strengths and blends, against the adapter that PEFT concatenates for each."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lora_ops
from tests.pool.choice.test_tokens import close, packed
from tests.pool.models import logits, save_adapter, save_adapters, tiny, tokens, with_peft
from tests.support.back_ends import DEVICES

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:attach left out")

ENTRIES = [{"0": 0.7, "1": -1.3}, "1", {"0": 0.5}, None, {"1": 2, "0": 0}]


def concatenated(base, folders, entry):
    """The adapters are named by their places."""
    if not isinstance(entry, dict):
        return with_peft(base, entry and folders[int(entry)])
    model = with_peft(base, folders[0])
    for name in entry:
        model.load_adapter(folders[int(name)], name, torch_device="cpu")
    model.add_weighted_adapter(list(entry), list(entry.values()), "blend", combination_type="cat")
    model.set_adapter("blend")
    return model.eval()


def serving(base, folders, num_slots=3, device="cpu"):
    model = with_peft(base, None).to(device).requires_grad_(False)
    pool = lora_ops.attach(model, num_slots, 8)
    for name, folder in enumerate(folders):
        pool.load(str(name), folder)
    return model, pool


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "one", "other"),
    [
        ("llama", ["embed_tokens", "q_proj", "lm_head"], ["embed_tokens", "q_proj", "down_proj"]),
        ("gpt2", ["c_attn"], ["c_attn", "c_fc"]),
    ],
)
def test_a_blend_equals_pefts_cat(tmp_path, family, one, other, device):
    base, ids = tiny(family), tokens(len(ENTRIES))
    folders = save_adapters(base, tmp_path, {"target_modules": one}, {"target_modules": other, "r": 7})
    model, pool = serving(base, folders, device=device)
    references = [concatenated(base, folders, entry) for entry in ENTRIES]
    expected = torch.stack([logits(reference, ids) for reference in references])
    with pool.use(ENTRIES):
        close(logits(model, ids.to(device)).cpu(), expected.diagonal().movedim(-1, 0))
    with pool.use(ENTRIES[0]):
        close(logits(model, ids.to(device)).cpu(), expected[0])
    options = dict(max_new_tokens=2, num_beams=2, return_dict_in_generate=True, output_logits=True)
    generated = model.generate(ids.to(device), adapter_names=ENTRIES, **options).logits[-1].cpu()
    for reference, row, found in zip(references, ids, generated.chunk(len(ids)), strict=True):
        close(found, reference.generate(input_ids=row[None], **options).logits[-1])


def test_packed_sequences_and_an_index(model, base, pool, sql, chat):
    (sequences, batch), entries = packed(), [{"sql": 0.5, "chat": 1.5}, None, "chat", {"chat": -1}]
    with pool.use(entries):
        found = model(**batch).logits
    for ids, entry, part in zip(sequences, entries, found[0].split(list(map(len, sequences))), strict=True):
        close(part, model(ids[None], adapter_names=[entry]).logits[0])
    with pool.use(entries, index=(batch["position_ids"] == 0).cumsum(1) - 1):
        close(model(**batch).logits, found)


@pytest.mark.parametrize("num_slots", [3, 8])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_blend_trains_as_one_adapter_of_both_ranks(family, num_slots):
    """PEFT cannot concatenate adapters of experts, so this does it."""
    model, ids, strengths = tiny(family).requires_grad_(False), tokens(2), {"a": 0.6, "b": -1.5}
    ids[0, 1] = model.config.pad_token_id
    pool = lora_ops.attach(model, num_slots, 8)
    for name, rank in {"a": 2, "b": 3, "both": 5}.items():
        pool.create(name, rank, alpha=rank)
    a, b = ([torch.nn.init.normal_(tensor, std=0.2) for tensor in pool.parameters(name)] for name in "ab")
    joined = []
    for (key, whole), *parts in zip(pool.named_parameters("both"), a, b, strict=True):
        if "_B" in key:
            parts = [part * strength for part, strength in zip(parts, strengths.values(), strict=True)]
        joined.append(torch.cat(parts, -1 if "_B" in key or "embedding" in key else -2))
        whole.data.copy_(joined[-1])
    blended, single = (model(ids, adapter_names=[entry, None]).logits for entry in (strengths, "both"))
    close(blended, single)
    through_both = torch.autograd.grad(single.sin().sum(), pool.parameters("both"))
    expected = torch.autograd.grad(joined, a + b, through_both)
    torch.testing.assert_close(
        torch.autograd.grad(blended.sin().sum(), a + b), expected, atol=1e-3, rtol=1e-3
    )


@pytest.fixture(scope="module")
def one_layer():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8)).requires_grad_(False)
    pool, deltas = lora_ops.attach(model, 8, 2), {}
    for name in "abcdefgh":
        pool.create(name, 2, alpha=2)
        a, b = (torch.nn.init.normal_(tensor).detach() for tensor in pool.parameters(name))
        deltas[name] = b @ a
    return model, pool, deltas


NAME = st.sampled_from("abcdefgh")


@given(st.lists(st.none() | NAME | st.dictionaries(NAME, st.floats(-2, 2)), min_size=1, max_size=5))
def test_any_entries_add_their_weighted_deltas(one_layer, entries):
    (model, pool, deltas), x = one_layer, torch.randn(len(entries), 3, 8)
    expected = model(x).detach()
    for row, entry in enumerate(entries):
        for name, strength in ({entry: 1} if isinstance(entry, str) else entry or {}).items():
            expected[row] += strength * x[row] @ deltas[name].T
    with pool.use(entries):
        close(model(x), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [np.float16, np.float32, np.longdouble, np.int8, Fraction])
def test_a_strength_may_be_any_kind_of_number(one_layer, kind):
    (model, _, _), x = one_layer, torch.randn(1, 3, 8)
    found, expected = (model(x, adapter_names=[{"a": strength}]) for strength in (kind(-128), -128.0))
    assert torch.equal(found, expected)


def test_an_adapter_with_dropout_may_be_in_a_blend():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)).requires_grad_(False).eval(), torch.randn(1, 3, 8)
    pool = lora_ops.attach(model, 2, 2)
    pool.create("a", 2, dropout=0.5)
    state = {key: torch.randn_like(value) for key, value in pool.state_dict("a").items()}
    pool.load("a", state, config=pool.config("a"))
    bare, half, whole = (model(x, adapter_names=[entry]) for entry in (None, {"a": 0.5}, "a"))
    close(half, (bare + whole) / 2)
    assert not torch.allclose(model.train()(x, adapter_names=[{"a": 0.5}]), half)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head", "norm"]}, ".*a replaced module at"),
        ({"trainable_token_indices": [3, 9]}, ".*token rows"),
    ],
)
def test_an_adapter_with_more_than_lora_runs_beside_a_blend_and_never_in_one(tmp_path, fields, cause):
    base, ids = tiny("llama", tie_word_embeddings="trainable_token_indices" in fields), tokens(2)
    folders = save_adapters(base, tmp_path, {}, fields)
    (model, pool), entries = serving(base, folders), [{"0": 0.5}, "1"]
    with pytest.raises(ValueError, match=f"'1' has {cause}.*without a dict"), pool.use({"0": 1, "1": 1}):
        pass
    with pool.use(entries):
        with pytest.raises(ValueError, match=f"'0' has {cause}.*an open pool.use"):
            pool.load("0", folders[1])
        for row, found in enumerate(logits(model, ids)):
            close(found, logits(concatenated(base, folders, entries[row]), ids)[row])


def test_the_bias_of_b_follows_the_strengths(tmp_path):
    torch.manual_seed(0)
    base, x = torch.nn.Sequential(torch.nn.Linear(8, 6)), torch.randn(1, 8)
    folders = save_adapters(base, tmp_path, *[dict(target_modules=["0"], lora_bias=True)] * 2)
    (model, pool), deltas = (
        serving(base, folders),
        [with_peft(base, folder)(x) - base(x) for folder in folders],
    )
    with pool.use([{"0": 0.5, "1": -2}, "1", None]):
        close(
            model(x.expand(3, -1)),
            base(x) + torch.cat([0.5 * deltas[0] - 2 * deltas[1], deltas[1], 0 * deltas[0]]),
        )


def test_a_block_keeps_its_strengths_and_follows_a_load(model, base, pool, tmp_path):
    strengths, folder = {"sql": np.float32(0.25)}, save_adapter(base, tmp_path, r=2)
    with pool.use(strengths):
        strengths["sql"] = 3
        pool.load("sql", folder)
        close(logits(model, tokens(2)), logits(concatenated(base, [folder], {"0": 0.25}), tokens(2)))
        with pytest.raises(ValueError, match="cannot unload"):
            pool.unload("sql")


@pytest.mark.parametrize(
    ("entries", "error", "message"),
    [
        *[([{"sql": bad}], ValueError, "of 'sql' must be finite") for bad in (math.nan, -math.inf, 10**400)],
        *[([{"sql": bad}], ValueError, "must be finite") for bad in np.float16([math.inf, -math.inf])],
        ([{"sql": Fraction(10**400, 3)}], ValueError, "must be finite"),
        ([{"chat": 1, "sql": 1e39}], ValueError, "of 'sql' must be finite in float32"),
        *[([{"sql": bad}], TypeError, "of 'sql' must be a number") for bad in ("1", True, torch.ones(()))],
        ([{None: 1.0}], TypeError, "a name in a blend must be a string"),
        ([{"sql": 1, "nope": 0}], ValueError, "no adapter is named 'nope'"),
        ([dict.fromkeys("abcdefghi", 1)], ValueError, "at most 8 adapters, got 9"),
        ([{"sql": bad} for bad in range(4097)], ValueError, "4096 different blends"),
        ([("sql", 0.5)], TypeError, "a string, or a dict of strengths"),
    ],
)
def test_bad_blends(model, pool, entries, error, message):
    with pytest.raises(error, match=message), pool.use(entries):
        pass
    with pytest.raises(error, match=message):
        model(tokens(1), adapter_names=entries)
    pool.detach()
