"""`names`, `config`, `state_dict` and `named_parameters`."""

import peft
import pytest
import torch

import lora_ops
from tests.pool.models import assert_matches_peft, read_tensors, save_adapter, tiny

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def test_names_follow_loads_and_unloads(pool, sql):
    pool.create("new")
    pool.load("sql", sql)
    pool.unload("chat")
    assert pool.names() == ["sql", "new"]
    for call in (pool.config, pool.state_dict, pool.named_parameters):
        with pytest.raises(ValueError, match="no adapter is named 'chat'"):
            call("chat")


@pytest.mark.parametrize(
    "fields", [{"use_rslora": True, "lora_dropout": 0.1}, {"use_dora": True, "modules_to_save": ["lm_head"]}]
)
def test_a_state_dict_and_its_config_copy_an_adapter(model, base, pool, tmp_path, fields):
    folder = save_adapter(base, tmp_path, **fields)
    pool.load("a", folder)
    tensors, config = pool.state_dict("a"), pool.config("a")
    torch.testing.assert_close(tensors, read_tensors(folder))
    assert peft.LoraConfig.from_peft_type(**config).lora_dropout == fields.get("lora_dropout", 0)
    pool.load("b", tensors, config=config)
    for tensor in tensors.values():
        tensor.zero_()
    with pool.use(["a", "b"]):
        assert_matches_peft(model, base, [folder, folder])


def test_named_parameters_have_the_state_dicts_keys():
    pool = lora_ops.attach(tiny("qwen3_moe", num_hidden_layers=1), 1, 4)
    pool.create("a", 2)
    named, tensors = dict(pool.named_parameters("a")), pool.state_dict("a")
    assert [id(tensor) for tensor in named.values()] == [id(tensor) for tensor in pool.parameters("a")]
    assert named["base_model.model.model.layers.0.mlp.experts.down_proj.lora_A.weight"].shape == (4, 2, 24)
    for key, parameter in named.items():
        if ".experts." not in key:
            assert torch.equal(parameter.T if key.endswith("embedding_A") else parameter, tensors[key])
