import copy

import bitsandbytes
import pytest
import torch
from torch import nn

import lora_ops
from tests.pool.models import logits, pooled, save_adapter, tiny, tokens, with_peft

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("family", "sizes", "fields"),
    [
        ("llama", {}, {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "use_dora": True}),
        ("llama", {}, {"modules_to_save": ["norm", "lm_head"], "trainable_token_indices": [*range(40)]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"trainable_token_indices": [*range(40)]}),
        ("gemma", {"tie_word_embeddings": False}, {"target_modules": ["embed_tokens"]}),
        ("gpt2", {}, {"target_modules": ["c_attn", "wpe"], "bias": "all"}),
        ("gpt2", {}, {"target_modules": ["c_attn"], "lora_bias": True}),
        ("qwen3_moe", {}, {"target_modules": "all-linear"}),
        ("gpt_oss", {}, {"target_parameters": ["experts.gate_up_proj", "router.weight"]}),
    ],
)
def test_a_merged_model_gives_pefts_results_alone(tmp_path, family, sizes, fields):
    base = tiny(family, num_hidden_layers=1, **sizes)
    model, pool = pooled(base, [save_adapter(base, tmp_path, **fields)])
    assert pool.merge(str(tmp_path)) is model
    assert "detached" in repr(pool)
    base_with_weights = copy.deepcopy(base)
    base_with_weights.load_state_dict(model.state_dict())
    expected = logits(with_peft(base, tmp_path), tokens(2))
    torch.testing.assert_close(logits(base_with_weights, tokens(2)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("sizes", "fields", "message"),
    [
        (TIED, {"target_modules": ["v_proj", "lm_head"]}, "lm_head is tied to that of model.embed_tokens"),
        (TIED, {"target_modules": ["embed_tokens", "lm_head"]}, "changes them differently"),
        ({}, {"lora_bias": True}, "q_proj has no bias"),
    ],
)
def test_a_refused_merge_changes_nothing(tmp_path, sizes, fields, message):
    base = tiny("llama", num_hidden_layers=1, **sizes)
    model, pool = pooled(base, [save_adapter(base, tmp_path, **fields)])
    with pytest.raises(ValueError, match=f"cannot merge .*{message}"):
        pool.merge(str(tmp_path))
    with pool.use(None), pytest.raises(ValueError, match=r"pool\.use is open"):
        pool.merge(str(tmp_path))
    torch.testing.assert_close(model.state_dict(), base.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["quantised", "finite"])
def test_a_weight_that_cannot_hold_the_sum_is_refused(kind):
    layer = bitsandbytes.nn.Linear4bit(64, 64).to("cpu") if kind == "quantised" else nn.Linear(64, 64).half()
    pool = lora_ops.attach(nn.Sequential(layer), 1, 2)
    pool.create("a", 2)
    for parameter in pool.parameters("a"):
        nn.init.constant_(parameter, 100)
    with pytest.raises(ValueError, match=kind):
        pool.merge("a")
