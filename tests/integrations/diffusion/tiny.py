"""Tiny diffusers pipelines, adapters for them, and diffusers' own results."""

import copy
import functools

import peft
import pytest
import safetensors.torch
import torch
import transformers

import lora_ops
from tests.integrations.words import tokenizer
from tests.pool.models import VOCABULARY

diffusers = pytest.importorskip("diffusers")

PROMPTS = ["5 6 7", "8 9", "5 6 7"]
_HEADS = dict(attention_head_dim=16, num_attention_heads=2, num_layers=1)


def _clip(kind=transformers.CLIPTextModel):
    sizes = dict(
        hidden_size=16, intermediate_size=24, projection_dim=16, num_hidden_layers=2, num_attention_heads=2
    )
    return kind(transformers.CLIPTextConfig(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, **sizes))


def _unet(**fields):
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("UpBlock2D", "UpBlock2D"),
        sample_size=8, **fields,
    )  # fmt: skip


def _sd():
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = (
        diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2),
        _clip(),
        tokenizer(model_max_length=6),
    )
    return diffusers.StableDiffusionPipeline(
        *parts, _unet(cross_attention_dim=16), scheduler, None, None, None, False
    )


def _sdxl():
    unet = _unet(
        cross_attention_dim=32, use_linear_projection=True, addition_embed_type="text_time",
        addition_time_embed_dim=4, projection_class_embeddings_input_dim=6 * 4 + 16,
    )  # fmt: skip
    vae, words = (
        diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2),
        tokenizer(model_max_length=6),
    )
    encoders = _clip(), _clip(transformers.CLIPTextModelWithProjection)
    return diffusers.StableDiffusionXLPipeline(
        vae, *encoders, words, words, unet, diffusers.EulerDiscreteScheduler()
    )


def _flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4, num_single_layers=2, joint_attention_dim=16, pooled_projection_dim=16,
        axes_dims_rope=[4, 4, 8], guidance_embeds=True, **_HEADS,
    )  # fmt: skip
    t5 = transformers.T5Config(vocab_size=VOCABULARY, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    scheduler, words = diffusers.FlowMatchEulerDiscreteScheduler(), tokenizer(model_max_length=6)
    return diffusers.FluxPipeline(
        scheduler, None, _clip(), words, transformers.T5EncoderModel(t5), words, transformer
    )


def _qwen():
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=8, out_channels=2, joint_attention_dim=16, axes_dims_rope=(4, 4, 8), **_HEADS
    )
    return diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), None, None, None, transformer
    )


def _wan(has_two=False):
    first, second = (
        diffusers.WanTransformer3DModel(
            in_channels=4, out_channels=4, text_dim=16, freq_dim=8, ffn_dim=24, **_HEADS
        )
        for _ in range(2)
    )
    umt5 = transformers.UMT5Config(
        vocab_size=VOCABULARY, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2
    )
    parts = (
        tokenizer(),
        transformers.UMT5EncoderModel(umt5),
        None,
        diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    return diffusers.WanPipeline(*parts, first, *([second, 0.5] if has_two else []))


_MAKERS = {"sd": _sd, "sdxl": _sdxl, "flux": _flux, "qwen": _qwen, "wan": _wan, "wan2": lambda: _wan(True)}
SCALES = {"sd": "cross_attention_kwargs", "sdxl": "cross_attention_kwargs", "flux": "joint_attention_kwargs"}


@functools.cache
def _made(family):
    torch.manual_seed(0)
    pipe = _MAKERS[family]()
    pipe.set_progress_bar_config(disable=True)
    for module in pipe.components.values():
        if isinstance(module, torch.nn.Module):
            module.eval()
    return pipe


def pipeline(family):
    return copy.deepcopy(_made(family))


def draw(pipe, images=1, **options):
    """Two guided steps on the three prompts. Returns the latents as [prompts, the rest]."""
    name, generator = type(pipe).__name__, torch.Generator().manual_seed(0)
    given = dict(prompt=PROMPTS, negative_prompt=["3"] * 3, num_images_per_prompt=images, height=8, width=8)
    if "Flux" in name:
        given |= dict(true_cfg_scale=2, height=32, width=32, max_sequence_length=4)
    elif "Qwen" in name:
        positive, negative = torch.randn(2, 3, 5, 16, generator=generator)
        given = dict(prompt_embeds=positive, negative_prompt_embeds=negative, height=32, width=32)
        given |= dict(num_images_per_prompt=images)
    elif "Wan" in name:
        given |= dict(num_videos_per_prompt=given.pop("num_images_per_prompt"), num_frames=5)
        given |= dict(height=32, width=32, max_sequence_length=4)
    torch.manual_seed(0)
    latents = pipe(**given | options, num_inference_steps=2, output_type="latent", generator=generator)[0]
    return latents.reshape(3, -1)


def random_lora(module, targets, rank=4, **fields):
    """PEFT's tensors and config for a copy of one component."""
    config = peft.LoraConfig(**dict(r=rank, lora_alpha=rank, target_modules=targets) | fields)
    model = peft.inject_adapter_in_model(config, copy.deepcopy(module))
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {key: tensor + 0.1 * torch.randn_like(tensor) for key, tensor in tensors.items()}, config.to_dict()


def diffusers_file(pipe, folder, targets, has_metadata=False, **fields):
    """`targets` are by component."""
    options = {}
    for name, layers in targets.items():
        options[f"{name}_lora_layers"], config = random_lora(getattr(pipe, name), layers, **fields)
        options[f"{name}_lora_adapter_metadata"] = config if has_metadata else None
    pipe.save_lora_weights(folder, **options)
    return folder / "pytorch_lora_weights.safetensors"


def kohya_file(path, layers, parts=("lora_down", "lora_up")):
    """`layers` has the shape of each layer's weight, its rank and its alpha."""
    tensors = {}
    for name, ((outputs, *inputs), rank, alpha) in layers.items():
        tensors[f"{name}.{parts[0]}.weight"] = 0.2 * torch.randn(rank, *inputs)
        tensors[f"{name}.{parts[1]}.weight"] = 0.2 * torch.randn(outputs, rank, *[1] * (len(inputs) - 1))
        if alpha is not None:
            tensors[f"{name}.alpha"] = torch.tensor(float(alpha))
    safetensors.torch.save_file(tensors, path)
    return path


def served(family, files, num_slots=3):
    pool = lora_ops.attach(pipe := pipeline(family), num_slots, 8)
    for name, file in files.items():
        pool.load(name, file)
    return pipe, pool


def by_diffusers(pipe, files, entries, **options):
    """Each prompt's result from a run of diffusers with its stack on all prompts."""
    pipe, rows = copy.deepcopy(pipe), []
    bare = draw(pipe, **options)
    for name, file in files.items():
        pipe.load_lora_weights(str(file), adapter_name=name)
    for prompt, entry in enumerate(entries):
        if entry is None:
            rows.append(bare[prompt])
            continue
        strengths = dict.fromkeys(files, 0.0) | ({entry: 1.0} if isinstance(entry, str) else entry)
        pipe.set_adapters(list(strengths), list(strengths.values()))
        rows.append(draw(pipe, **options)[prompt])
        assert (rows[-1] - bare[prompt]).abs().max() > 1e-3 * bare.abs().max(), f"{entry} has no effect"
    return torch.stack(rows)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-5 * float(expected.abs().max()), rtol=0)
