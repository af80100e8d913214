"""Each adapter's own dropout."""

import pytest
import torch
from torch import nn

import lora_ops
from tests.pool.models import logits, save_adapter, tokens
from tests.pool.training.test_gradients import frozen, loss_of, taken_gradients
from tests.support.back_ends import DEVICES

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:`gradient_checkpointing_enable`")


def pooled(family, device, num_slots=2, targets=None):
    model = frozen(family, num_hidden_layers=1).to(device).train()
    pool = lora_ops.attach(model, num_slots, 4)
    pool.create("a", 4, targets=targets, dropout=0.3)
    pool.create("b", 4, targets=targets)
    parameters = pool.parameters("a") + pool.parameters("b")
    for parameter in parameters:
        nn.init.normal_(parameter, std=0.05)
    return model, pool, parameters


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "targets"), [("llama", None), ("qwen3_moe", ["experts"])])
def test_it_follows_the_adapter_the_seed_and_the_mode(family, targets, device):
    (model, pool, _), ids, found = pooled(family, device, targets=targets), tokens(3).to(device), []
    with pool.use(["a", "b", None]):
        for seed in (0, 0, 1):
            torch.manual_seed(seed)
            found.append(logits(model, ids))
        plain = logits(model.eval(), ids)
        assert torch.equal(logits(model, ids), plain)
    assert torch.equal(found[0], found[1])
    assert (found[0][0] - found[2][0]).abs().max() > 1e-3
    torch.testing.assert_close(found[0][1:], plain[1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("reentrant", "num_slots"), [(False, 2), (True, 2), (False, 8), (True, 8)])
def test_a_checkpoint_recomputes_with_the_same_masks(reentrant, num_slots, device):
    (model, pool, parameters), found = pooled("llama", device, num_slots), []
    for _ in range(2):
        torch.manual_seed(0)
        with pool.use(["a", "b"]):
            loss = loss_of(model, tokens(2).to(device))
        loss.backward()
        found.append(taken_gradients(parameters))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(*found)


class OwnForward(nn.Linear):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("kind", [nn.Linear, OwnForward])
def test_the_adapter_alone_sees_it_at_its_rate(kind):
    model = nn.Sequential(kind(16, 16, bias=False)).requires_grad_(False)
    pool = lora_ops.attach(model, 1, 16)
    pool.create("a", 16, 16, dropout=0.25)
    for parameter in (model[0].weight, *pool.parameters("a")):
        nn.init.eye_(parameter)
    torch.manual_seed(0)
    with pool.use("a"):
        delta = model(torch.ones(1000, 16)) - 1
    torch.testing.assert_close(delta.unique(), torch.tensor([0, 4 / 3]))
    assert abs((delta == 0).float().mean() - 0.25) < 0.015


def test_a_loaded_adapter_has_it_once_it_is_trained(base, model, pool, tmp_path):
    pool.load("a", save_adapter(base, tmp_path, lora_dropout=0.5))

    def varies():
        with pool.use("a"):
            return not torch.equal(logits(model.train(), tokens(2)), logits(model, tokens(2)))

    assert not varies()
    parameters = pool.parameters("a")
    assert varies()
    assert pool.config("a")["lora_dropout"] == 0.5
    pool.load("a", pool.state_dict("a"), config=pool.config("a") | {"lora_dropout": 0})
    assert not varies()
    assert pool.parameters("a")[0] is parameters[0]
