import copy
import json
import os

import peft
import pytest
import torch
from torch import nn

import lora_ops
from tests.pool.models import CONFIG, logits, save_adapter, tiny, tokens, with_peft

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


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
    model = copy.deepcopy(base)
    pool = lora_ops.attach(model, 2, 4)
    pool.create("a", rank=3, alpha=8, targets=targets)
    for parameter in pool.parameters("a"):
        nn.init.normal_(parameter, std=0.1)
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
