"""Gradient checkpointing where backward has a thread of its own, as on a GPU, and beside other threads."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lora_ops
from lora_ops.pool.training import history
from tests.pool.training.test_gradients import taken_gradients

pytestmark = pytest.mark.parametrize("reentrant", [False, True])

ONE_THREAD = "in one thread"
on_a_gpu = pytest.mark.parametrize("backward_thread", ["autograd's thread"], indirect=True)


class Copy(torch.autograd.Function):
    """Like bitsandbytes' 8-bit layers, it takes a node's number even without gradients."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient


class Model(nn.Module):
    def __init__(self, reentrant, num_slots=2, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)).to(device)
        self.pool = lora_ops.attach(self.blocks.requires_grad_(False), num_slots, 4)
        for name in "ab":
            self.pool.create(name, 4)
        self.trained = [
            nn.init.normal_(tensor, std=0.2) for name in "ab" for tensor in self.pool.parameters(name)
        ]
        self.x, self.reentrant = torch.randn(2, 3, 8, device=device, requires_grad=True), reentrant

    def forward(self, is_checkpointed=True):
        x = Copy.apply(self.x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant) if is_checkpointed else block(x)
        return x.sum()

    def loss(self, names, is_checkpointed=True):
        with self.pool.use(names):
            return self(is_checkpointed)

    def gradients(self, names, is_checkpointed=True):
        self.loss(names, is_checkpointed).backward()
        return taken_gradients(self.trained)


def in_a_new_thread(call, *args):
    """Which counts its nodes from 0, as the others here do."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call, *args).result()


@contextmanager
def serving(model, mode=torch.no_grad):
    """Another thread has run "b", and is still inside its block."""
    with ThreadPoolExecutor(1) as server:
        use = model.pool.use("b")
        server.submit(use.__enter__).result()
        server.submit(mode()(lambda: [Copy.apply(model.blocks[0](model.x)) for _ in range(20)])).result()
        try:
            yield
        finally:
            server.submit(use.__exit__, None, None, None).result()


def assert_each_step_has_its_own_adapters(model):
    for names in (["a", "b"], ["b", None], "a", None, "b"):
        expected = model.gradients(names, False)
        torch.testing.assert_close(model.gradients(names), expected)
        with model.pool.use(names):
            model().backward()
        torch.testing.assert_close(taken_gradients(model.trained), expected)


@pytest.mark.usefixtures("backward_thread")
def test_each_step_has_its_own_adapters(reentrant):
    assert_each_step_has_its_own_adapters(Model(reentrant))


@pytest.mark.gpu
def test_each_step_has_its_own_adapters_on_a_gpu(reentrant):
    assert_each_step_has_its_own_adapters(Model(reentrant, device="cuda"))


@pytest.mark.usefixtures("backward_thread")
def test_training_goes_on_after_a_backward_pass_that_failed(reentrant):
    model = Model(reentrant)
    expected = model.gradients("b", False)
    with model.trained[0].register_hook(mock.Mock(side_effect=MemoryError)), pytest.raises(MemoryError):
        model.gradients("a")
    taken_gradients(model.trained)
    torch.testing.assert_close(model.gradients("b"), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.usefixtures("backward_thread")
def test_a_thread_that_serves_does_not_disturb_it(reentrant, mode):
    model = Model(reentrant)
    with serving(model, mode):
        found = in_a_new_thread(model.gradients, "a")
    torch.testing.assert_close(found, model.gradients("a", False))


@pytest.mark.parametrize("loss_of_history", ["paged out", "forgotten"])
@pytest.mark.usefixtures("backward_thread")
def test_a_serving_threads_adapter_never_stands_in(reentrant, loss_of_history, monkeypatch):
    model = Model(reentrant, num_slots=1 if loss_of_history == "paged out" else 2)
    if loss_of_history == "forgotten":
        monkeypatch.setattr(history, "_MOST_SPANS", 4)
    loss = in_a_new_thread(model.loss, "a")
    with serving(model), pytest.raises(RuntimeError, match="call backward first"):
        loss.backward()


@on_a_gpu
@pytest.mark.usefixtures("backward_thread")
def test_a_second_thread_that_trains_is_refused(reentrant):
    """Its last node comes after its last layer, so only the first thread has ended a state at that number."""
    model = Model(reentrant)

    def step():
        with model.pool.use("b"):
            checkpoint(
                lambda x: model.blocks[0](x).square(), model.x, use_reentrant=reentrant
            ).sum().backward()

    in_a_new_thread(model.loss, "a")
    with pytest.raises(RuntimeError, match=ONE_THREAD):
        in_a_new_thread(step)


@on_a_gpu
@pytest.mark.usefixtures("backward_thread")
def test_another_threads_backward_pass_between_two_nodes_is_refused(reentrant):
    model = Model(reentrant)
    model.trained[0].register_hook(lambda _: in_a_new_thread(model.loss, "b").backward())
    with pytest.raises(RuntimeError, match=f"another thread's backward pass .* {ONE_THREAD}"):
        model.gradients("a")


@pytest.mark.usefixtures("backward_thread")
def test_a_worker_inherits_a_block_that_was_opened_since_its_last_step(reentrant):
    model, found = Model(reentrant), []
    with ThreadPoolExecutor(1) as worker:
        for is_checkpointed in (True, False):
            for name in "abab":
                with model.pool.use(name):
                    loss = worker.submit(contextvars.copy_context().run, model, is_checkpointed).result()
                    worker.submit(loss.backward).result()
                found.append(taken_gradients(model.trained))
    torch.testing.assert_close(found[:4], found[4:])


@pytest.mark.usefixtures("backward_thread")
def test_a_node_made_while_tasks_took_turns_never_gets_another_threads_adapters(reentrant):
    model = Model(reentrant)
    in_a_new_thread(lambda: [model.loss("b") for _ in range(5)])

    def step():
        other, use = contextvars.Context(), model.pool.use("b")
        other.run(use.__enter__)
        try:
            model.loss("a").backward()
        finally:
            other.run(use.__exit__, None, None, None)

    with pytest.raises(RuntimeError, match="another thread or task used them"):
        in_a_new_thread(step)


@pytest.mark.usefixtures("backward_thread")
def test_a_checkpoint_around_a_compiled_function_needs_no_eager_pass_before_it(reentrant):
    model = Model(reentrant)
    compiled = torch.compile(lambda x: model.blocks[0](x), fullgraph=True, backend="aot_eager")
    found = []
    for call in (partial(checkpoint, compiled, use_reentrant=reentrant), model.blocks[0]):
        for name in "ab":
            with model.pool.use(name):
                call(model.x).sum().backward()
            found.append(taken_gradients(model.trained))
    torch.testing.assert_close(found[:2], found[2:])
