import copy
import inspect
import subprocess
import sys

import accelerate.hooks
import pytest
import torch
from torch import nn

import lora_ops
from tests.pool.models import assert_matches_peft, tokens


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def assorted_layers():
    return nn.ModuleDict(
        {
            "plain": nn.Linear(4, 4),
            "doubled": Doubled(4, 4),
            "hooked": accelerate.hooks.add_hook_to_module(nn.Linear(4, 4), accelerate.hooks.ModelHook()),
            "conv": nn.Conv1d(4, 4, 1),
            "normed": nn.Embedding(4, 4, max_norm=1),
            "relative_attention_bias": nn.Embedding(4, 4),
            "experts": nn.ModuleDict({"up": nn.Linear(4, 4)}),
            "attention": nn.MultiheadAttention(4, 1),
            "wide": nn.Linear(4, 4, dtype=torch.float64),
            "absent": nn.Linear(4, 4, device="meta"),
        }
    )


def test_the_model_keeps_its_state_and_signature(model):
    def state():
        parameters = [id(parameter) for parameter in model.parameters()]
        return list(model.state_dict()), parameters, inspect.signature(model.forward)

    before = state()
    lora_ops.attach(model, 2, 8)
    assert state() == before


def test_detach_leaves_the_model_as_it_was(model, base, pool, sql):
    pool.detach()
    assert [set(vars(module)) for module in model.modules()] == [set(vars(m)) for m in base.modules()]
    assert torch.equal(model(tokens(2)).logits, base(tokens(2)).logits)
    with pytest.raises(ValueError, match="detached"):
        pool.load("sql", sql)
    again = lora_ops.attach(model, 1, 4)
    again.load("sql", sql)
    with again.use("sql"):
        assert_matches_peft(model, base, [sql])


def test_attaching_twice_is_refused(model, pool):
    for part in (model, model.model, nn.Sequential(model), torch.compile(model)):
        with pytest.raises(ValueError, match="already has a pool"):
            lora_ops.attach(part, 2, 8)


def test_a_deep_copy_is_independent(model, base, pool):
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.lm_head.weight)
    with pool.use("sql"):
        assert_matches_peft(twin, base, [None])


@pytest.mark.parametrize(
    "targets", [["q_proj", "self_attn.v_proj"], r".*\.[qv]_proj", {"v_proj", "q_proj", "lm_head"}]
)
def test_targets_limit_what_loads(model, base, sql, chat, targets):
    pool = lora_ops.attach(model, 2, 8, targets)
    pool.load("sql", sql)
    with pool.use(["sql", None]):
        assert_matches_peft(model, base, [sql, None])
    with pytest.raises(ValueError, match=r"_proj, which is not adapted: .* targets"):
        pool.load("chat", chat)


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("conv", "Conv1d is no linear layer"),
        ("normed", "max_norm"),
        ("relative_attention_bias", "distances"),
        ("experts.up", "only the fused experts"),
        ("attention.out_proj", "MultiheadAttention"),
        ("wide", "float64"),
        ("absent", "meta"),
    ],
)
def test_other_layers_are_refused_by_name(target, reason):
    layers = assorted_layers()
    with pytest.raises(ValueError, match=f"{target}.*{reason}"):
        lora_ops.attach(layers, 1, 8, ["plain", target])
    pool = lora_ops.attach(layers, 1, 8)
    with pytest.raises(ValueError, match=f"{target}, which is not adapted.*{reason}"):
        pool.load("a", {f"base_model.model.{target}.lora_A.weight": torch.ones(8, 4)}, config={})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "llama"}, TypeError, "model must be"),
        ({"model": nn.Sequential(nn.ReLU())}, ValueError, "no layer that can be adapted"),
        ({"num_slots": 0}, ValueError, "num_slots must be 1 to"),
        ({"num_slots": 2.0}, TypeError, "num_slots must be an int"),
        ({"max_rank": 513}, ValueError, "max_rank must be 1 to 512"),
        ({"targets": ["q_proj", "proj"]}, ValueError, "'proj' matches no module"),
        ({"targets": "q_proj"}, ValueError, "'q_proj' matches no module"),
        ({"targets": "("}, ValueError, "no regular expression"),
        ({"targets": []}, ValueError, "empty"),
        ({"targets": [3]}, TypeError, "targets must be"),
    ],
)
def test_bad_arguments(model, arguments, error, message):
    with pytest.raises(error, match=message):
        lora_ops.attach(**{"model": model, "num_slots": 2, "max_rank": 8, **arguments})


@pytest.mark.parametrize("name", ["doubled", "hooked"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_layer_keeps_a_forward_of_its_own(name, mode):
    layers, x = assorted_layers(), torch.randn(2, 3, 4)
    expected = layers[name](x) + x * torch.tensor([1, 0]).view(2, 1, 1)
    pool = lora_ops.attach(layers, 1, 8)
    identity = {f"base_model.model.{name}.lora_{matrix}.weight": torch.eye(4) for matrix in "AB"}
    pool.load("a", identity, config={"r": 4, "lora_alpha": 4})
    with mode(), pool.use(["a", None]):
        torch.testing.assert_close(layers[name](x), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_may_write_its_input(mode):
    class Rectified(nn.Linear):
        def forward(self, x):
            return super().forward(x.relu_())

    model, x = nn.Sequential(Rectified(4, 4)), torch.randn(3, 4)
    expected = model(x.clone()) + x.relu()
    pool = lora_ops.attach(model, 1, 8)
    identity = {f"base_model.model.0.lora_{matrix}.weight": torch.eye(4) for matrix in "AB"}
    pool.load("a", identity, config={"r": 4, "lora_alpha": 4})
    with mode(), pool.use("a"):
        torch.testing.assert_close(model(x), expected)


def test_the_memory_is_reported(caplog):
    with caplog.at_level("INFO", "lora_ops"):
        pool = lora_ops.attach(nn.Sequential(nn.Linear(1024, 3072)), num_slots=4, max_rank=16)
    assert "1 layers, 4 slots of rank 16 in 1.0 MiB" in caplog.text
    lora_weights = {"lora_A.weight": torch.ones(2, 1024), "lora_B.weight": torch.ones(3072, 2)}
    pool.load("a", {f"base_model.model.0.{key}": t for key, t in lora_weights.items()}, config={"r": 2})
    pool.create("b", rank=3)
    expected = {"slots": 4 * 16 * 4096 * 4, "parameters": 3 * 4096 * 4, "host": 2 * 4096 * 4}
    assert {place: pool.memory()[place] for place in expected} == pytest.approx(expected, rel=1e-3)


def test_a_cast_after_attach_is_refused(model, pool):
    with pytest.raises(ValueError, match="moved or cast after attach"):
        model.bfloat16()(tokens(1))


def test_importing_needs_neither_peft_nor_transformers():
    code = "import sys, lora_ops; print({'peft', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_slots_that_do_not_fit_name_their_sizes(model, monkeypatch):
    full = torch.full
    monkeypatch.setattr(torch, "full", lambda _, *args, **kwargs: full((2**58,), *args, **kwargs))
    with pytest.raises(torch.OutOfMemoryError, match=r"num_slots = 64: .* num_slots or max_rank"):
        lora_ops.attach(model, 64, 8)
    monkeypatch.undo()
    lora_ops.attach(model, 1, 8)
