"""DoRA and `trainable_token_indices` in a mixed batch, against PEFT training the adapter alone."""

import copy

import peft
import pytest
import torch
from torch import nn

import lora_ops
from tests.pool.models import logits, save_adapter, tokens, with_peft
from tests.pool.training.test_gradients import frozen, loss_of
from tests.support.back_ends import DEVICES

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:attach left out")

DORA = {"use_dora": True, "target_modules": ["q_proj", "down_proj"]}
IDS = tokens(4)
# With the padding token, whose embedding is not trained.
TOKENS = [0, *IDS[0, :3].unique().tolist()]
ROWS = {"target_modules": ["q_proj"], "trainable_token_indices": TOKENS}
TIED = {"tie_word_embeddings": True}
CASES = {
    "dora": (DORA, {}),
    "dora with biases": (DORA, {"attention_bias": True, "mlp_bias": True}),
    "dora on both ends": (DORA | {"target_modules": ["embed_tokens", "lm_head"]}, {}),
    "tokens": (ROWS | {"modules_to_save": ["lm_head"]}, {}),
    "tied tokens": (ROWS, TIED),
    "tied tokens and lora": (ROWS | {"target_modules": ["q_proj", "lm_head"]}, TIED),
    "other tokens": (
        ROWS | {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": IDS[0, 3:].tolist()}},
        TIED,
    ),
    "both": (ROWS | DORA, TIED),
}


def base_model(**fields):
    base = frozen(num_hidden_layers=1, **fields)
    for path, parameter in base.named_parameters():
        if path.endswith("bias"):
            nn.init.normal_(parameter)
    return base


def train(parameters, loss, steps=3):
    optimizer = torch.optim.SGD(parameters, 1e-2)
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_same(pool, theirs, atol=1e-5):
    expected = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
    torch.testing.assert_close(pool.state_dict("a"), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_a_new_adapter_ends_where_peft_ends(case, device, tmp_path):
    fields, model_fields = CASES[case]
    base, config, ids = base_model(**model_fields), peft.LoraConfig(r=2, **fields), IDS.clone()
    ids[0, -2] = 0
    model = copy.deepcopy(base).to(device)
    # Spare slots take another path through the backward pass.
    pool = lora_ops.attach(model, 8 if "tied" in case or "biases" in case else 3, 4)
    pool.create("a", config=config)
    pool.create("other", config=config)
    pool.create("plain", 4)
    theirs = peft.get_peft_model(copy.deepcopy(base), config)
    start = pool.state_dict("a")
    random = {key: tensor for key, tensor in start.items() if "lora_A" in key or "embedding_B" in key}
    peft.set_peft_model_state_dict(
        theirs, peft.get_peft_model_state_dict(theirs, save_embedding_layers=False) | random
    )
    assert_same(pool, theirs)

    def mixed_loss():
        with pool.use(["a", "plain", None, "other"]):
            return loss_of(model, ids.to(device))

    train([parameter for name in pool.names() for parameter in pool.parameters(name)], mixed_loss)
    train(
        [parameter for parameter in theirs.parameters() if parameter.requires_grad],
        lambda: loss_of(theirs, ids[:1]),
    )
    assert_same(pool, theirs, 2e-5)
    assert all((pool.state_dict("a")[key] - start[key]).abs().max() > 1e-3 for key in start.keys() - random)
    pool.save("a", tmp_path)
    torch.testing.assert_close(logits(with_peft(base, tmp_path), ids), logits(theirs, ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", ["dora with biases", "both"])
def test_a_loaded_adapter_trains_and_a_load_resumes_it_exactly(case, tmp_path):
    fields, model_fields = CASES[case]
    base = base_model(**model_fields)
    folder = save_adapter(base, tmp_path / "start", save_embedding_layers=False, **fields)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder, is_trainable=True)
    pool = lora_ops.attach(base, 1, 8)
    pool.load("a", folder)
    parameters = pool.parameters("a")
    with pool.use("a"):
        train(parameters, lambda: loss_of(base, IDS), 1)
        pool.save("a", tmp_path / "middle")
        train(parameters, lambda: loss_of(base, IDS), 1)
    train([tensor for tensor in theirs.parameters() if tensor.requires_grad], lambda: loss_of(theirs, IDS), 2)
    assert_same(pool, theirs, 2e-5)
    end = pool.state_dict("a")
    pool.load("a", tmp_path / "middle")
    with pool.use("a"):
        train(parameters, lambda: loss_of(base, IDS), 1)
    torch.testing.assert_close(pool.state_dict("a"), end, atol=0, rtol=0)


@pytest.mark.parametrize("num_slots", [2, 8])
def test_dora_with_dropout_has_pefts_gradients_under_the_same_mask(num_slots):
    base = nn.Sequential(nn.Linear(16, 8)).requires_grad_(False)
    config = peft.LoraConfig(r=2, target_modules=["0"], use_dora=True, lora_dropout=0.4)
    theirs = peft.get_peft_model(copy.deepcopy(base), config)
    pool = lora_ops.attach(base, num_slots, 4)
    pool.create("a", config=config)
    pool.create("plain", 2, dropout=0.4)
    for parameter in pool.parameters("a") + pool.parameters("plain"):
        nn.init.normal_(parameter)
    peft.set_peft_model_state_dict(theirs, pool.state_dict("a"))
    x = torch.randn(3, 5, 16)
    torch.manual_seed(0)
    mask = (torch.rand(x.shape) >= 0.4)[:1] / 0.6
    theirs.base_model.model[0].lora_dropout["default"].forward = lambda x: x * mask
    torch.manual_seed(0)
    with pool.use(["a", "plain", None]):
        y = base(x)
        assert not torch.allclose(y[1], base.eval()(x)[1], atol=1e-2)
    torch.testing.assert_close(y[2], base(x)[2])
    train(pool.parameters("a"), lambda: y.square().mean(), 1)
    train(
        [tensor for tensor in theirs.parameters() if tensor.requires_grad],
        lambda: theirs(x[:1]).square().mean() / 3,
        1,
    )
    assert_same(pool, theirs)


def test_both_compile_as_one_graph():
    model = base_model(**TIED, attention_bias=True)
    pool = lora_ops.attach(model, 2, 4)
    pool.create("a", config=peft.LoraConfig(r=2, **ROWS | DORA))
    gradients = []
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        with pool.use(["a", None, "a", None]):
            gradients.append(torch.autograd.grad(loss_of(run, IDS), pool.parameters("a")))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            ROWS | {"target_modules": ["embed_tokens"]},
            "changes model.embed_tokens, so leave that out of the targets",
        ),
        (ROWS | {"modules_to_save": ["lm_head"]}, "changes lm_head, so leave that out of modules_to_save"),
        (ROWS | DORA | {"target_modules": ["lm_head"]}, "in lm_head together with DoRA"),
        (ROWS | {"trainable_token_indices": [3, 3]}, "repeats a token"),
        (ROWS | {"trainable_token_indices": [400]}, "call resize_token_embeddings before attach"),
        (ROWS | {"trainable_token_indices": list(range(257))}, "the limit is 256"),
        (ROWS | {"trainable_token_indices": {"typo": [3]}}, "matches no module typo"),
        (ROWS | {"trainable_token_indices": {"model.norm": [3]}}, "neither an embedding nor"),
    ],
)
def test_tokens_that_peft_could_not_load_or_the_slots_not_hold_are_refused(fields, message):
    model = base_model(**TIED)
    nn.init.normal_(model.resize_token_embeddings(300, mean_resizing=False).weight)
    pool = lora_ops.attach(model, 1, 4)
    with pytest.raises(ValueError, match=message):
        pool.create("a", config={"r": 2} | fields)
    assert pool.names() == []


def test_dora_on_experts_is_refused():
    pool = lora_ops.attach(frozen("qwen3_moe", num_hidden_layers=1), 1, 4)
    with pytest.raises(ValueError, match=r"PEFT cannot run use_dora on .*experts"):
        pool.create("a", config={"r": 2} | DORA)
