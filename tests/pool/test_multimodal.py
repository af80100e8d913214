"""An image or a segment of sound gets its own prompt's adapter."""

import pytest
import torch
import transformers as tf

from tests.pool.choice.test_tokens import close
from tests.pool.models import names_of, pooled, save_adapters, with_peft

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:attach left out")

TEXT = dict(
    vocab_size=100,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
    initializer_range=0.15,
    eos_token_id=None,
    bos_token_id=1,
    pad_token_id=0,
)
CLIP = dict(
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    image_size=8,
    patch_size=4,
)
IMAGE = 96


def llava():
    """Returns the model, its adapters' targets, and prompts with two images, none and one."""
    torch.manual_seed(0)
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**CLIP), text_config=tf.LlamaConfig(**TEXT), image_token_id=IMAGE
    )
    prompts = []
    for images in (2, 0, 1):
        ids = torch.randint(3, 90, (1, 12))
        ids[0, 1 : 1 + 4 * images] = IMAGE
        prompts.append(
            {"input_ids": ids} | ({"pixel_values": torch.randn(images, 3, 8, 8)} if images else {})
        )
    return tf.LlavaForConditionalGeneration(config).eval(), ["fc1", "linear_1", "v_proj"], prompts


def qwen(kind=tf.Qwen2_5_VLForConditionalGeneration, tower=None, text=None):
    torch.manual_seed(0)
    vision = dict(
        depth=2,
        hidden_size=16,
        intermediate_size=16,
        num_heads=2,
        out_hidden_size=32,
        patch_size=2,
        window_size=8,
        fullatt_block_indexes=[1],
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = kind.config_class(
        vision_config=vision | (tower or {}),
        text_config=TEXT | {"rope_parameters": rope} | (text or {}),
        image_token_id=IMAGE,
        video_token_id=97,
        vision_start_token_id=98,
        vision_end_token_id=99,
    )
    prompts = []
    for grids in ([(2, 2), (4, 6)], [], [(6, 2)]):
        ids, start = torch.randint(3, 90, (1, 12)), 1
        for height, width in grids:
            ids[0, start - 1] = 98
            ids[0, start : start + height * width // 4] = IMAGE
            start += height * width // 4 + 1
        prompts.append({"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int()})
        if grids:
            thw = torch.tensor([(1, *grid) for grid in grids])
            prompts[-1] |= {"image_grid_thw": thw, "pixel_values": torch.randn(int(thw.prod(1).sum()), 24)}
    return kind(config).eval(), ["qkv", "mlp.0", "mlp.2", "linear_fc1", "pos_embed", "v_proj"], prompts


def qwen3_vl():
    tower = dict(num_position_embeddings=16, deepstack_visual_indexes=[0])
    return qwen(tf.Qwen3VLForConditionalGeneration, tower, dict(head_dim=16))


def qwen3_5():
    text = dict(head_dim=16, layer_types=["full_attention"])
    return qwen(tf.Qwen3_5ForConditionalGeneration, dict(num_position_embeddings=16), text)


def gemma4():
    """Its images are padded to 16 patches, of which four make a token."""
    torch.manual_seed(0)
    tower = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, head_dim=8)
    tower |= dict(num_key_value_heads=2, patch_size=2, pooling_kernel_size=2, position_embedding_size=8)
    text = TEXT | dict(head_dim=8, vocab_size_per_layer_input=100, hidden_size_per_layer_input=4)
    config = tf.Gemma4Config(
        vision_config=tower, text_config=text, image_token_id=IMAGE, initializer_range=0.15
    )
    prompts = []
    for sizes in ([(2, 2), (4, 4)], [], [(6, 2)]):
        ids, start, positions = torch.randint(3, 90, (1, 12)), 1, torch.full((len(sizes), 16, 2), -1)
        for places, (height, width) in zip(positions, sizes, strict=True):
            places[: height * width] = torch.cartesian_prod(torch.arange(height), torch.arange(width))
            ids[0, start : start + height * width // 4] = IMAGE
            start += height * width // 4
        prompts.append({"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int()})
        if sizes:
            prompts[-1] |= {"image_position_ids": positions, "pixel_values": torch.rand(len(sizes), 16, 12)}
    targets = ["input_proj", "up_proj.linear", "embedding_projection"]
    return tf.Gemma4ForConditionalGeneration(config).eval(), targets, prompts


def joined(prompts):
    return {key: torch.cat([prompt[key] for prompt in prompts if key in prompt]) for key in prompts[0]}


@pytest.mark.parametrize("make", [llava, qwen, qwen3_vl, qwen3_5, gemma4])
@torch.no_grad()
def test_images_follow_their_prompts(tmp_path, make):
    base, targets, prompts = make()
    folders = save_adapters(base, tmp_path, *[{"target_modules": targets}] * 3)
    (model, pool), references = pooled(base, folders), [with_peft(base, folder) for folder in folders]
    options = dict(max_new_tokens=2, num_beams=2, return_dict_in_generate=True, output_logits=True)
    with pool.use(names_of(folders)):
        mixed, generated = model(**joined(prompts)).logits, model.generate(**joined(prompts), **options)
    for row, (reference, prompt) in enumerate(zip(references, prompts, strict=True)):
        close(mixed[row], reference(**prompt).logits[0])
        close(generated.logits[-1].chunk(3)[row], reference.generate(**prompt, **options).logits[-1])
    with pool.use(names_of(folders), index=torch.arange(3)[:, None].expand(3, 12)):
        close(model(**joined(prompts)).logits, mixed)


@torch.no_grad()
def test_images_of_unknown_prompts_matter_only_to_adapters_on_the_tower(tmp_path):
    base, _, prompts = llava()
    folders = save_adapters(base, tmp_path, {"target_modules": ["fc1"]}, {"target_modules": ["up_proj"]})
    (model, pool), (vision, text) = pooled(base, folders), names_of(folders)
    batch = joined(prompts)
    embedded = {
        "inputs_embeds": model.get_input_embeddings()(batch["input_ids"]),
        "pixel_values": batch["pixel_values"],
    }
    for names in ([text, None, text], [vision] * 3):
        with pool.use(names):
            close(model(**embedded).logits, model(**batch).logits)
    with pool.use([vision, None, None]), pytest.raises(ValueError, match=r"fc1 cannot tell .* no input_ids"):
        model(**embedded)


def llava_next():
    """Returns the model, its adapters' targets, the tokens of each of two items, and their arguments."""
    config = tf.LlavaNextConfig(
        vision_config=tf.CLIPVisionConfig(**CLIP),
        text_config=tf.LlamaConfig(**TEXT),
        image_token_index=IMAGE,
        image_grid_pinpoints=[[8, 8], [8, 16]],
    )
    items = {"pixel_values": torch.randn(2, 3, 3, 8, 8), "image_sizes": torch.tensor([[8, 8], [8, 16]])}
    return tf.LlavaNextForConditionalGeneration(config), ["fc1", "linear_1"], [10, 14], items


def idefics3(kind=tf.Idefics3ForConditionalGeneration):
    config = kind.config_class(
        vision_config=CLIP, text_config=TEXT | {"model_type": "llama"}, image_token_id=IMAGE, pad_token_id=0
    )
    pixels = torch.randn(2, 3, 3, 8, 8)
    pixels[0, 1:] = 0
    return kind(config), ["fc1", "proj"], [1, 3], {"pixel_values": pixels}


def smolvlm():
    return idefics3(tf.SmolVLMForConditionalGeneration)


def qwen2_audio():
    audio = dict(d_model=16, encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=16)
    config = tf.Qwen2AudioConfig(
        audio_config=audio | dict(num_mel_bins=4, max_source_positions=8),
        text_config=TEXT | {"model_type": "qwen2"},
        audio_token_index=IMAGE,
    )
    mask = (torch.arange(16) < torch.tensor([[16], [8]])).long()
    items = {"input_features": torch.randn(2, 4, 16), "feature_attention_mask": mask}
    return tf.Qwen2AudioForConditionalGeneration(config), ["fc1", "linear"], [4, 2], items


def phi4():
    audio = dict(hidden_size=16, intermediate_size=16, num_blocks=1, num_attention_heads=2, input_size=8)
    audio |= dict(ext_pw_out_channel=16, depthwise_separable_out_channel=16, nemo_conv_channels=4)
    config = tf.Phi4MultimodalConfig(
        **TEXT,
        vision_config=CLIP | dict(crop_size=8, image_token_id=97),
        audio_config=audio | dict(audio_token_id=IMAGE),
    )
    items = {"audio_input_features": torch.randn(2, 16, 8), "audio_embed_sizes": torch.tensor([2, 2])}
    return tf.Phi4MultimodalForCausalLM(config), ["gate_up_proj", "up_proj_for_speech"], [2, 2], items


@pytest.mark.parametrize("make", [llava_next, idefics3, smolvlm, qwen2_audio, phi4])
@torch.no_grad()
def test_other_towers_and_projectors_match_peft_or_say_why_not(tmp_path, make):
    torch.manual_seed(0)
    base, targets, lengths, items = make()
    folders = save_adapters(base.eval(), tmp_path, *[{"target_modules": targets}] * 2)
    (model, pool), references = pooled(base, folders), [with_peft(base, folder) for folder in folders]
    # The prompts of the two items, and the tokens between them.
    for owners, gap in [((0, 1), 1), ((0, 0), 1), ((1, 1), 0)]:
        ids = torch.randint(3, 90, (2, 28))
        ids[owners[0], 1 : 1 + lengths[0]] = ids[owners[1], 1 + lengths[0] + gap : 1 + sum(lengths) + gap] = (
            IMAGE
        )
        call = items | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        expected = [reference(**call).logits for reference in references]
        with pool.use(names_of(folders)[0]):
            close(model(**call).logits, expected[0])
        with pool.use(names_of(folders)):
            if (make is phi4 and owners != (0, 1)) or (make in (llava_next, qwen2_audio) and not gap):
                with pytest.raises(ValueError, match=r"cannot tell .* for 2 prompts, and the placeholder"):
                    model(**call)
            else:
                close(model(**call).logits, torch.stack([expected[0][0], expected[1][1]]))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_a_checkpointed_tower_is_recomputed_with_its_images_adapters(tmp_path):
    base, targets, prompts = llava()
    folders = save_adapters(base, tmp_path, *[{"target_modules": targets[:2]}] * 2)
    model, pool = pooled(base.requires_grad_(False), folders)
    one, other = names_of(folders)
    parameters, found = [pool.parameters(name)[0] for name in (one, other)], []
    for _ in range(2):
        loss = model(**joined(prompts), adapter_names=[one, None, other]).logits.square().sum()
        found.append(torch.autograd.grad(loss, parameters))
        model.train().gradient_checkpointing_enable()
    torch.testing.assert_close(*found)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    torch.manual_seed(0)
    sizes = dict(
        d_model=16,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
    )
    ids = dict(pad_token_id=40, eos_token_id=40, bos_token_id=41, decoder_start_token_id=41)
    config = tf.WhisperConfig(
        **sizes,
        **ids,
        vocab_size=60,
        num_mel_bins=4,
        max_source_positions=10,
        max_target_positions=16,
        init_std=0.3,
        begin_suppress_tokens=None,
    )
    base = tf.WhisperForConditionalGeneration(config).eval()
    base.generation_config = tf.GenerationConfig(**ids, no_timestamps_token_id=49, max_length=6)
    folders = save_adapters(
        base,
        tmp_path_factory.mktemp("whisper"),
        *[{"target_modules": ["fc1", "v_proj"], "lora_alpha": 32}] * 2,
    )
    return base, *pooled(base, folders), [folders[0], None, folders[1], folders[0]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 2},
        {"temperature": (0.0, 1e-4), "logprob_threshold": -1.0, "no_speech_threshold": 0.99},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=["greedy", "beams", "fallback", "static"],
)
def test_whisper_keeps_adapters_as_recordings_end(whisper, options, monkeypatch):
    base, model, pool, folders = whisper
    lengths = torch.tensor([20, 60, 60, 20])
    features, mask = torch.randn(4, 4, 60), torch.arange(60) < lengths[:, None]
    if "logprob_threshold" in options:
        # Some segments of a round are decoded again, by a rule that does not depend on the batch.
        monkeypatch.setattr(
            type(base),
            "_retrieve_avg_logprobs",
            staticmethod(lambda _, tokens, *__: -2.0 * (int(tokens[1]) % 2)),
        )
    sizes = []
    hook = model.model.encoder.register_forward_hook(lambda *call: sizes.append(len(call[2][0])))
    options = options | {"return_timestamps": True, "attention_mask": mask}
    with pool.use(names_of(folders)):
        mixed = model.generate(features, **options)
    hook.remove()
    assert min(sizes) < 4 or "cache_implementation" in options
    for row, folder in enumerate(folders):
        # The same batch, since Whisper's result depends on how a recording is padded.
        alone = with_peft(base, folder).generate(input_features=features, **options)[row]
        assert mixed[row][mixed[row] != 40].tolist() == alone[alone != 40].tolist()
