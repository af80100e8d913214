"""Adapters on layers that bitsandbytes holds in 4 bits."""

import pytest
import torch

import lora_ops
from tests.pool.models import assert_mix_matches_peft, logits, save_adapters, tiny, tokens, with_peft

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def quantised(repacks, device="cpu"):
    """Some CPUs repack the weights in the first call, and compute in bfloat16 from then on."""
    model = tiny("llama", hidden_size=64, intermediate_size=128, head_dim=16, attention_bias=True)
    for path, old in list(model.model.named_modules()):
        if isinstance(old, torch.nn.Linear):
            biased = old.bias is not None
            new = bnb.nn.Linear4bit(
                old.in_features, old.out_features, biased, torch.float32, quant_type="nf4"
            )
            new.load_state_dict(old.state_dict())
            new.support_avx512bf16_for_cpu &= repacks
            model.model.set_submodule(path, new.to(device))
    model.is_loaded_in_4bit = True
    return model.to(device).eval()


def test_matches_peft(tmp_path):
    base = quantised(repacks=False)
    assert base.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    folders = save_adapters(
        base,
        tmp_path,
        dict(target_modules="all-linear"),
        dict(target_modules=["v_proj", "down_proj"], use_dora=True),
        dict(lora_bias=True, bias="lora_only", modules_to_save=["lm_head"]),
    )
    assert_mix_matches_peft(base, folders)


@pytest.mark.gpu
def test_matches_peft_on_a_gpu(tmp_path):
    folders = save_adapters(
        quantised(repacks=False),
        tmp_path,
        dict(target_modules="all-linear"),
        dict(target_modules=["v_proj", "down_proj"], use_dora=True),
    )
    model, ids = quantised(False, "cuda"), tokens(3).cuda()
    expected = [logits(with_peft(model, folder), ids)[row] for row, folder in enumerate([*folders, None])]
    pool = lora_ops.attach(model, 2, 4)
    for name, folder in zip("ab", folders, strict=True):
        pool.load(name, folder)
    with pool.use(["a", "b", None]):
        torch.testing.assert_close(logits(model, ids), torch.stack(expected), atol=1e-4, rtol=0)


def test_dora_loaded_after_the_first_call(tmp_path):
    base, model, ids = quantised(repacks=False), quantised(repacks=True), tokens(2)
    [folder] = save_adapters(base, tmp_path, dict(target_modules="all-linear", use_dora=True))
    pool = lora_ops.attach(model, 1, 4)
    bare = logits(model, ids)
    pool.load("dora", folder)
    expected = logits(with_peft(base, folder), ids)
    with pool.use("dora"):
        assert (logits(model, ids) - expected).norm() < 0.1 * (bare - expected).norm()
    torch.testing.assert_close(logits(model, ids), bare, atol=1e-4, rtol=0)
