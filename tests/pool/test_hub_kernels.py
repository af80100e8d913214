"""transformers rebinds the forwards of a loaded model's norms in `train()` and `eval()`."""

import copy

import accelerate.hooks
import pytest
import torch
import transformers
from torch import nn

import lora_ops
from tests.pool.models import assert_matches_peft, save_adapter, tokens

kernels = pytest.importorskip("kernels")


class Norm(nn.Module):
    def forward(self, hidden_states):
        self.used_kernel = True
        return type(self).forward(self, hidden_states)


class Repository:
    """Gives a kernel as one on the Hub does."""

    layer_name = "Norm"

    def load(self):
        return Norm


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    base.save_pretrained(folder / "base")
    return folder / "base", save_adapter(base, folder / "adapter", modules_to_save=["norm"])


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("mode", [None, kernels.Mode.INFERENCE, kernels.Mode.TRAINING])
def test_a_replaced_norm_is_served_over_the_kernel_of_each_mode(base, folders, mode, is_hooked):
    mapping = {"RMSNorm": {"cpu": {mode: Repository()}}} if mode else {}
    with kernels.use_kernel_mapping(mapping):
        model = transformers.AutoModelForCausalLM.from_pretrained(folders[0])
        norm = model.model.norm
        if is_hooked:
            accelerate.hooks.add_hook_to_module(norm, accelerate.hooks.ModelHook())
        (pool := lora_ops.attach(model, 1, 4)).load("a", folders[1])
        for is_training in (False, True, False, True):
            model.train(is_training)
            with pool.use("a"):
                assert_matches_peft(model, base, [folders[1]])
            norm.used_kernel = False
            with pool.use(None):
                assert_matches_peft(model, base, [None])
            # A kernel for training also serves inference.
            assert norm.used_kernel == (mode == kernels.Mode.TRAINING or (bool(mode) and not is_training))
        twin = copy.deepcopy(model).eval()
        logits = [each(tokens(1), adapter_names=["a"]).logits for each in (twin, model)]
        torch.testing.assert_close(*logits)
        pool.detach()
        assert_matches_peft(model, base, [None])
