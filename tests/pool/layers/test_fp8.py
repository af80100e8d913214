"""FP8 checkpoints as transformers loads them. PEFT on the widened weights is the reference."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import compressed_tensors, finegrained_fp8

import lora_ops
from lora_ops import reference
from lora_ops.pool.layers import fp8
from tests.pool.models import logits, names_of, pooled, save_adapters, tiny, tokens, with_peft
from tests.support.back_ends import DEVICES

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

SIZES = dict(hidden_size=256, intermediate_size=320, head_dim=32, num_hidden_layers=1, attention_bias=True)


def quantised(base, layout):
    """A copy with FP8 layers. The base's weights become what those stand for."""
    model = copy.deepcopy(base)
    for path, old in base.model.named_modules():
        if not isinstance(old, nn.Linear):
            continue
        sizes, has_bias = (old.in_features, old.out_features), old.bias is not None
        if layout == "channel":
            if not hasattr(compressed_tensors, "CompressedTensorsFP8Linear"):
                pytest.skip("needs a later transformers")
            new = compressed_tensors.CompressedTensorsFP8Linear(*sizes, has_bias=has_bias)
            scale = new.weight_scale.data.T
        else:
            new = finegrained_fp8.FP8Linear(
                *sizes, (128, 128) if layout == "block" else None, has_bias=has_bias
            )
            scale = new.weight_scale_inv.data
        scale.uniform_(0.01, 0.04)
        new.weight.data, new.bias = torch.randn(sizes[::-1]).to(torch.float8_e4m3fn), copy.deepcopy(old.bias)
        old.weight.data.copy_(reference.base_weight(new.weight.data, scale))
        model.model.set_submodule(path, new)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["tensor", "block", "channel"])
def test_fp8_layers_match_peft_and_train(tmp_path, layout, device, monkeypatch):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    base = tiny("llama", **SIZES, initializer_range=0.05).to(dtype)
    narrow, calls = quantised(base, layout).to(device), []
    monkeypatch.setattr(fp8, "linear", lambda *args: calls.append(args) or lora_ops.linear(*args))
    folders = save_adapters(
        base, tmp_path, {"target_modules": "all-linear", "lora_alpha": 16}, {"use_dora": True}
    )
    (model, pool), ids = pooled(narrow, folders), tokens(3)
    parameters = pool.named_parameters(str(folders[0]))
    for _ in range(2):  # On a GPU the first pass is rehearsed, which calls `linear` too.
        calls.clear()
        came = model(ids.to(device), adapter_names=names_of([*folders, None])).logits
    assert len(calls) == 7
    came[0].float().square().sum().backward()

    def assert_near(actual, expected):
        error = (actual.cpu().float() - expected.float()).norm() / expected.float().norm()
        # On a GPU x is quantised too.
        assert error < (1e-4 if device == "cpu" else 0.2)

    for row, folder in enumerate([*folders, None]):
        assert_near(came[row], logits(with_peft(base, folder), ids)[row])
    theirs = with_peft(base, folders[0]).requires_grad_()
    theirs(ids[:1]).logits.float().square().sum().backward()
    wanted = [theirs.get_parameter(name.replace(".weight", ".default.weight")) for name, _ in parameters]
    assert_near(
        *(
            torch.cat([tensor.grad.flatten() for tensor in side])
            for side in (dict(parameters).values(), wanted)
        )
    )
    with pytest.raises(ValueError, match="quantised"):
        pool.merge(str(folders[0]))


def test_the_adapters_take_the_models_dtype_and_not_the_scales():
    narrow = quantised(tiny("llama", **SIZES).bfloat16(), "block")
    pool = lora_ops.attach(narrow, 1, 4)
    assert {layer.lora.dtype for layer in pool._adapted.targets.values()} == {torch.bfloat16}


def test_other_layouts_keep_their_own_forward():
    layer = finegrained_fp8.FP8Linear
    assert fp8.Fp8Linear.takes(layer(256, 256, (128, 128)))
    for other in (
        layer(256, 256, (64, 64)),
        layer(128, 256, (1, 128)),
        layer(256, 256, (128, 128), "static"),
        layer(256, 256, (128, 128), scale_fmt="ue8m0"),
        layer(256, 256, (128, 128)).bfloat16(),
        finegrained_fp8.FP8GroupedLinear(256, 256, 2, (128, 128)),
    ):
        assert not fp8.Fp8Linear.takes(other)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_checkpoint_that_compressed_tensors_widens_in_its_first_call(tmp_path, has_run):
    library = pytest.importorskip("compressed_tensors.quantization")
    base, widened, ids = tiny("llama"), tiny("llama"), tokens(2)
    folder, dora = save_adapters(base, tmp_path, {"target_modules": "all-linear"}, {"use_dora": True})
    config = library.QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}, ignore=["lm_head"])
    library.apply_quantization_config(base, config)
    for module in base.model.modules():
        if isinstance(module, nn.Linear):
            module.weight_scale.data = module.weight.data.abs().amax(1, keepdim=True) / 448
    compressor = pytest.importorskip("compressed_tensors.compressors").ModelCompressor.from_pretrained_model(
        base
    )
    compressor.compress_model(base)
    base.save_pretrained(tmp_path / "model")
    compressor.update_config(tmp_path / "model")
    model, theirs = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model") for _ in range(2))
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
    bare = logits(theirs, ids)
    if has_run:
        logits(model, ids)
    pool = lora_ops.attach(model, 1, 4)
    pool.load("a", folder)
    expected = logits(peft.PeftModel.from_pretrained(theirs, folder), ids)
    with pool.use(["a", None]):
        torch.testing.assert_close(logits(model, ids), torch.stack([expected[0], bare[1]]), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="quantised"):
        pool.merge("a")
    pool.load("dora", dora)
    expected = logits(with_peft(widened, dora), ids)
    assert (model(ids, adapter_names=["dora"] * 2).logits - expected).norm() < 0.3 * (bare - expected).norm()
    pool.detach()
    torch.testing.assert_close(logits(model, ids), bare)
