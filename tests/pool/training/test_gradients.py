"""Adapters trained together, against PEFT training each alone."""

import collections
import contextlib
import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lora_ops
from tests.pool.models import logits, read_tensors, save_adapter, save_adapters, tiny, tokens
from tests.support.back_ends import DEVICES

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:`gradient_checkpointing_enable`")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def frozen(family="llama", **fields):
    return tiny(family, **fields).requires_grad_(False)


def loss_of(model, ids):
    """Summed over the sequences, so that an adapter's gradient does not depend on the others' rows."""
    scores = model(input_ids=ids, use_cache=False).logits[:, :-1]
    return F.cross_entropy(scores.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="sum")


def peft_to_train(base, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder, is_trainable=True, torch_device="cpu")


def taken_gradients(parameters):
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return gradients


def assert_same_tensors(folder, model, atol):
    theirs = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    torch.testing.assert_close(read_tensors(folder), theirs, atol=atol, rtol=0)


@pytest.fixture
def trained(request):
    """A model, its pool, and the parameters of "a" and "b", moved off their zeros."""
    model = frozen(getattr(request, "param", "llama"), num_hidden_layers=1)
    pool = lora_ops.attach(model, 2, 4)
    pool.create("a", rank=4)
    pool.create("b", rank=2, alpha=3, targets=["v_proj", "lm_head"])
    parameters = pool.parameters("a") + pool.parameters("b")
    for parameter in parameters:
        nn.init.normal_(parameter, std=0.05)
    return model, pool, parameters


@pytest.mark.parametrize("device", DEVICES)
def test_three_adapters_end_where_peft_ends(device, tmp_path):
    base, ids = frozen(), tokens(6)
    cases = [
        {"r": 2},
        {"r": 8, "target_modules": "all-linear"},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ]
    folders = dict(zip("abc", save_adapters(base, tmp_path, *cases), strict=True))
    optimisers = {
        "a": lambda trained: torch.optim.SGD(trained, lr=3e-3, momentum=0.9),
        "b": lambda trained: torch.optim.AdamW(trained, lr=2e-3, weight_decay=0.1),
        "c": lambda trained: torch.optim.Adam(trained, lr=1e-2),
    }
    # "c" sits out every third step, where momentum and decay must not move it.
    batches = [["a", "b", "c" if step % 3 else None, "b", None, "a"] for step in range(20)]

    model = copy.deepcopy(base).to(device)
    pool = lora_ops.attach(model, 3, 8)
    for name, folder in folders.items():
        pool.load(name, folder)
    ours = [make(pool.parameters(name)) for name, make in optimisers.items()]
    for names in batches:
        with pool.use(names):
            loss = loss_of(model, ids.to(device))
        loss.backward()
        for optimiser in ours:
            optimiser.step()
            optimiser.zero_grad()

    for name, folder in folders.items():
        alone = peft_to_train(base, folder)
        optimiser = optimisers[name]([tensor for tensor in alone.parameters() if tensor.requires_grad])
        for names in (names for names in batches if name in names):
            loss_of(alone, ids[[entry == name for entry in names]]).backward()
            optimiser.step()
            optimiser.zero_grad()
        pool.save(name, tmp_path / name)
        assert_same_tensors(tmp_path / name, alone, atol=1e-4)
        start = read_tensors(folder)
        assert all((t - start[key]).abs().max() > 1e-3 for key, t in read_tensors(tmp_path / name).items())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_moe", {"target_parameters": [*EXPERTS, "gate.weight"], "target_modules": ["embed_tokens"]}),
        ("gpt_oss", {"target_parameters": [*EXPERTS, "router.weight"]}),
        ("gpt2", {"target_modules": ["c_attn", "wpe"]}),
    ],
)
def test_gradients_reach_every_kind_of_layer(family, fields, device, tmp_path):
    base, ids = frozen(family, num_hidden_layers=1), tokens(3)
    base.get_input_embeddings().padding_idx = int(ids[1, 2])
    folder, model = save_adapter(base, tmp_path / "start", **fields), copy.deepcopy(base).to(device)
    pool = lora_ops.attach(model, 2, 4)
    pool.create("other", rank=3)
    pool.load("a", folder)
    alone = peft_to_train(base, folder).eval()
    optimisers = [torch.optim.SGD(trained, lr=0.1) for trained in (pool.parameters("a"), alone.parameters())]
    with pool.use(["other", "a", None]):
        loss_of(model, ids.to(device)).backward()
    loss_of(alone, ids[1:2]).backward()
    for optimiser in optimisers:
        optimiser.step()
    assert all(parameter.grad.abs().max() > 1e-3 for parameter in pool.parameters("a"))
    pool.save("a", tmp_path / "end")
    assert_same_tensors(tmp_path / "end", alone, atol=1e-4)


def test_a_new_adapter_has_no_effect_and_an_absent_one_no_gradient():
    model, ids = frozen(), tokens(2)
    bare, pool = logits(model, ids), lora_ops.attach(model, 2, 8)
    for name in "ab":
        pool.create(name, rank=3, targets=["q_proj", "embed_tokens"])
    with pool.use(["a", None]):
        torch.testing.assert_close(logits(model, ids), bare)
        loss_of(model, ids).backward()
    with pool.use(None):
        loss_of(model, ids).backward()
    assert all(
        tensor.is_leaf and tensor.dtype == torch.float32 and 3 in tensor.shape
        for tensor in pool.parameters("a")
    )
    assert [bool(tensor.grad.any()) for tensor in pool.parameters("a")] == [
        True,
        False,
        False,
        True,
        False,
        True,
    ]
    assert all(tensor.grad is None for tensor in pool.parameters("b"))


def test_steps_inside_one_use_are_seen(trained):
    model, pool, parameters = trained
    optimiser, losses = torch.optim.SGD(parameters, lr=1e-3), []
    with pool.use(["a", "b"]):
        for _ in range(3):
            losses.append(loss_of(model, tokens(2)))
            losses[-1].backward()
            optimiser.step()
        assert losses[0] > losses[1] > losses[2]


def test_a_step_copies_each_adapter_in_few_calls_and_nothing_else(trained):
    model, pool, parameters = trained
    with pool.use(["a", "b"]):
        loss_of(model, tokens(2)).backward()
    torch.optim.SGD(parameters, lr=1e-3).step()
    with torch.profiler.profile() as profile, pool.use(["a", "b"]):
        pass
    calls = collections.Counter(event.name for event in profile.events())
    # The B of "b" is narrower than its slot, so it is copied apart from its A.
    assert (calls["aten::_foreach_copy_"], calls["aten::index_copy_"]) == (3, 0)


def test_a_deep_copy_takes_a_load_that_brings_its_versions_back_to_the_originals():
    model = nn.Sequential(nn.Linear(8, 8)).requires_grad_(False)
    pool, x = lora_ops.attach(model, 2, 4), torch.randn(1, 8)
    pool.create("a", rank=4, alpha=4)
    model, pool = copy.deepcopy((model, pool))
    tensors = {key: torch.randn_like(tensor) for key, tensor in pool.state_dict("a").items()}
    for name in ("a", "fixed"):
        pool.load(name, tensors, config=pool.config("a") | {"lora_alpha": 40})
    with pool.use(["a", "fixed"]):
        torch.testing.assert_close(*model(x.expand(2, 8)))


@pytest.mark.parametrize("is_in_use", [False, True])
def test_a_load_into_a_trained_adapter_brings_its_own_alpha(trained, is_in_use):
    model, pool, _ = trained
    config = pool.config("a") | {"lora_alpha": 40}
    with pool.use("a"):
        before = logits(model, tokens(2))
    with pool.use("a") if is_in_use else contextlib.nullcontext():
        pool.load("a", pool.state_dict("a"), config=config)
    with pool.use("a"):
        after = logits(model, tokens(2))
    pool.load("fixed", pool.state_dict("a"), config=config)
    with pool.use("fixed"):
        assert torch.equal(after, logits(model, tokens(2)))
    assert not torch.allclose(before, after)


def test_paging_keeps_trained_weights(trained):
    model, pool, parameters = trained
    for name in "cd":
        pool.create(name, rank=1)
    with pool.use(["a", "b"]):
        before = logits(model, tokens(2))
    for parameter in parameters:
        parameter.data *= 2
    with pool.use(["a", "b"]):
        after = logits(model, tokens(2))
    with pool.use(["c", "d"]):
        pass
    with pool.use(["b", "a"]):
        assert torch.equal(logits(model, tokens(2).flip(0)).flip(0), after)
    assert not torch.allclose(before, after)


@pytest.mark.parametrize("trained", ["llama", "qwen3_moe"], indirect=True)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("backward_thread")
def test_checkpoints_are_recomputed_with_their_own_adapters(trained, reentrant):
    model, pool, parameters = trained
    batches = [(["a", "b", None], tokens(3)), (["b", "a"], tokens(2, 4))]
    for names, ids in batches:
        with pool.use(names):
            loss_of(model, ids).backward()
    expected = taken_gradients(parameters)

    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    for enclosing in (None, "b"):
        losses = []
        for names, ids in batches:
            with pool.use(names):
                losses.append(loss_of(model, ids))
        with pool.use(enclosing):
            before = logits(model, tokens(4))
            sum(losses).backward()
            assert torch.equal(logits(model, tokens(4)), before)
        torch.testing.assert_close(taken_gradients(parameters), expected)


@pytest.mark.parametrize("change", ["page", "unload", "step"])
@pytest.mark.usefixtures("backward_thread")
def test_backward_after_the_slots_changed_is_refused(trained, change):
    model, pool, parameters = trained
    pool.create("c", rank=1)
    model.train().gradient_checkpointing_enable()
    with pool.use(["a", "b"]):
        loss = loss_of(model, tokens(2))
    if change == "unload":
        pool.unload("a")
    elif change == "step":
        nn.init.zeros_(parameters[0])
    message = "call backward first" if change == "unload" else "modified by an inplace operation"
    with pool.use("c" if change == "page" else "b"), pytest.raises(RuntimeError, match=message):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.usefixtures("backward_thread")
def test_any_checkpoint_is_recomputed_with_its_own_adapters(trained, reentrant):
    """A loss that bypasses the model's outputs, and nested checkpoints of the head, before another pass."""
    model, pool, parameters = trained
    features, found = [], []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
    for call in (lambda function, x: function(x), functools.partial(checkpoint, use_reentrant=reentrant)):
        with pool.use(["a", "b"]):
            model(tokens(2), use_cache=False)
            first = call(functools.partial(call, model.lm_head), features[-1]).square().sum()
        with pool.use(["b", "a"]):
            second = loss_of(model, tokens(2))
        (first + second).backward()
        found.append(taken_gradients(parameters))
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(*found)


def test_a_use_inside_a_checkpoint_is_refused(trained):
    model, pool, _ = trained
    loss = checkpoint(pool.use("a")(loss_of), model, tokens(2), use_reentrant=False)
    with pytest.raises(RuntimeError, match="cannot be entered in a checkpointed function"):
        loss.backward()


def test_gradients_can_be_switched_on_inside_use_and_cleared_through_the_model(trained):
    model, pool, parameters = trained
    with torch.no_grad(), pool.use(["a", "b"]), torch.enable_grad():
        loss_of(model, tokens(2)).backward()
        twin = copy.deepcopy(model)
    assert all(parameter.grad.any() for parameter in parameters)
    twin.zero_grad()
    assert parameters[0].grad is not None
    with pytest.warns(UserWarning, match="'a' are being cleared, and no optimiser"):
        model.zero_grad()
    assert all(parameter.grad is None for parameter in parameters)
    assert torch.equal(logits(twin, tokens(3)), logits(model, tokens(3)))


def test_a_fused_step_before_backward_is_refused(trained):
    model, pool, parameters = trained
    with pool.use(["a", "b"]):
        first, second = loss_of(model, tokens(2)), loss_of(model, tokens(2))
    first.backward()
    torch.optim.AdamW(parameters, fused=True).step()
    with pytest.raises(RuntimeError, match="parameters were changed"):
        second.backward()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"r": 2}, "other ranks"),
        ({"target_modules": ["o_proj"]}, "other targets"),
        ({"lora_bias": True}, "lora_bias"),
    ],
)
def test_a_load_that_would_orphan_an_optimiser_is_refused(base, pool, tmp_path, fields, cause):
    parameters = pool.parameters("sql")
    with pytest.raises(ValueError, match=cause):
        pool.load("sql", save_adapter(base, tmp_path, **fields))
    assert pool.parameters("sql")[0] is parameters[0]


def test_a_failed_backward_leaves_nothing_behind(trained):
    model, pool, parameters = trained
    bare = logits(model, tokens(3))
    parameters[0].register_hook(lambda _: 1 / 0)
    with pool.use(["a", "b"]):
        loss = loss_of(model, tokens(2))
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert torch.equal(logits(model, tokens(3)), bare)


@pytest.mark.parametrize("device", DEVICES)
def test_float32_adapters_on_a_bfloat16_base_under_autocast(device, tmp_path):
    base, ids = frozen().bfloat16(), tokens(2)
    folder = save_adapter(copy.deepcopy(base).float(), tmp_path, target_modules="all-linear")
    models = [peft_to_train(each, folder) for each in (copy.deepcopy(base).float(), base)]
    loss_of(models[0], ids).backward()
    with torch.autocast("cpu", torch.bfloat16):
        loss_of(models[1], ids).backward()
    exact, theirs = (
        torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]) for each in models
    )

    pool = lora_ops.attach(base.to(device), 1, 4)
    pool.load("a", folder)
    parameters = pool.parameters("a")
    with pool.use("a"), torch.autocast(device, torch.bfloat16):
        loss = loss_of(base, ids.to(device))
    loss.backward()
    ours = torch.cat([parameter.grad.flatten() for parameter in parameters]).cpu()
    assert ours.dtype == torch.float32
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()


def test_a_load_into_a_trained_adapter_resumes_it_exactly(tmp_path):
    pool = lora_ops.attach(frozen().bfloat16(), 1, 4)
    pool.create("a", rank=4)
    parameters = pool.parameters("a")
    saved = [parameter.detach().clone() for parameter in parameters]
    pool.save("a", tmp_path)
    for parameter in parameters:
        nn.init.ones_(parameter)
    pool.load("a", tmp_path)
    assert all(new is old for new, old in zip(pool.parameters("a"), parameters, strict=True))
    assert all(map(torch.equal, parameters, saved))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(base, pool, tmp_path, fields, cause):
    pool.load("a", save_adapter(base, tmp_path, **fields))
    with pytest.raises(ValueError, match=f"'a' cannot be trained.*{cause}"):
        pool.parameters("a")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "sql"}, ValueError, "named 'sql' already"),
        ({"name": 1}, TypeError, "name must be"),
        ({"rank": 17}, ValueError, "rank must be 1 to 16"),
        ({"alpha": "8"}, TypeError, "alpha must be a number"),
        ({"alpha": float("nan")}, ValueError, "alpha must be finite"),
        ({"targets": ["norm"]}, ValueError, "'norm' matches no layer"),
    ],
)
def test_bad_arguments(pool, arguments, error, message):
    with pytest.raises(error, match=message):
        pool.create(**{"name": "new", **arguments})
    with pytest.raises(ValueError, match="no adapter is named 'new'"):
        pool.parameters("new")
