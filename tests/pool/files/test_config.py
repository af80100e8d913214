import dataclasses
import re
import time

import peft
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.utils.other import get_pattern_key

from lora_ops.pool.peft.config import parse

PROJECTIONS = ("self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.down_proj")
PATHS = [f"model.layers.{layer}.{name}" for layer in range(750) for name in PROJECTIONS]
PEFT_FIELDS = [field.name for field in dataclasses.fields(peft.LoraConfig)]


def test_peft_defaults_are_ours():
    full, empty = parse(peft.LoraConfig().to_dict(), "full"), parse({}, "empty")
    for config in (full, empty):
        assert (config.rank.at("q"), config.scaling("q")) == (8, 1)
        assert (config.use_dora, config.lora_bias, config.token_indices) == (False, False, {})
    assert full.peft_version[:2] == tuple(map(int, peft.__version__.split(".")[:2]))
    assert empty.peft_version is None


@pytest.mark.parametrize(
    ("text", "version"), [("0.18.1", (0, 18, 1)), ("0.19.0.dev0@1f2e", (0, 19, 0)), ("?", None), (18, None)]
)
def test_versions(text, version):
    assert parse({"peft_version": text}, "file").peft_version == version


@pytest.mark.parametrize(
    "fields",
    [
        {"alora_invocation_tokens": [0]},
        {"layer_replication": [[0, 2]]},
        {"trainable_token_indices": {"embed_tokens": [-1]}},
        {"trainable_token_indices": [0.5]},
        {"target_modules": "("},
        {"exclude_modules": [1]},
        {"layers_to_transform": "1"},
        {"layers_pattern": ["("]},
        {"use_qalora": True},
        {"megatron_config": {"tensor_model_parallel_size": 2}},
        *({field: {}} for field in ("use_bdlora", "arrow_config", "kasa_config", "monteclora_config")),
        *({"init_lora_weights": init} for init in ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")),
        {"use_dora": True, "lora_bias": True},
        {"use_dora": "yes"},
        {"modules_to_save": "lm_head"},
        {"r": 10**400},
        {"rank_pattern": {3: 4}},
        *({"rank_pattern": {key: 4}} for key in ("a)(b", "[a", "*a", "a{e<=1}", "[[:alpha:]]", "(?R)")),
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_refusals_name_the_field(fields):
    with pytest.raises(ValueError, match=f"^file: {next(iter(fields))}"):
        parse(fields, "file")


TEXT = st.text("a.(1[\\{é\0", max_size=4)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)


@given(JSON)
def test_any_value_in_any_field_parses_or_is_named(value):
    for field in PEFT_FIELDS:
        try:
            outcome = parse({field: value}, "file").scaling(PATHS[0])
        except ValueError as error:
            outcome = str(error)
        assert outcome.startswith(f"file: {field}") if isinstance(outcome, str) else abs(outcome) < 1e38


PIECES = ("a", "b", "1", "_", ".", ".", r"\.", ".*", r"\d+", "(a|1)", "[ab]", "|", "a{1,2}", "(?!b)", "b?")
KEYS = st.builds(
    lambda start, pieces, end: start + "".join(pieces) + end,
    st.sampled_from(["", "", "^", ".*", "^.*"]),
    st.lists(st.sampled_from(PIECES[:7]) | st.sampled_from(PIECES), max_size=3),
    st.sampled_from(["", "$"]),
)


@settings(max_examples=max(60, settings().max_examples))
@given(st.lists(KEYS, max_size=5, unique=True))
def test_the_same_key_wins_as_in_peft(keys):
    ranks = {key: index + 9 for index, key in enumerate(keys)}
    config = parse({"rank_pattern": ranks}, "file")
    tails = ("a", "b", "1", "aa", "ab", "a1", "a_", "a.b", "a_b", "1.a", "11", "a.1.b")
    for path in (start + tail for start in ("", "b", "b.") for tail in tails):
        key = get_pattern_key(keys, path)
        assert config.rank.at(path) == ranks.get(key, 8), path


@pytest.mark.parametrize("spell", [str, re.escape, "^{}$".format, lambda path: f".*{path[6:]}"])
def test_a_key_for_each_of_thousands_of_layers(spell):
    ranks = {spell(path): index + 1 for index, path in enumerate(PATHS)}
    started = time.thread_time()
    config = parse({"rank_pattern": ranks}, "file")
    assert [config.rank.at(path) for path in PATHS] == list(ranks.values())
    assert time.thread_time() - started < 2


def test_an_expression_for_each_block():
    config = parse({"rank_pattern": {rf"layers\.{n}\..*_(proj|gate)": n + 1 for n in range(100)}}, "file")
    assert [config.rank.at(path) for path in PATHS[:400:4]] == list(range(1, 101))


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param(lambda: [r"(.|..|.*)*(?<=\d)(?<!\d)"], id="backtracking"),
        pytest.param(lambda: [rf".*.*.*[A-Z]{n}" for n in range(500)], id="each a little slow"),
        pytest.param(lambda: map(str, range(200_000)), id="many keys"),
        pytest.param(lambda: map("(a|{})".format, range(40_000)), id="many expressions"),
        pytest.param(lambda: ["a{999999999}"], id="repeat"),
        pytest.param(lambda: ["((a{999}){999}){999}"], id="nested repeats"),
        pytest.param(lambda: ["(" * 15 + "abcd" + ")+" * 15], id="doubling"),
        pytest.param(lambda: ["(" * 5000 + ")" * 5000], id="deep"),
        pytest.param(lambda: ["a" * 5_000_000], id="long"),
    ],
)
def test_absurd_patterns_are_refused_quickly(keys):
    fields = {"alpha_pattern": dict.fromkeys(keys(), 2)}
    started = time.thread_time()
    with pytest.raises(ValueError, match="alpha_pattern") as raised:
        list(map(parse(fields, "file").scaling, PATHS))
    assert time.thread_time() - started < 3
    assert len(str(raised.value)) < 300
