"""A file's experts are used, or the load is refused."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import lora_ops
from tests.pool.models import assert_mix_matches_peft, edit_config, pooled, save_adapter, tiny

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:attach left out")

EXPERTS = dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"])


@pytest.mark.parametrize("cause", ["left out by targets", "quantised in another way"])
def test_experts_that_are_not_adapted_refuse_their_tensors(tmp_path, cause):
    save_adapter(model := tiny("gpt_oss"), tmp_path, **EXPERTS)
    for layer in model.model.layers if cause == "quantised in another way" else ():
        for name in ("gate_up_proj", "down_proj"):  # As under MXFP4, they are no parameters any more.
            delattr(layer.mlp.experts, name)
            setattr(layer.mlp.experts, name, object())
    pool = lora_ops.attach(model, 1, 8, ["q_proj", "v_proj"] if cause == "left out by targets" else None)
    with pytest.raises(ValueError, match=r"is for model\.layers\.0\.mlp\.experts, which is not adapted"):
        pool.load("a", tmp_path)


def test_a_targeted_parameter_of_another_module_is_refused(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Bilinear(4, 4, 4))
    model[1].table = nn.Parameter(torch.ones(4, 4))
    save_adapter(model, tmp_path, target_modules=["0"], target_parameters=["1.table"])
    with pytest.raises(ValueError, match="is for 1, which is not adapted"):
        lora_ops.attach(model, 1, 4).load("a", tmp_path)


def test_experts_whose_weights_are_computed_are_not_merged(tmp_path):
    save_adapter(base := tiny("qwen3_moe"), tmp_path, **EXPERTS)
    for layer in base.model.layers:
        parametrize.register_parametrization(layer.mlp.experts, "down_proj", nn.Tanh())
    pool = lora_ops.attach(base, 1, 4)
    pool.load("a", tmp_path)
    with pytest.raises(ValueError, match=r"down_proj of .*experts is computed from others"):
        pool.merge("a")


def unsloth(layout):
    weights = {"down_proj": {"lora_B_layout": layout, "num_experts": 4}}
    return {"lora_A_layout": "grouped_by_expert", "lora_B_layout": "rank_major", "parameters": weights}


def test_unsloth_files_with_pefts_layout_load(tmp_path):
    base = tiny("qwen3_moe")
    plain, marked = (save_adapter(base, tmp_path / name, **EXPERTS) for name in "ab")
    (marked / "adapter_model.safetensors").write_bytes((plain / "adapter_model.safetensors").read_bytes())
    edit_config(marked, lora_B_layout="rank_major", unsloth_fused_expert_lora=unsloth("rank_major"))
    assert_mix_matches_peft(base, [marked], references=[plain])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lora_B_layout": "grouped_by_expert"}, "lora_B_layout = 'grouped_by_expert'"),
        ({"unsloth_fused_expert_lora": unsloth("grouped_by_expert")}, "lora_B_layout = 'grouped_by_expert'"),
        ({"auto_mapping": {"unsloth_fused_expert_lora": unsloth("other")}}, "lora_B_layout = 'other'"),
        ({"unsloth_fused_expert_lora": {"lora_A_layout": "rank_major"}}, "lora_A_layout = 'rank_major'"),
        ({"unsloth_fused_expert_lora": {"parameters": [1]}}, "must be a dict of layouts"),
    ],
)
def test_other_layouts_are_refused(tmp_path, fields, message):
    edit_config(save_adapter(base := tiny("qwen3_moe"), tmp_path, **EXPERTS), **fields)
    with pytest.raises(ValueError, match=message):
        pooled(base, [tmp_path])
