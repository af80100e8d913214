"""Each kind of tensor that PEFT saves for a dense model, mixed in one batch."""

import shutil

import pytest
import torch

from tests.pool.models import (
    WEIGHTS,
    assert_matches_peft,
    assert_mix_matches_peft,
    edit_config,
    logits,
    pooled,
    read_tensors,
    save_adapter,
    save_adapters,
    tiny,
    tokens,
    with_peft,
    write_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

EMBEDDING, HEAD = "embed_tokens", "lm_head"
BIASED = dict(attention_bias=True, mlp_bias=True)
TIED = dict(tie_word_embeddings=True)
ID = int(tokens(2)[1, 1])


def on(*targets, **fields):
    return dict(target_modules=list(targets), **fields)


CASES = {
    "embeddings": (
        "llama",
        {},
        [on(EMBEDDING), on(EMBEDDING, HEAD, "q_proj", r=7, use_rslora=True), on(HEAD)],
    ),
    "tied embeddings": (
        "llama",
        TIED,
        [on(EMBEDDING), on(EMBEDDING, HEAD), on(EMBEDDING, ensure_weight_tying=True)],
    ),
    "scaled embeddings": (
        "gemma",
        {},
        [
            on(EMBEDDING, HEAD),
            on(EMBEDDING, "up_proj", use_dora=True),
            dict(modules_to_save=[EMBEDDING, "norm"]),
        ],
    ),
    "lora_bias": (
        "llama",
        dict(attention_bias=True),
        [on("v_proj", "up_proj", HEAD, lora_bias=True, alpha_pattern={"up_proj": 3}), on("v_proj")],
    ),
    "DoRA": (
        "llama",
        BIASED,
        [
            dict(target_modules="all-linear", use_dora=True),
            on("v_proj", "up_proj", use_dora=True, use_rslora=True, rank_pattern={"v_proj": 7}),
            on(EMBEDDING, HEAD, use_dora=True),
            on("v_proj", use_dora=True, bias="all"),
            on("v_proj"),
        ],
    ),
    "biases": (
        "llama",
        BIASED,
        [dict(bias="all"), dict(bias="lora_only"), dict(bias="lora_only", lora_bias=True), {}],
    ),
    "replaced modules": (
        "llama",
        BIASED,
        [
            dict(modules_to_save=[HEAD]),
            dict(modules_to_save=["norm", EMBEDDING]),
            dict(modules_to_save=["layers.1.mlp"]),
            on(EMBEDDING, HEAD, "up_proj"),
        ],
    ),
    "replaced tied modules": (
        "llama",
        TIED,
        [
            dict(modules_to_save=[HEAD]),
            dict(modules_to_save=[EMBEDDING]),
            dict(modules_to_save=[EMBEDDING, HEAD]),
            dict(modules_to_save=[EMBEDDING], ensure_weight_tying=True),
            dict(modules_to_save=[HEAD], save_embedding_layers=True),
        ],
    ),
    **{
        f"token rows, {kind}": (
            "llama",
            tying,
            [
                dict(trainable_token_indices=[ID, 0, 9]),
                dict(trainable_token_indices={EMBEDDING: [ID], HEAD: [ID]}, use_dora=True),
                dict(trainable_token_indices={EMBEDDING: [ID], HEAD: [0, 7]}),
                dict(trainable_token_indices={HEAD: [4]}),
                on(HEAD, trainable_token_indices=[ID, ID]),
                dict(trainable_token_indices=[ID], save_embedding_layers=True),
            ],
        )
        for kind, tying in {"untied": {}, "tied": TIED}.items()
    },
    "scaled token rows": ("gemma", {}, [dict(trainable_token_indices=list(range(0, 96, 2)))]),
    "more token rows than a slot holds": (
        "llama",
        dict(TIED, vocab_size=300),
        [dict(trainable_token_indices=list(range(290)))],
    ),
    "token rows and a head with a bias": ("bert_mlm", {}, [on("value", trainable_token_indices=[ID, 0])]),
    "Conv1D": (
        "gpt2",
        {},
        [
            on("c_attn", "c_proj", "c_fc", fan_in_fan_out=True),
            on("c_attn", "c_proj", use_dora=True),
            on("c_proj", lora_bias=True, bias="all"),
            on("wte", "wpe", HEAD),
            on("c_fc", modules_to_save=["wpe", "ln_f", "attn.c_proj"]),
        ],
    ),
    "targeted parameters": (
        "gpt2",
        {},
        [on(target_parameters=[f"{path}.weight"]) for path in ("attn.c_proj", "c_attn", "wte", HEAD)],
    ),
    "VeLoRA": ("llama", {}, [dict(velora_config=dict(num_groups=2), lora_dropout=0.5)]),
    "BERT": (
        "bert",
        {},
        [
            on("query", "value", task_type="SEQ_CLS"),
            on("dense", task_type="SEQ_CLS", use_dora=True, bias="all"),
            on("word_embeddings", "position_embeddings", "token_type_embeddings", "classifier"),
            on("value", modules_to_save=["pooler", "LayerNorm"]),
        ],
    ),
    "BERT's tied head": (
        "bert_mlm",
        {},
        [
            on("value", bias="all"),
            on("decoder", "word_embeddings", bias="lora_only"),
            on("value", bias="all", modules_to_save=["decoder"]),
        ],
    ),
    "RoBERTa": (
        "roberta",
        {},
        [
            on("query", "value", task_type="SEQ_CLS"),
            on("value", task_type="SEQ_CLS", bias="all"),
            on("dense", "out_proj", "position_embeddings"),
        ],
    ),
    "OPT": (
        "opt",
        {},
        [
            dict(target_modules="all-linear"),
            on("fc1", EMBEDDING, use_dora=True),
            dict(bias="all"),
            dict(modules_to_save=["final_layer_norm", "fc2"]),
        ],
    ),
    "T5": (
        "t5",
        {},
        [
            dict(target_modules="all-linear", task_type="SEQ_2_SEQ_LM"),
            on("q", "v", "wo", use_dora=True),
            on(EMBEDDING, HEAD),
            on("v", modules_to_save=["layer_norm", HEAD]),
        ],
    ),
}


def assert_loads_and_saves(base, folders):
    """The pool agrees with PEFT on its files, and on what the pool saves of them."""
    assert_mix_matches_peft(base, folders)
    model, pool = pooled(base, folders)
    ids = tokens(2)
    for folder in folders:
        pool.save(str(folder), folder / "saved")
        pool.load("again", folder / "saved")
        with pool.use(str(folder)):
            expected = logits(model, ids)
        with pool.use("again"):
            torch.testing.assert_close(logits(model, ids), expected, atol=1e-4, rtol=0)
        theirs = with_peft(base, folder / "saved")
        torch.testing.assert_close(logits(theirs, ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_matches_peft(tmp_path, case):
    family, fields, adapters = CASES[case]
    base = tiny(family, **fields)
    assert_loads_and_saves(base, save_adapters(base, tmp_path, *adapters))


@pytest.mark.parametrize("tied", [False, True])
def test_saved_base_weights_that_differ(tmp_path, tied):
    base, other = (tiny("llama", tie_word_embeddings=tied) for _ in range(2))
    for module in (other.model.embed_tokens, other.lm_head):
        module.weight.data += 0.05 * torch.randn_like(module.weight)
    folders = save_adapters(
        other, tmp_path, on(EMBEDDING, HEAD, use_dora=True), on(HEAD), on(EMBEDDING, modules_to_save=[HEAD])
    )
    assert all(any("base_layer.weight" in key for key in read_tensors(folder)) for folder in folders)
    assert_loads_and_saves(base, [*folders, save_adapter(base, tmp_path / "equal", **on(EMBEDDING, HEAD))])


@pytest.mark.parametrize("dropped", [EMBEDDING, HEAD])
def test_tied_tensors_that_the_file_holds_once(tmp_path, dropped):
    base, tying = tiny("llama", **TIED), dict(ensure_weight_tying=True)
    saved = dict(modules_to_save=[EMBEDDING], **tying)
    whole = save_adapters(base, tmp_path / "whole", on(EMBEDDING, **tying), saved, saved)
    folders = [shutil.copytree(folder, tmp_path / folder.name) for folder in whole]
    edit_config(folders[2], modules_to_save=[EMBEDDING, HEAD], ensure_weight_tying=False)
    for folder in folders:
        write_tensors(folder, {key: t for key, t in read_tensors(folder).items() if dropped not in key})
    assert_mix_matches_peft(base, folders, references=whole)


def test_an_embedding_adapter_has_the_same_bits_in_either_grad_mode(tmp_path):
    base = tiny("llama").bfloat16()
    model, pool = pooled(base, [save_adapter(base, tmp_path, **on(EMBEDDING))])
    with pool.use(str(tmp_path)):
        assert torch.equal(model(tokens(2)).logits, logits(model, tokens(2)))


def test_token_rows_compile_as_one_graph(tmp_path):
    base = tiny("llama", **TIED, num_hidden_layers=1)
    model, pool = pooled(base, [save_adapter(base, tmp_path, trainable_token_indices=[ID, 0])])
    model.compile(backend="aot_eager", fullgraph=True)
    with pool.use([None, str(tmp_path)]):
        assert_matches_peft(model, base, [None, tmp_path])


def test_token_rows_that_do_not_fit(tmp_path):
    save_adapter(tiny("llama", vocab_size=99), tmp_path, trainable_token_indices=[98])
    with pytest.raises(ValueError, match=r"token 98, but the model has 96 tokens.*resize_token_embeddings"):
        pooled(tiny("llama"), [tmp_path])
    edit_config(tmp_path, trainable_token_indices=[1, 2])
    with pytest.raises(ValueError, match=r"must be \[2, 32\] for .* 2 trainable_token_indices"):
        pooled(tiny("llama"), [tmp_path])


def test_an_untied_models_embeddings_do_not_fit_a_tied_one(tmp_path):
    save_adapter(tiny("llama"), tmp_path, **on(EMBEDDING, HEAD))
    with pytest.raises(ValueError, match=f"{WEIGHTS}: .*lm_head.* and .*embed_tokens.* are one tensor"):
        pooled(tiny("llama", **TIED), [tmp_path])


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("opt", on("embed_positions"), f"{WEIGHTS}: .*embed_positions.* not adapted"),
        ("t5", on("relative_attention_bias"), f"{WEIGHTS}: .*relative_attention_bias.* not adapted"),
    ],
    ids=lambda value: value[:7] if isinstance(value, str) else "",
)
def test_what_the_pool_cannot_match_is_refused(tmp_path, family, fields, message):
    base = tiny(family)
    with pytest.raises(ValueError, match=message):
        pooled(base, [save_adapter(base, tmp_path, **fields)])


def test_a_saved_module_that_the_file_lacks_is_refused(tmp_path):
    edit_config(save_adapter(tiny("llama"), tmp_path), modules_to_save=["score", HEAD])
    with pytest.raises(ValueError, match="modules_to_save has lm_head, but no tensor is for that module"):
        pooled(tiny("llama"), [tmp_path])


def test_nothing_of_an_adapter_survives_its_replacement(tmp_path):
    base, ids = tiny("llama", **BIASED), tokens(1)
    folders = save_adapters(
        base,
        tmp_path,
        on(EMBEDDING, "v_proj", use_dora=True, bias="all", modules_to_save=["norm", HEAD]),
        on("v_proj", lora_bias=True, modules_to_save=[EMBEDDING]),
        on("v_proj", HEAD),
    )
    model, pool = pooled(base, folders[:1])
    for folder in folders[1:]:
        pool.load(str(folders[0]), folder)
        with pool.use(str(folders[0])):
            torch.testing.assert_close(
                logits(model, ids), logits(with_peft(base, folder), ids), atol=1e-4, rtol=0
            )


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    """A pool with an adapter that has most kinds of tensor."""
    base = tiny("llama", **BIASED)
    fields = on(EMBEDDING, "v_proj", use_dora=True, bias="lora_only", modules_to_save=[HEAD, "model.norm"])
    folder = save_adapter(base, tmp_path_factory.mktemp("serving"), **fields)
    return folder, *pooled(base, [folder]), logits(with_peft(base, folder), tokens(1))


V = "model.layers.1.self_attn.v_proj"


@pytest.mark.parametrize(
    ("key", "tensor", "cause"),
    [
        (f"{V}.lora_magnitude_vector", None, "missing"),
        (f"{V}.lora_magnitude_vector", torch.ones(17), "17"),
        (f"{V}.lora_magnitude_vector", torch.full((16,), torch.inf), "not finite"),
        (f"{V}.base_layer.bias", torch.ones(17), "17"),
        (f"{V}.base_layer.bias", torch.full((16,), torch.nan), "not finite"),
        (f"{V}.lora_B.bias", torch.ones(16), "does not switch it on"),
        (f"{V}.lora_embedding_A", torch.ones(4, 32), ""),
        ("model.embed_tokens.lora_embedding_B", None, "missing"),
        ("model.embed_tokens.lora_embedding_A", torch.ones(4, 97), "97"),
        ("model.embed_tokens.token_adapter.trainable_tokens_delta", torch.ones(1, 32), "matches nothing"),
        ("lm_head.weight", torch.ones(97, 32), "resized vocabulary"),
        ("lm_head.bias", torch.ones(96), "matches nothing"),
        ("model.norm.weight", torch.full((32,), torch.nan), "not finite"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_bad_tensors(serving, tmp_path, key, tensor, cause):
    folder, model, pool, expected = serving
    edited = shutil.copytree(folder, tmp_path / "edited")
    halved = {key: t / 2 for key, t in read_tensors(folder).items()}
    write_tensors(edited, {**halved, f"base_model.model.{key}": tensor})
    with pytest.raises(ValueError, match=f"{WEIGHTS}: .*{key}.*{cause}"):
        pool.load(str(folder), edited)
    with pool.use(str(folder)):
        torch.testing.assert_close(logits(model, tokens(1)), expected, atol=1e-4, rtol=0)
