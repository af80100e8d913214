"""Models that would silently drop or mix adapters, and changes to a model after `attach`."""

import contextlib
import copy
from types import MethodType
from unittest import mock

import accelerate
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lora_ops
from lora_ops.pool.layers import changes
from lora_ops.pool.store.memory import SlotMemory
from tests.pool.choice.test_tokens import close
from tests.pool.models import assert_matches_peft, llama, pooled, save_adapter, tokens, with_peft

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:`gradient_checkpointing_enable`")


def with_random_adapter(model, targets=None):
    pool = lora_ops.attach(model.requires_grad_(False), 1, 4, targets)
    pool.create("a", rank=4, alpha=4)
    for parameter in pool.parameters("a"):
        nn.init.normal_(parameter, std=0.3)
    return pool


@torch.no_grad()
def test_pytorchs_encoder_keeps_its_adapters_in_eval_mode():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model, x, padding = nn.TransformerEncoder(layer, 1), torch.randn(2, 5, 16), torch.eye(2, 5).flip(1) > 0
    padding[1] = False
    pool = with_random_adapter(model, ["linear1"])
    with pool.use(["a", None]):
        close(*(model.train(mode)(x, src_key_padding_mask=padding) for mode in (False, True)))
    pool.detach()
    assert model.use_nested_tensor
    assert model.layers[0].activation_relu_or_gelu


class Recurrent(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.rnn, self.mlp = nn.GRU(16, 16, batch_first=batch_first), nn.Sequential(nn.Linear(16, 16))

    def forward(self, x):
        return self.mlp(self.rnn(x if self.rnn.batch_first else x.transpose(0, 1))[0])


@pytest.mark.parametrize("batch_first", [False, True])
def test_as_many_tokens_as_names_are_refused_only_where_time_may_come_first(batch_first):
    pool, x = with_random_adapter(model := Recurrent(batch_first), ["mlp.0"]), torch.randn(2, 2, 16)
    with pool.use("a"):
        expected = model(x)
    close(model(x, adapter_names=["a", "a"]), expected)
    if batch_first:
        close(model(x, adapter_names=["a", None])[0], expected[0])
    else:
        with pytest.raises(ValueError, match="got as many tokens as sequences"):
            model(x, adapter_names=["a", None])


def test_tokens_first_are_not_taken_for_sequences():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0), torch.randn(2, 2, 16)
    pool = with_random_adapter(layer, ["linear1"])
    with pool.use("a"):
        expected = layer(x)
    close(layer(x, adapter_names=["a", "a"]), expected)
    with pytest.raises(ValueError, match="linear1 got rows without a dimension of sequences first"):
        layer(x, adapter_names=["a", None])


def test_a_layer_that_is_never_called_is_left_out_by_name():
    model = transformers.MambaModel(
        transformers.MambaConfig(vocab_size=8, hidden_size=16, num_hidden_layers=2)
    )
    with pytest.raises(ValueError, match="dt_proj: MambaMixer reads its weight without calling it"):
        lora_ops.attach(model, 1, 4, ["dt_proj"])
    with pytest.warns(UserWarning, match=r"layers\.\*\.mixer\.dt_proj \(2\): MambaMixer reads") as caught:
        lora_ops.attach(model, 1, 4)
    assert len(caught) == 1


class SometimesFused(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4, bias=False)

    def forward(self, x, is_fused):
        return F.linear(x, self.head.weight) if is_fused else self.head(x)


class ReadsInAHelper(SometimesFused):
    def project(self, x):
        return F.linear(x, self.head.weight)

    def forward(self, x, is_fused):
        return self.project(x) if is_fused else self.head(x)


class ReadsInAProperty(SometimesFused):
    @property
    def matrix(self):
        return self.head.weight.T

    def forward(self, x, is_fused):
        return x @ self.matrix if is_fused else self.head(x)


class ReadsAGrandchild(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential()
        self.inner.head = nn.Linear(4, 4, bias=False)

    def forward(self, x, is_fused):
        return F.linear(x, self.inner.head.weight) if is_fused else self.inner(x)


@pytest.mark.parametrize("kind", [SometimesFused, ReadsInAHelper, ReadsInAProperty, ReadsAGrandchild])
def test_a_call_that_only_reads_the_weight_is_refused(kind):
    model, x = kind(), torch.randn(2, 4)
    pool = with_random_adapter(model)
    with pool.use("a"):
        adapted = model(x, False)
        with pytest.raises(ValueError, match="head reads its weight without calling it"):
            model(x, True)
    assert not torch.allclose(model(x, True), adapted)


def test_a_weight_that_only_a_helper_reads_is_no_target():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 4, bias=False)

        project = ReadsInAHelper.project

    with pytest.raises(ValueError, match="head: Parent reads its weight without calling it"):
        lora_ops.attach(Parent(), 1, 4)


@pytest.mark.parametrize("is_cross", [False, True])
def test_fused_projections_do_not_drop_an_adapter(is_cross):
    attention = pytest.importorskip("diffusers.models.attention_processor").Attention(
        8, 8 if is_cross else None
    )
    pool = with_random_adapter(attention, ["to_q", "to_v"])
    pool.create("queries", rank=4, targets=["to_q"])
    attention.fuse_projections()
    with pytest.raises(ValueError, match="is no longer called, since fuse_qkv_projections"), pool.use("a"):
        pass
    with (
        contextlib.nullcontext() if is_cross else pytest.raises(ValueError, match="to_q is no longer called")
    ):
        attention(torch.randn(1, 2, 8), adapter_names=["queries"])


def test_a_tensor_parallel_model_is_refused_by_name(model):
    model._tp_size = 2
    with pytest.raises(ValueError, match="loaded with tp_size = 2"):
        lora_ops.attach(model, 1, 4)


def test_a_model_that_fsdp_has_sharded_gets_slots_of_its_dtype(model, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        fully_shard(model.bfloat16(), mesh=init_device_mesh("cpu", (1,)))
        pool = lora_ops.attach(model, 1, 4, ["q_proj"])
    finally:
        torch.distributed.destroy_process_group()
    assert pool.memory()["slots"] == lora_ops.attach(llama().bfloat16(), 1, 4, ["q_proj"]).memory()["slots"]


def test_offloaded_layers_are_named_and_the_others_work(model, base, sql, tmp_path):
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    accelerate.dispatch_model(
        model,
        places | {"model.layers.0": "cpu", "model.layers.1": "disk"},
        "cpu",
        offload_dir=tmp_path / "disk",
    )
    with pytest.warns(UserWarning, match=r"model\.layers\.1\.self_attn\.q_proj.*offloaded"):
        pool = lora_ops.attach(model, 1, 4)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.q_proj.*offloaded"):
        pool.load("sql", sql)
    folder = save_adapter(base, tmp_path / "first", layers_to_transform=[0], modules_to_save=["model.norm"])
    pool.load("first", folder)
    with pool.use(["first", None]):
        assert_matches_peft(model, base, [folder, None])


@pytest.mark.gpu
def test_a_model_on_several_devices(model, base, chat, tmp_path):
    """With one GPU, the CPU stands in for the second."""
    second = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    model.cuda()
    for module in (model.model.layers[1], model.model.norm, model.lm_head):
        hook = accelerate.hooks.AlignDevicesHook(second, place_submodules=True)
        accelerate.hooks.add_hook_to_module(module, hook)
    head = save_adapter(
        base, tmp_path, target_modules=["lm_head", "v_proj"], use_dora=True, modules_to_save=["model.norm"]
    )
    pool, ids = lora_ops.attach(model, 2, 8), tokens(2)
    pool.load("chat", chat)
    pool.load("head", head)
    parameters = pool.parameters("chat")
    came = model(ids.cuda(), adapter_names=["chat", "head"], use_cache=False).logits.cpu()
    close(
        came,
        torch.cat([with_peft(base, saved)(ids[row, None]).logits for row, saved in enumerate([chat, head])]),
    )
    came.square().sum().backward()
    assert len({parameter.device for parameter in parameters}) == 2
    assert all(parameter.grad.any() for parameter in parameters)


def test_a_replaced_layer_is_refused_only_to_adapters_that_use_it(model, base, pool, sql, tmp_path):
    pool.load("head", save_adapter(base, tmp_path, target_modules=["lm_head"]))
    model.model.layers[0].self_attn.q_proj = nn.Sequential(model.model.layers[0].self_attn.q_proj)
    with pool.use("head"):
        model.resize_token_embeddings(104, mean_resizing=False)
        with pytest.raises(ValueError, match="lm_head was replaced after attach"):
            model(tokens(1))
    close(model(tokens(1), adapter_names=["sql"]).logits[..., :96], with_peft(base, sql)(tokens(1)).logits)


@pytest.mark.parametrize("change", ["remove", "replace", "append"])
def test_a_layer_that_accelerate_takes_back_is_refused_until_it_is_attached_again(model, base, sql, change):
    hooks, layer = pytest.importorskip("accelerate.hooks"), model.model.layers[1].self_attn.v_proj
    hooks.add_hook_to_module(layer, hooks.ModelHook())
    (pool := lora_ops.attach(model, 1, 4)).load("sql", sql)
    if change == "remove":
        hooks.remove_hook_from_module(layer)
    else:
        hooks.add_hook_to_module(layer, hooks.ModelHook(), append=change == "append")
    with pytest.raises(ValueError, match=r"the forward of .*1.self_attn.v_proj was replaced"):
        model(tokens(1), adapter_names=["sql"])
    pool.detach()
    (pool := lora_ops.attach(model, 1, 4)).load("sql", sql)
    with pool.use("sql"):
        assert_matches_peft(model, base, [sql])


def test_a_model_whose_hooks_are_all_removed_is_refused(model, base, sql):
    hooks = pytest.importorskip("accelerate.hooks")
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    (pool := lora_ops.attach(model, 1, 4)).load("sql", sql)
    for served in (model, copy.deepcopy(model)):
        close(served(tokens(1), adapter_names=["sql"]).logits, with_peft(base, sql)(tokens(1)).logits)
    hooks.remove_hook_from_module(model, recurse=True)
    with pytest.raises(ValueError, match="was replaced after attach"):
        model(tokens(1), adapter_names=["sql"])
    pool.detach()
    close(model(tokens(1)).logits, base(tokens(1)).logits)


def test_a_forward_that_wraps_ours_is_served_and_one_that_skips_it_is_refused(model, base, pool, sql):
    layer = model.model.layers[1].self_attn.v_proj
    ours = layer.forward
    with pool.use("sql"):
        for wrapper in (lambda x: ours(x), MethodType(lambda _, x: ours(x), layer)):
            layer.forward = wrapper
            assert_matches_peft(model, base, [sql])
        layer.forward = MethodType(nn.Linear.forward, layer)
        with pytest.raises(ValueError, match=r"the forward of .*v_proj was replaced"):
            model(tokens(1))


@pytest.mark.parametrize("part", [np.s_[:], np.s_[5], np.s_[:, 7], np.s_[5, 7]])
def test_dora_notices_a_write_through_data(base, tmp_path, part):
    model, _ = pooled(base, [save_adapter(base, tmp_path, use_dora=True)])
    model.model.layers[1].self_attn.v_proj.weight.data[part] += 0.5
    with pytest.raises(ValueError, match=r"v_proj have changed since .* load it again"):
        model(tokens(1), adapter_names=[str(tmp_path)])


def test_a_call_reads_the_base_once_for_all_dora_adapters_and_a_lone_layer_does_not(base, tmp_path):
    folders = [save_adapter(base, tmp_path / name, use_dora=True) for name in "ab"]
    model, pool = pooled(base, folders)
    with (
        pool.use(list(map(str, folders))),
        mock.patch.object(changes, "_digest", wraps=changes._digest) as read,
    ):
        model.model.layers[0].self_attn.q_proj(torch.ones(2, 1, 32))
        assert read.call_count == 0
        model.generate(tokens(2), max_new_tokens=3)
        assert read.call_count == 4


@torch.no_grad()
def test_an_adapter_that_a_captured_graph_would_cut_short_is_refused(model, base, pool, sql, tmp_path):
    def capture():
        with mock.patch.object(SlotMemory, "is_capturing", return_value=True):
            model(tokens(1))

    capture()
    pool.load("dora", dora := save_adapter(base, tmp_path, use_dora=True))
    with pytest.raises(RuntimeError, match=r"would leave out the DoRA.* of 'dora'"), pool.use("dora"):
        pass
    with pool.use("sql"):
        with pytest.raises(RuntimeError, match="capture every graph again"):
            pool.load("sql", dora)
        assert_matches_peft(model, base, [sql])
    capture()
    with pool.use("dora"):
        assert_matches_peft(model, base, [dora])


@pytest.mark.parametrize("assign", [False, True])
def test_dora_notices_another_base(base, tmp_path, assign):
    model, pool = pooled(base, [save_adapter(base, tmp_path, use_dora=True)])
    name, other = str(tmp_path), {key: 2 * value for key, value in base.state_dict().items()}
    model.load_state_dict(base.state_dict())
    with pool.use(name):
        assert_matches_peft(model, base, [tmp_path])
    model.load_state_dict(other, assign=assign)
    for call in (pool.state_dict, pool.merge, lambda name: model(tokens(1), adapter_names=[name])):
        with pytest.raises(ValueError, match=r"q_proj have changed since .* load it again"):
            call(name)
    pool.load(name, tmp_path)
    reference = llama()
    reference.load_state_dict(other)
    with pool.use(name):
        assert_matches_peft(model, reference, [tmp_path])


@pytest.mark.parametrize("reentrant", [False, True])
def test_detach_before_a_checkpointed_backward_is_refused(model, reentrant):
    pool = with_random_adapter(model, ["v_proj"])
    parameters, plain = pool.parameters("a"), model(tokens(1), adapter_names=["a"]).logits.sum()
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    checkpointed = model(tokens(1), adapter_names=["a"]).logits.sum()
    pool.detach()
    plain.backward()
    assert all(parameter.grad.any() for parameter in parameters)
    with pytest.raises(RuntimeError, match="detached before" if reentrant else "checkpoint"):
        checkpointed.backward()


def test_a_batch_that_shrinks_during_generate_is_refused(model, pool):
    def drop_half(model, input_ids, **_):
        model(input_ids)
        model(input_ids[:2])

    with pool.use(["sql", "chat"]), pytest.raises(ValueError, match="a batch of 2"):
        model.generate(tokens(2), num_beams=2, max_new_tokens=1, custom_generate=drop_half)
