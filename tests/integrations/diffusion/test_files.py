"""The files that load into a pipeline, and those that `save` writes for diffusers."""

import shutil

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch

import lora_ops
from tests.integrations.diffusion.tiny import (
    by_diffusers,
    close,
    diffusers_file,
    draw,
    kohya_file,
    pipeline,
    random_lora,
    served,
)

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

_ATTENTION = "attentions_0_transformer_blocks_0"
_CLIP = "text_model_encoder_layers_0"
KOHYA = {
    "sd": {
        f"lora_unet_down_blocks_1_{_ATTENTION}_attn1_to_q": ((16, 16), 4, 2),
        f"lora_unet_mid_block_{_ATTENTION}_attn2_to_out_0": ((16, 16), 4, 2),
        "lora_unet_mid_block_attentions_0_proj_in": ((16, 16, 1, 1), 4, 2),
        "lora_unet_down_blocks_0_resnets_0_conv1": ((8, 8, 3, 3), 2, 3),
        f"lora_te_{_CLIP}_self_attn_v_proj": ((16, 16), 4, 8),
        f"lora_te_{_CLIP}_self_attn_out_proj": ((16, 16), 4, 8),
        f"lora_te_{_CLIP}_mlp_fc1": ((24, 16), 4, 1),
    },
    "sdxl": {
        "lora_unet_input_blocks_3_1_transformer_blocks_0_attn2_to_v": ((16, 32), 4, 2),
        "lora_unet_middle_block_1_proj_out": ((16, 16), 4, 2),
        "lora_unet_input_blocks_1_0_in_layers_2": ((8, 8, 3, 3), 2, 1),
        f"lora_te1_{_CLIP}_self_attn_out_proj": ((16, 16), 4, 8),
        f"lora_te2_{_CLIP}_mlp_fc2": ((16, 24), 2, 4),
    },
    "flux": {
        "lora_unet_double_blocks_0_img_attn_qkv": ((96, 32), 4, 2),
        "lora_unet_double_blocks_0_txt_mod_lin": ((192, 32), 2, 4),
        "lora_unet_single_blocks_1_linear2": ((32, 160), 4, 4),
        f"lora_te1_{_CLIP}_mlp_fc1": ((24, 16), 4, 2),
    },
    "qwen": {
        "lora_unet_transformer_blocks_0_attn_to_q": ((32, 32), 4, 2),
        "lora_unet_transformer_blocks_0_img_mod_1": ((192, 32), 2, 4),
    },
}
COMFY = {
    "qwen": {"diffusion_model.transformer_blocks.0.attn.to_v": ((32, 32), 4, None)},
    "wan": {
        "diffusion_model.blocks.0.self_attn.q": ((32, 32), 4, 2),
        "diffusion_model.blocks.0.cross_attn.v": ((32, 32), 2, 4),
        "diffusion_model.blocks.0.ffn.0": ((24, 32), 4, None),
    },
}
ENTRIES = [{"a": 1.5}, None, None]


def drawn(family, source, config=None, entry="a"):
    pipe, pool = served(family, {})
    pool.load("a", source, config)
    return pool.use(entry)(draw)(pipe)


@pytest.mark.parametrize(
    ("family", "layers"), [*KOHYA.items(), *COMFY.items()], ids=[*KOHYA, "comfy qwen", "comfy wan"]
)
def test_files_of_kohya_and_comfyui_give_diffusers_results(family, layers, tmp_path):
    file = kohya_file(tmp_path / "ink.safetensors", layers)
    close(drawn(family, file, entry=ENTRIES), by_diffusers(pipeline(family), {"a": file}, ENTRIES))


def test_a_state_dict_is_left_as_it_was_and_may_have_biases_on_some_layers(tmp_path):
    tensors = safetensors.torch.load_file(kohya_file(tmp_path / "a.safetensors", COMFY["wan"]))
    tensors["diffusion_model.blocks.0.ffn.0.diff_b"] = bias = torch.randn(24)
    before = {key: tensor.clone() for key, tensor in tensors.items()}
    found = drawn("wan", tensors)
    torch.testing.assert_close(tensors, before, atol=0, rtol=0)
    (theirs := pipeline("wan")).transformer.blocks[0].ffn.net[0].proj.bias.data += bias
    theirs.load_lora_weights(str(tmp_path / "a.safetensors"))
    close(found, draw(theirs))


@pytest.mark.parametrize(("family", "targets"), [("sdxl", None), ("flux", ["fc1", "to_q"]), ("wan", None)])
def test_diffusers_and_the_pool_load_what_save_writes(family, targets, tmp_path):
    pipe, pool = served(family, {})
    pool.create("a", rank=2, alpha=3, targets=targets)
    with torch.no_grad():
        for parameter in pool.parameters("a"):
            parameter.normal_(std=0.1)
    pool.save("a", tmp_path / "a")
    expected = pool.use("a")(draw)(pipe)
    (theirs := pipeline(family)).load_lora_weights(tmp_path / "a")
    close(draw(theirs), expected)
    close(drawn(family, tmp_path / "a"), expected)
    close(drawn(family, pool.state_dict("a"), pool.config("a")), expected)


@pytest.mark.parametrize("fields", [{"use_dora": True}, {"lora_bias": True}])
def test_ranks_alphas_dora_and_biases_come_back_from_save(fields, tmp_path):
    fields |= dict(rank_pattern={"to_v": 2}, alpha_pattern={"conv1": 7}, use_rslora=True)
    file = diffusers_file(
        pipeline("sd"), tmp_path / "in", dict(unet=["to_q", "to_v", "conv1"]), True, **fields
    )
    pipe, pool = served("sd", {"a": file})
    pool.save("a", tmp_path / "out")
    for folder in ("in", "out"):
        (theirs := pipeline("sd")).load_lora_weights(tmp_path / folder)
        close(pool.use("a")(draw)(pipe), draw(theirs))


def test_what_was_saved_for_the_denoiser_alone_loads_into_it_and_into_its_pipeline(tmp_path):
    theirs = pipeline("qwen")
    config = peft.LoraConfig(
        r=4, target_modules=["to_v", "to_q"], alpha_pattern={"^transformer_blocks.0.attn.to_q": 1}
    )
    config.init_lora_weights = False
    peft.get_peft_model(theirs.transformer, config).save_pretrained(tmp_path / "peft")
    theirs.transformer.save_lora_adapter(tmp_path / "bare")
    pool = lora_ops.attach((pipe := pipeline("qwen")).transformer, 1, 4)
    pool.load("a", tmp_path / "peft")
    pool.save("a", tmp_path / "ours")
    expected = draw(theirs)
    close(pool.use("a")(draw)(pipe), expected)
    for folder in ("peft", "bare", "ours"):
        close(drawn("qwen", tmp_path / folder), expected)
    by_peft, by_pipeline = pipeline("qwen"), pipeline("qwen")
    peft.PeftModel.from_pretrained(by_peft.transformer, tmp_path / "ours")
    by_pipeline.load_lora_weights(tmp_path / "ours")
    close(draw(by_peft), expected)
    close(draw(by_pipeline), expected)


def test_wans_second_denoiser(tmp_path):
    file, second = kohya_file(tmp_path / "low.safetensors", COMFY["wan"]), {"load_into_transformer_2": True}
    pipe, pool = served("wan2", {})
    pool.load("a", file, second)
    pool.save("a", tmp_path / "a")
    for source in (str(file), tmp_path / "a"):
        (theirs := pipeline("wan2")).load_lora_weights(source, **second)
        close(pool.use("a")(draw)(pipe), draw(theirs))
    assert not torch.equal(draw(pipe), draw(theirs))
    close(drawn("wan2", tmp_path / "a"), draw(theirs))
    pool.create("both", rank=1)
    with pytest.raises(ValueError, match="on both denoisers"):
        pool.save("both", tmp_path / "both")
    assert not (tmp_path / "both").exists()


def test_a_hub_id_may_name_the_file_or_leave_it_to_be_found(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--ink"
    (snapshot := repository / "snapshots" / ("1" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    file = kohya_file(snapshot / "ink v2.safetensors", COMFY["qwen"])
    _, pool = served(
        "qwen", {"path": file, "repository": "someone/ink", "file": f"someone/ink/{file.name}@main"}
    )
    for name in ("repository", "file"):
        torch.testing.assert_close(pool.state_dict(name), pool.state_dict("path"))
    with pytest.raises(ValueError, match="offline or out of reach"):
        pool.load("a", "someone/absent")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: [file.name, "b.safetensors"])
    with pytest.raises(
        ValueError, match=r"has 2 files of weights: name one, as in someone/ink/b\.safetensors"
    ):
        pool.load("a", "someone/ink")


def test_bad_files_are_refused_by_name(tmp_path):
    (_, pool), file = served("sd", {}), kohya_file(tmp_path / "a.safetensors", KOHYA["sd"])
    good, layer = safetensors.torch.load_file(file), "lora_unet_down_blocks_0_resnets_0_conv1"
    (tmp_path / "cut.safetensors").write_bytes(file.read_bytes()[:-9])
    shutil.copy(file, tmp_path / "b.safetensors")
    for source, message in [
        (tmp_path, "has 3 files of weights"),
        (tmp_path / "cut.safetensors", "cut off or damaged"),
        (tmp_path / "absent.safetensors", "cannot read .*absent.safetensors"),
        ({}, "no LoRA tensors"),
        ({"unet.conv_in.weight": torch.ones(1)}, "no LoRA tensors"),
        (good | {f"{layer}.dora_scale": torch.ones(8)}, "dora_scale belongs to kohya's DoRA"),
        ({f"{layer}.lokr_w1": torch.ones(2, 2)}, "LoKr"),
        (good | {f"{layer}.other": torch.ones(1)}, "diffusers cannot convert.*other"),
        (good | {f"{layer}.lora_down.weight": torch.ones(2, 8, 1, 1)}, r"must be \[2, 8, 3, 3\]"),
        (
            diffusers_file(pipeline("qwen"), tmp_path / "qwen", dict(transformer=["to_q"])),
            "has no transformer",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            pool.load("a", source)
    with pytest.raises(ValueError, match="has no text_encoder"):
        lora_ops.attach(pipeline("sd").unet, 1, 4).load("a", file)
    assert pool.names() == []


def test_tensors_that_diffusers_would_not_use_either_are_reported():
    pipe, pool = served("flux", {})
    parts = {"transformer": ["to_q"], "text_encoder_2": ["q"]}
    tensors = {
        f"{name}.{key}": tensor
        for name in parts
        for key, tensor in random_lora(getattr(pipeline("flux"), name), parts[name])[0].items()
    }
    with pytest.warns(UserWarning, match="loads no LoRA into the text_encoder_2 of FluxPipeline"):
        pool.load("a", tensors)
    assert not torch.equal(pool.use("a")(draw)(pipe), draw(pipe))
