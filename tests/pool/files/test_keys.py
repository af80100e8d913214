"""Keys as other programs, other classes of a checkpoint and older releases of transformers spell them."""

import copy
import re

import peft
import pytest
import torch
import transformers as tf

import lora_ops
from tests.pool.models import (
    VOCABULARY,
    assert_mix_matches_peft,
    edit_config,
    read_tensors,
    save_adapter,
    save_adapters,
    tiny,
    tokens,
    with_peft,
    write_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "error:load ignored")

BLOCK = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
TEXT = dict(BLOCK, vocab_size=VOCABULARY, initializer_range=0.15, bos_token_id=1, eos_token_id=2)
DECODER = dict(TEXT, num_key_value_heads=2, head_dim=8)
VISION = dict(BLOCK, image_size=8, patch_size=4)
IDS = dict(input_ids=tokens(2))
IMAGES = dict(pixel_values=torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)))


def build(kind, **fields):
    torch.manual_seed(0)
    return kind(kind.config_class(**fields)).eval()


def gemma3():
    return build(
        tf.Gemma3ForConditionalGeneration, text_config=DECODER, vision_config=VISION, mm_tokens_per_image=1
    )


def llava():
    return build(tf.LlavaForConditionalGeneration, text_config=DECODER, vision_config=VISION)


def clip():
    return build(tf.CLIPModel, text_config=TEXT, vision_config=VISION)


def respell(folder, *changes):
    """Each change is a regular expression and its replacement, and must apply to some key."""
    tensors = read_tensors(folder)
    for old, new in changes:
        assert any(re.search(old, key) for key in tensors), old
        tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    write_tensors(folder, tensors)


@torch.no_grad()
def assert_gives(base, folder, inputs, expected):
    model = copy.deepcopy(base)
    pool = lora_ops.attach(model, 1, 4)
    pool.load("a", folder)
    assert (base(**inputs)[0] - expected).abs().max() > 1e-3
    with pool.use("a"):
        torch.testing.assert_close(model(**inputs)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        (r"^base_model\.model\.", ""),
        (r"^base_model\.model\.", "base_model."),
        (r"^base_model\.model\.", "module."),
        (r"^base_model\.model\.", "base_model.model._orig_mod."),
        (r"^base_model\.model\.", "base_model.model.base_model.model."),
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        (r"(layers\.\d)", r"\1._fsdp_wrapped_module._checkpoint_wrapped_module"),
    ],
    ids=lambda change: change[1],
)
def test_prefixes(base, tmp_path, change):
    fields = dict(modules_to_save=["lm_head"], rank_pattern={r"^model\.layers\.1\.self_attn\.q_proj": 2})
    expected = with_peft(base, save_adapter(base, tmp_path, **fields))(**IDS).logits
    respell(tmp_path, change)
    assert_gives(base, tmp_path, IDS, expected)


@pytest.mark.parametrize("name", ["default", "sql"])
def test_the_whole_state_dict_of_a_live_model(base, tmp_path, name):
    fields = dict(use_dora=True, modules_to_save=["lm_head"], trainable_token_indices=[3])
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(base), save_adapter(base, tmp_path, **fields), name)
    write_tensors(tmp_path, theirs.state_dict())
    assert_gives(base, tmp_path, IDS, theirs(**IDS).logits)


def test_two_adapters_in_one_state_dict_are_refused(base, pool, sql):
    theirs = with_peft(base, sql)
    theirs.load_adapter(sql, "other")
    with pytest.raises(ValueError, match="several adapters: default, other"):
        pool.load("a", theirs.state_dict(), theirs.peft_config["default"])


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_class_with_a_head_and_the_bare_model(tmp_path, family):
    full = tiny(family)
    bare, targets = full.base_model, dict(target_modules=r".*(c_attn|q_proj|query)")
    theirs = with_peft(full, save_adapter(full, tmp_path, **targets)).get_base_model()
    assert_gives(bare, tmp_path, IDS, theirs.base_model(**IDS)[0])

    twin = copy.deepcopy(full)
    setattr(twin, full.base_model_prefix, with_peft(bare, save_adapter(bare, tmp_path, **targets)))
    assert_gives(full, tmp_path, IDS, twin(**IDS).logits)


def test_the_bare_model_warns_of_the_heads_tensors(base, tmp_path):
    theirs = with_peft(base, save_adapter(base, tmp_path, target_modules=["q_proj", "lm_head"]))
    with pytest.warns(UserWarning, match=r"ignored .*lm_head.* since LlamaModel has no lm_head"):
        assert_gives(base.model, tmp_path, IDS, theirs.get_base_model().model(**IDS)[0])


@pytest.mark.parametrize(("make", "kind"), [(gemma3, tf.Gemma3ForCausalLM), (llava, tf.LlamaForCausalLM)])
def test_a_vision_language_class_and_its_text_class(tmp_path, make, kind):
    full = make()
    text = kind(full.config.text_config).eval()
    text.model, text.lm_head = full.model.language_model, full.lm_head
    expected = with_peft(full, save_adapter(full, tmp_path))(**IDS).logits
    with pytest.warns(UserWarning, match="has no vision_tower"):
        assert_gives(text, tmp_path, IDS, expected)
    assert_gives(full, tmp_path, IDS, with_peft(text, save_adapter(text, tmp_path))(**IDS).logits)


OLD_MULTIMODAL = [
    (r"model\.language_model\.", "language_model.model."),
    (r"model\.vision_tower\.", "vision_tower.vision_model."),
    (r"model\.lm_head", "model.language_model.lm_head"),
]
OLD_VIT = [
    (r"vit\.layers", "vit.encoder.layer"),
    ("q_proj", "attention.query"),
    ("o_proj", "output.dense"),
    (r"mlp\.fc1", "intermediate.dense"),
    (r"mlp\.fc2", "output.dense"),
]


@pytest.mark.parametrize(
    ("make", "inputs", "targets", "changes", "old_targets"),
    [
        (gemma3, IDS, ["q_proj", "lm_head"], OLD_MULTIMODAL, ["q_proj", "lm_head"]),
        (llava, IDS, ["q_proj", "lm_head"], OLD_MULTIMODAL, r"(language_model|vision_tower).*(q_proj|head)"),
        (
            lambda: build(tf.CLIPVisionModel, **VISION),
            IMAGES,
            ["v_proj"],
            [(r"model\.encoder", "model.vision_model.encoder")],
            ["v_proj"],
        ),
        (
            lambda: build(tf.ViTForImageClassification, **VISION, initializer_range=0.2),
            IMAGES,
            ["q_proj", "o_proj", "fc1", "fc2"],
            OLD_VIT,
            ["query", "dense"],
        ),
    ],
    ids=["Gemma 3", "LLaVA", "CLIP", "ViT"],
)
def test_modules_that_transformers_has_renamed(tmp_path, make, inputs, targets, changes, old_targets):
    base = make()
    expected = with_peft(base, save_adapter(base, tmp_path, target_modules=targets))(**inputs)[0]
    respell(tmp_path, *changes)
    edit_config(tmp_path, target_modules=old_targets)
    assert_gives(base, tmp_path, inputs, expected)


def test_clip_and_one_of_its_towers(tmp_path):
    both = clip()
    theirs = with_peft(both, save_adapter(both, tmp_path)).get_base_model()
    with pytest.warns(UserWarning, match="has no text_model"):
        assert_gives(both.vision_model, tmp_path, IMAGES, theirs.vision_model(**IMAGES)[0])
    with pytest.warns(UserWarning, match="has no vision_model"):
        assert_gives(both.text_model, tmp_path, IDS, theirs.text_model(**IDS)[0])
    save_adapter(both.vision_model, tmp_path)
    with pytest.raises(ValueError, match=r"is ambiguous: it could be text_model\..* or vision_model\."):
        lora_ops.attach(both, 1, 4).load("a", tmp_path)


def test_two_keys_for_one_module_are_refused(pool, sql):
    tensors = read_tensors(sql)
    tensors |= {key.removeprefix("base_model.model.model."): tensor for key, tensor in tensors.items()}
    with pytest.raises(ValueError, match="are one module"):
        pool.load("a", tensors, {"r": 4})


def test_a_projection_that_the_model_never_runs(tmp_path):
    fields = dict(DECODER, num_hidden_layers=4, vocab_size_per_layer_input=VOCABULARY, global_head_dim=8)
    layers = dict(layer_types=["sliding_attention", "full_attention"] * 2, hidden_size_per_layer_input=8)
    base = build(tf.Gemma4ForCausalLM, **fields, **layers, num_kv_shared_layers=2)
    expected = with_peft(base, save_adapter(base, tmp_path, target_modules=["k_proj"]))(**IDS).logits
    tensors = read_tensors(tmp_path)
    write_tensors(tmp_path, tensors | {key.replace(".0.", ".2."): tensor for key, tensor in tensors.items()})
    with pytest.warns(UserWarning, match=r"layers\.2\.self_attn\.k_proj.* shares an earlier layer's keys"):
        assert_gives(base, tmp_path, IDS, expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": r".*0\.self_attn\.v_proj"},
        {"layers_to_transform": 1},
        {"layers_to_transform": [0], "layers_pattern": "layers"},
        {"exclude_modules": ["layers.0.self_attn.v_proj"]},
        {"exclude_modules": ".*q_proj"},
    ],
    ids=str,
)
def test_a_config_that_selects_fewer_modules_than_the_file_holds(base, tmp_path, fields):
    edit_config(save_adapter(base, tmp_path), **fields)
    with pytest.warns(UserWarning, match="load ignored .* do not select"):
        assert_mix_matches_peft(base, [tmp_path])


def test_experts_with_no_gate(tmp_path):
    experts = dict(n_routed_experts=4, moe_intermediate_size=24, moe_shared_expert_intermediate_size=24)
    base = build(tf.NemotronHForCausalLM, **DECODER, **experts, layers_block_type=["attention", "moe"])
    cases = [["experts.up_proj", "experts.down_proj"], ["experts.up_proj"], ["experts.down_proj"]]
    folders = save_adapters(
        base, tmp_path, *(dict(target_modules=[], target_parameters=paths) for paths in cases)
    )
    assert_mix_matches_peft(base, folders)
