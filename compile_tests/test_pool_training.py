"""Forward and backward of a whole model as one compiled graph."""

import functools

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

import lora_ops
from tests.pool.models import tokens
from tests.pool.training.test_gradients import frozen, loss_of, taken_gradients
from tests.support.back_ends import DEVICES


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "in_mlp"), [("llama", "up_proj"), ("qwen3_moe", r"gate|experts")])
def test_one_graph_trains_every_assignment(family, in_mlp, device):
    counters.clear()
    model, ids = frozen(family, num_hidden_layers=1).to(device), tokens(3).to(device)
    pool = lora_ops.attach(model, 2, 4, rf".*\.(embed_tokens|v_proj|{in_mlp})")
    for name, rank, targets in (("a", 4, None), ("b", 2, ["v_proj"]), ("c", 3, None)):
        pool.create(name, rank, targets=targets)
    parameters = [own for name in "abc" for own in pool.parameters(name)]
    for parameter in parameters:
        nn.init.normal_(parameter, std=0.05)
    if family == "llama":
        mlp = model.model.layers[0].mlp
        mlp.forward = functools.partial(checkpoint, mlp.forward, use_reentrant=False)
    else:
        model.train().gradient_checkpointing_enable()
    routings = []

    def count_routings(module, _):
        routings.append(sum(node.target is torch.ops.lora.route.default for node in module.graph.nodes))
        return make_boxed_func(module)

    counting = aot_autograd(fw_compiler=count_routings, partition_fn=min_cut_rematerialization_partition)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else counting)
    optimiser = torch.optim.SGD(parameters, lr=1e-3)
    for names in (["a", "b", None], ["c", "c", "a"], "b", None):
        # A compiled checkpoint takes an adapted router, and transformers' attention, for side effects.
        skipping = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=family != "llama")
        with pool.use(names), skipping:
            loss_of(model, ids).backward()
            expected, loss = taken_gradients(parameters), loss_of(compiled, ids)
        loss.backward()
        optimiser.step()
        torch.testing.assert_close(taken_gradients(parameters), expected, atol=1e-4, rtol=1e-4)
    assert counters["stats"]["unique_graphs"] == 1
    assert device == "cuda" or routings[0] == 1

    with pool.use(["a", "b", None]):
        loss = loss_of(compiled, ids)
    with pool.use("c"), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_inside_a_function", [False, True])
@pytest.mark.usefixtures("backward_thread")
def test_a_checkpoint_around_compiled_code_never_takes_other_adapters(reentrant, is_inside_a_function):
    block = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).requires_grad_(False)
    pool, x = lora_ops.attach(block, 2, 4), torch.randn(2, 3, 8, requires_grad=True)
    for name in "ab":
        pool.create(name, 4)
    parameters = [nn.init.normal_(own) for name in "ab" for own in pool.parameters(name)]
    backend = "inductor" if is_inside_a_function and not reentrant else "aot_eager"
    compiled = torch.compile(
        (lambda x: block(x)) if is_inside_a_function else block, fullgraph=True, backend=backend
    )
    with pool.use(["a", "b"]):
        block(x).sum().backward()
        expected = taken_gradients(parameters)
        first, second = (checkpoint(compiled, x, use_reentrant=reentrant).sum() for _ in range(2))
        first.backward()
    torch.testing.assert_close(taken_gradients(parameters), expected)
    with pool.use(["b", "a"]):
        if is_inside_a_function:
            with pytest.raises(RuntimeError, match="recomputing compiled code with other"):
                second.backward()
        else:
            second.backward()
            torch.testing.assert_close(taken_gradients(parameters), expected)


def small_pool():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 16)).requires_grad_(False)
    pool = lora_ops.attach(model, 2, 4)
    pool.create("a", rank=2)
    return model, pool, torch.randn(2, 32)


@pytest.mark.parametrize("is_whole", [False, True], ids=["the optimiser's step", "the whole step"])
def test_a_compiled_step_inside_a_use_is_seen_by_the_next(is_whole):
    def losses(compiled):
        torch.compiler.reset()
        model, pool, x = small_pool()
        optimiser = torch.optim.Adam(pool.parameters("a"), lr=1e-2)
        forward, update = (model, optimiser.step) if is_whole else map(compiled, (model, optimiser.step))

        def step():
            (loss := forward(x).square().sum()).backward()
            update()
            optimiser.zero_grad()
            return loss.detach()

        run = compiled(step) if is_whole else step
        with pool.use("a"):
            return [run() for _ in range(3)]

    expected = losses(lambda function: function)
    assert expected[0] > expected[1] > expected[2]
    found = losses(functools.partial(torch.compile, backend="aot_eager"))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_cuda_graphs_would_read_the_trained_slots_in_place():
    (model, pool, x), marks = small_pool(), []

    def backend(graph, inputs):
        trained = [own for own in inputs if isinstance(own, torch.Tensor) and own.requires_grad]
        marks.extend(getattr(own, "_dynamo_static_input_type", None) for own in trained)
        return graph

    torch.compiler.reset()
    with pool.use("a"):
        torch.compile(model, backend=backend)(x)
    assert marks == ["unguarded"] * 2
