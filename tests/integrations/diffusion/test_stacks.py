"""A stack for each prompt, against diffusers' result for that stack."""

import copy

import pytest
import torch

import lora_ops
from fake_impls import layout, routing_checks
from tests.integrations.diffusion.tiny import (
    SCALES,
    by_diffusers,
    close,
    diffusers,
    diffusers_file,
    draw,
    pipeline,
    served,
)

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "error:attach left out")

STACKS = [{"ink": 0.8, "fast": -1.0}, None, "fast"]
_UNET = ["to_q", "to_out.0", "time_emb_proj", "conv1", "conv_shortcut", "conv", "proj_in", "linear_1"]
TARGETS = {
    "sd": dict(unet=_UNET, text_encoder=["q_proj", "fc1"]),
    "sdxl": dict(unet=_UNET, text_encoder=["v_proj"], text_encoder_2=["out_proj", "text_projection"]),
    "flux": dict(
        transformer=["to_q", "linear", "proj_out", "linear_2", "add_k_proj"], text_encoder=["k_proj"]
    ),
    "qwen": dict(transformer=["to_q", "img_mod.1", "txt_mod.1", "txt_in", "linear_1"]),
    "wan": dict(transformer=["to_k", "time_proj", "patch_embedding", "net.2"]),
}


def files_for(family, folder):
    """The second has an alpha in its metadata, and biases."""
    pipe, denoiser = pipeline(family), next(iter(TARGETS[family]))
    others = {denoiser: ["to_q", "to_v", TARGETS[family][denoiser][2]]}
    return {
        "ink": diffusers_file(pipe, folder / "ink", TARGETS[family]),
        "fast": diffusers_file(pipe, folder / "fast", others, True, rank=2, lora_alpha=5, lora_bias=True),
    }


@pytest.fixture
def flux(tmp_path):
    return served("flux", files_for("flux", tmp_path))


@pytest.mark.parametrize("family", TARGETS)
def test_each_prompt_has_its_stack_under_guidance_with_two_images_and_a_scale(family, tmp_path):
    files, options = files_for(family, tmp_path), {SCALES.get(family, "attention_kwargs"): {"scale": 0.7}}
    pipe, pool = served(family, files)
    with pool.use(STACKS):
        close(draw(pipe, 2, **options), by_diffusers(pipeline(family), files, STACKS, images=2, **options))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["Img2Img", "Inpaint"])
@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_a_pipeline_that_shares_the_components_has_their_pool(family, task, tmp_path):
    def shared(pipe):
        other = getattr(diffusers, type(pipe).__name__.replace("Pipeline", f"{task}Pipeline")).from_pipe(pipe)
        other.set_progress_bar_config(disable=True)
        return other

    options = dict(image=torch.rand(3, 3, 8, 8), strength=0.9, images=2)
    options |= dict(mask_image=torch.ones(3, 1, 8, 8)) if task == "Inpaint" else {}
    pipe, pool = served(family, files := files_for(family, tmp_path))
    with pool.use(STACKS):
        close(draw(shared(pipe), **options), by_diffusers(shared(pipeline(family)), files, STACKS, **options))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "guess_mode"), [("sd", True), ("sdxl", False)])
def test_controlnet(family, guess_mode, tmp_path):
    def controlled(pipe):
        torch.manual_seed(0)
        controlnet = diffusers.ControlNetModel.from_unet(pipe.unet, conditioning_embedding_out_channels=(4,))
        torch.nn.init.normal_(controlnet.controlnet_mid_block.weight, std=0.1)
        kind = getattr(diffusers, type(pipe).__name__.replace("Pipeline", "ControlNetPipeline"))
        other = kind.from_pipe(pipe, controlnet=controlnet.eval())
        other.set_progress_bar_config(disable=True)
        return other

    options = dict(image=torch.rand(3, 3, 8, 8), guess_mode=guess_mode, images=2)
    pipe, pool = served(family, files := files_for(family, tmp_path))
    expected = by_diffusers(controlled(pipeline(family)), files, STACKS, **options)
    with pool.use(STACKS):
        close(draw(controlled(pipe), **options), expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [("flux", dict(negative_prompt="3")), ("qwen", dict(negative_prompt_embeds=torch.ones(1, 5, 16)))],
)
def test_one_negative_for_all_prompts_gets_each_prompts_stack(family, options, tmp_path):
    files, entries = {"ink": files_for(family, tmp_path)["ink"]}, ["ink", None, "ink"]
    pipe, pool = served(family, files)
    with pool.use(entries):
        close(draw(pipe, **options), by_diffusers(pipeline(family), files, entries, **options))


def test_a_denoiser_with_a_pool_of_its_own_follows_its_pipeline(tmp_path):
    pipe = pipeline("sd")
    files = {"ink": diffusers_file(pipe, tmp_path, dict(unet=_UNET))}
    expected = by_diffusers(pipe, files, [None, "ink", None])
    lora_ops.attach(pipe.unet, 1, 4).load("ink", files["ink"])
    close(draw(pipe, adapter_names=[None, "ink", None]), expected)


def test_an_unknown_pipeline_serves_one_stack_and_refuses_a_list(flux):
    class FluxPipeline(diffusers.FluxPipeline):
        def __call__(self, **options):
            return super().__call__(**options)

    pipe, pool = flux
    with pool.use([STACKS[0]] * 3):
        expected = draw(pipe)
    pipe.__class__ = FluxPipeline
    with pool.use(STACKS[0]):
        close(draw(pipe), expected)
    with pool.use(STACKS), pytest.raises(ValueError, match="does not know how FluxPipeline lays out"):
        draw(pipe)


def test_a_list_counts_the_prompts_and_not_the_images(flux):
    pipe, pool = flux
    with pool.use(STACKS * 2), pytest.raises(ValueError, match="6 names, but FluxPipeline got 3 inputs"):
        draw(pipe, 2)


def test_a_load_between_steps_changes_none_of_them(flux, tmp_path):
    def reload(*_):
        pool.load("fast", tmp_path / "ink")
        return {}

    pipe, pool = flux
    with pool.use(STACKS):
        expected = draw(pipe, joint_attention_kwargs={"scale": 2})
        close(draw(pipe, joint_attention_kwargs={"scale": 2}, callback_on_step_end=reload), expected)
        assert not torch.allclose(draw(pipe, joint_attention_kwargs={"scale": 2}), expected)


def test_a_copy_has_its_own_pool_and_detach_leaves_the_base(flux):
    pipe, pool = flux
    copied, copied_pool = copy.deepcopy(flux)
    expected = draw(pipe, adapter_names=STACKS)
    pool.detach()
    assert torch.equal(draw(pipe), draw(pipeline("flux")))
    with copied_pool.use(STACKS):
        close(draw(copied), expected)


@pytest.mark.parametrize("name", ["ink", "fast"])
def test_merge_writes_convolutions_and_biases(name, tmp_path):
    pipe = pipeline("wan")
    pipe.transformer.patch_embedding.to(memory_format=torch.channels_last_3d)
    pool = lora_ops.attach(pipe, 1, 4)
    pool.load(name, files_for("wan", tmp_path)[name])
    expected = pool.use(name)(draw)(pipe)
    close(draw(pool.merge(name)), expected)


def test_changes_that_would_drop_the_adapters_are_refused(flux):
    pipe, pool = flux
    original, pipe.transformer = pipe.transformer, pipeline("flux").transformer
    with pytest.raises(ValueError, match="transformer was replaced"):
        draw(pipe, adapter_names=STACKS)
    pipe.transformer = original
    original.fuse_qkv_projections()
    with pytest.raises(ValueError, match="fuse_qkv_projections"), pool.use("ink"):
        draw(pipe)
    (offloaded := pipeline("qwen"))._all_hooks = [object()]  # as the call leaves it, which needs a GPU
    with pytest.raises(ValueError, match="enable_model_cpu_offload"):
        lora_ops.attach(offloaded, 1, 4)


@pytest.mark.parametrize(
    "convolution",
    [
        torch.nn.Conv1d(3, 5, 4, stride=3, padding=2, bias=False),
        torch.nn.Conv2d(
            3, 5, (3, 2), stride=(1, 2), padding=(2, 1), dilation=(2, 3), padding_mode="circular"
        ),
        torch.nn.Conv3d(3, 5, (1, 2, 3), stride=2, padding=(0, 0, 1)),
    ],
)
def test_a_convolution_has_pefts_results_and_gradients(convolution, device):
    class Model(diffusers.ModelMixin):
        def forward(self, x):
            return self.convolution(x)

    # Before 0.22, PEFT itself fails on a dilated convolution.
    peft = pytest.importorskip("peft", minversion="0.22" if max(convolution.dilation) > 1 else None)
    (model := Model()).convolution = copy.deepcopy(convolution)
    config = peft.LoraConfig(r=3, target_modules=["convolution"], init_lora_weights=False)
    theirs = peft.get_peft_model(copy.deepcopy(model.requires_grad_(False)), config).to(device)
    pool = lora_ops.attach(model.to(device), 2, 4)
    pool.load("a", peft.get_peft_model_state_dict(theirs), config)
    parameters = pool.parameters("a")
    x = torch.randn(2, 3, *[5] * len(convolution.kernel_size), device=device)
    with torch.backends.cudnn.flags(allow_tf32=False), pool.use([None, "a"]):
        y, expected = (
            model(x),
            torch.cat([model.convolution.__class__.forward(model.convolution, x[:1]), theirs(x[1:])]),
        )
        y.square().sum().backward()
        expected.square().sum().backward()
    close(y.detach(), expected.detach())
    for ours, reference in zip(
        parameters, filter(lambda p: p.requires_grad, theirs.parameters()), strict=True
    ):
        close(ours.grad, reference.grad.flatten(1))


@pytest.fixture
def widths(monkeypatch):
    """The places for a blend in each routing that is built."""

    def label(routing, *fields):
        found.append(layout.blend_of(routing))
        original(routing, *fields)

    found, original = [], routing_checks.label
    monkeypatch.setattr(routing_checks, "label", label)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("family", "way"), [("flux", "wrapper"), ("flux", "blocks"), ("sd", "in place")])
def test_new_adapters_targets_and_strengths_recompile_nothing(family, way, tmp_path, widths):
    def back_end(graph, _):
        graphs.append(graph)
        return graph

    files, graphs, name = files_for(family, tmp_path), [], next(iter(TARGETS[family]))
    files["third"] = diffusers_file(pipeline(family), tmp_path, {name: ["to_k"]}, rank=8)
    (eager, _), (pipe, pool) = served(family, files), served(family, {"third": files["third"]})
    denoiser, options = getattr(pipe, name), dict(backend=back_end, fullgraph=True)
    if way == "wrapper":
        setattr(pipe, name, torch.compile(denoiser, **options))
    else:
        (denoiser.compile_repeated_blocks if way == "blocks" else denoiser.compile)(**options)
    with pool.use("third"):
        draw(pipe)
    # Flux has two kinds of block, and its first single block gets other strides than the rest.
    count = 3 if way == "blocks" else 1
    assert len(graphs) == count
    pool.load("ink", files["ink"])
    pool.load("fast", files["fast"])
    for entries, scale, width in [
        (STACKS, 1, 2), ([dict.fromkeys(files, 0.5), "ink", None], 0.3, 3), ([None] * 3, 2, 2),
    ]:  # fmt: skip
        options = {SCALES[family]: {"scale": scale}}
        expected = draw(eager, adapter_names=entries, **options)
        widths.clear()
        with pool.use(entries):
            close(draw(pipe, **options), expected)
        assert max(widths) == width
    close(draw(pipe), draw(eager))
    assert len(graphs) == count


class Block(torch.nn.Sequential):
    def forward(self, x):
        return self[0](x)


class OtherBlock(Block):
    pass


class TwoBlocks(diffusers.ModelMixin):
    _repeated_blocks = ("Block", "OtherBlock")

    def __init__(self):
        super().__init__()
        self.first, self.second = Block(torch.nn.Linear(4, 6)), OtherBlock(torch.nn.Linear(6, 4))

    def forward(self, x):
        return self.second(self.first(x))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["blocks", "function"])
def test_one_graph_serves_stacks_of_every_size_and_each_class_of_blocks_has_its_own_limit(way):
    eager, model = TwoBlocks().eval(), TwoBlocks().eval()
    model.load_state_dict(eager.state_dict())
    for adapted in (eager, model):
        pool = lora_ops.attach(adapted, 8, 2)
        torch.manual_seed(0)
        for name in "abcdefgh":
            pool.create(name, config=dict(r=2, target_modules=["0"], init_lora_weights=False))
    torch.compiler.reset()
    x, call, options = torch.randn(2, 3, 4), model, dict(fullgraph=True, backend="aot_eager")
    if way == "blocks":
        model.compile_repeated_blocks(**options)
    else:
        call = torch.compile(lambda x: 1 * model(x), **options)
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=1):
        for size in (0, 3, 8, 1):
            with pool.use(entries := [dict.fromkeys("abcdefgh"[:size], 0.5), "h"]):
                close(call(x), eager(x, adapter_names=entries))
