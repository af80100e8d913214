import copy
import json
import os
from collections import OrderedDict

import peft
import pytest
import torch
import transformers
from torch import nn

import lora_ops
from tests.pool.models import CONFIG, edit_config, logits, save_adapter, tiny, tokens, with_peft

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def new_adapter(base, targets=None):
    model = copy.deepcopy(base)
    pool = lora_ops.attach(model, 2, 4)
    pool.create("a", rank=3, alpha=8, targets=targets)
    for parameter in pool.parameters("a"):
        nn.init.normal_(parameter, std=0.1)
    return model, pool


def assert_peft_and_the_pool_load_it(base, model, pool, folder):
    ids = tokens(2)
    pool.save("a", folder)
    pool.load("again", folder)
    expected = logits(with_peft(base, folder), ids)
    assert (expected - logits(base, ids)).abs().max() > 3e-3
    with pool.use(["a", "again"]):
        torch.testing.assert_close(logits(model, ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, None) for family in ("bert", "gemma", "gpt2", "gpt_oss", "mixtral", "qwen3_moe", "t5")),
        ("qwen3_moe", ["experts"]),
        ("mixtral", r".*1\.mlp\.gate"),
    ],
)
def test_a_new_adapter(family, targets, tmp_path):
    base = tiny(family)
    model, pool = new_adapter(base, targets)
    assert_peft_and_the_pool_load_it(base, model, pool, tmp_path / "new" / "folder")
    config = json.loads((tmp_path / "new" / "folder" / CONFIG).read_text())
    assert (config["r"], config["lora_alpha"], config["alpha_pattern"]) == (3, 8, {})


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"layers.1.self_attn.q_proj": 2}}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj"]}),
    ],
)
def test_a_loaded_adapter(family, fields, tmp_path):
    base = tiny(family)
    model = copy.deepcopy(base)
    pool = lora_ops.attach(model, 2, 4)
    pool.load("a", save_adapter(base, tmp_path, **fields))
    assert_peft_and_the_pool_load_it(base, model, pool, tmp_path)


@pytest.mark.parametrize("targets", [None, r".*(encoder\.embed_positions|q_proj)"])
def test_whisper(targets, tmp_path, recwarn):
    """PEFT's wrapper hides the `num_embeddings` that the encoder reads of its positions."""
    sizes = dict(layers=1, attention_heads=2, ffn_dim=16)
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict(
            d_model=16, vocab_size=96, pad_token_id=0, num_mel_bins=4, max_source_positions=4, init_std=0.2
        ),
    )
    base = transformers.WhisperForConditionalGeneration(config).eval()
    model, pool = new_adapter(base, targets)
    pool.save("a", tmp_path)
    assert any("whole weight is saved" in str(warning.message) for warning in recwarn) == bool(targets)
    inputs = dict(input_features=torch.randn(2, 4, 8), decoder_input_ids=tokens(2))
    with torch.no_grad(), pool.use("a"):
        expected = with_peft(base, tmp_path)(**inputs).logits
        torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-4, rtol=0)


def test_a_new_adapter_leaves_out_mambas_out_proj(tmp_path):
    config = transformers.MambaConfig(vocab_size=96, hidden_size=16, state_size=4, num_hidden_layers=1)
    base = transformers.MambaForCausalLM(config).eval()
    assert_peft_and_the_pool_load_it(base, *new_adapter(base), tmp_path)


def test_dora_on_a_router_is_not_saved(tmp_path):
    pool, path = lora_ops.attach(tiny("qwen3_moe"), 1, 4), "model.layers.0.mlp.gate"
    shapes = {"lora_A.weight": (2, 32), "lora_B.weight": (4, 2), "lora_magnitude_vector": (4,)}
    pool.load(
        "a", {f"{path}.{part}": torch.ones(shape) for part, shape in shapes.items()}, dict(r=2, use_dora=True)
    )
    with pytest.raises(ValueError, match=f"PEFT cannot run use_dora .* on {path}"):
        pool.save("a", tmp_path)


def test_a_target_that_is_the_tail_of_another_path(tmp_path):
    block = nn.Sequential(OrderedDict(output=nn.LayerNorm(4)))
    base = nn.Sequential(OrderedDict(block=block, output=nn.Linear(4, 4)))
    (model, pool), x = new_adapter(base), torch.randn(2, 4)
    pool.save("a", tmp_path)
    with pool.use("a"):
        torch.testing.assert_close(model(x), with_peft(base, tmp_path)(x))


@pytest.mark.parametrize(("family", "saved"), [("llama", 0.1), ("qwen3_moe", 0)])
def test_dropout_is_kept_where_peft_allows_it(family, saved, tmp_path):
    base = tiny(family)
    model, pool = new_adapter(base)
    pool.save("a", tmp_path)
    pool.unload("a")
    edit_config(tmp_path, lora_dropout=0.1)
    pool.load("a", tmp_path)
    assert_peft_and_the_pool_load_it(base, model, pool, tmp_path)
    assert json.loads((tmp_path / CONFIG).read_text())["lora_dropout"] == saved


@pytest.mark.parametrize("failing", range(3))
def test_a_failed_save_leaves_the_folder_as_it_was(pool, tmp_path, monkeypatch, failing):
    pool.save("sql", tmp_path)
    (tmp_path / "optimizer.pt").write_bytes(b"state")
    before, replace, calls = contents(tmp_path), os.replace, iter(range(100))

    def flaky(*paths):
        if next(calls) == failing:
            raise OSError("no space left")
        replace(*paths)

    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(OSError, match="no space"):
        pool.save("chat", tmp_path)
    assert contents(tmp_path) == before
    pool.save("chat", tmp_path)
    assert {name for name, content in contents(tmp_path).items() if content == before[name]} == {
        "optimizer.pt"
    }


def test_a_diverged_adapter_or_a_file_is_refused(pool, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a file"):
        pool.save("sql", tmp_path / "file")
    with pytest.raises(ValueError, match="empty string"):
        pool.save("sql", "")
    nn.init.constant_(pool.parameters("sql")[0], torch.nan)
    with pytest.raises(ValueError, match=r"q_proj\.lora_A\.weight has values that are not finite"):
        pool.save("sql", tmp_path / "new")
    assert list(contents(tmp_path)) == ["file"]


def test_pefts_auto_class_loads_it(base, tmp_path):
    base.save_pretrained(tmp_path / "base")
    model = type(base).from_pretrained(tmp_path / "base")
    pool = lora_ops.attach(model, 1, 4)
    pool.create("a", 4, targets=["v_proj"])
    nn.init.normal_(pool.parameters("a")[1])
    pool.save("a", tmp_path / "a")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "a")
    with pool.use("a"):
        torch.testing.assert_close(logits(theirs, tokens(2)), logits(model, tokens(2)), atol=1e-4, rtol=0)
