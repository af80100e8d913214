"""Plain LoRA trains by a shorter way to its launchers than `lora_ops.linear` takes."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import lora_ops
from lora_ops import _compat
from lora_ops.ops import fixed_adapters
from tests.support.back_ends import TRITON_BACK_ENDS, needs_triton, patched, running_on

pytestmark = needs_triton

NAMES = ["a", None, "b", "a"]


def trained_pool(inputs=32, dtype=torch.float32, device="cpu"):
    """Rows with no adapter and ranks below the slots' leave parts of hidden unwritten."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(inputs, 48), nn.Linear(48, 16, bias=False)).requires_grad_(False)
    pool = lora_ops.attach(model.to(device, dtype), 3, 32)
    for name, rank in (("a", 3), ("b", 20)):
        pool.create(name, rank=rank, alpha=rank)
        for parameter in pool.parameters(name):
            parameter.data.normal_(std=0.1)
    return model, pool


def gradients(model, pool, x, forward=None):
    with pool.use(NAMES):
        y = (forward or model)(x)
    return y, torch.autograd.grad(y.square().sum(), [*pool.parameters("a"), *pool.parameters("b")])


@contextmanager
def only_the_short_way():
    """New memory is also full of NaN, which no result may show."""

    def allocator_for(device):
        def allocate(shape, strides, dtype):
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            return tensor.fill_(torch.nan if dtype.is_floating_point else 255)

        return allocate

    with (
        patched(_compat, "allocator_for", allocator_for),
        mock.patch("lora_ops.pool.layers.linear.linear", side_effect=AssertionError("the long way")),
        mock.patch("lora_ops.ops.autograd.linear_gradients", side_effect=AssertionError("the long way back")),
    ):
        yield


@pytest.mark.parametrize("back_end", TRITON_BACK_ENDS)
@pytest.mark.parametrize(
    ("inputs", "tokens", "dtype"),
    [(32, 1, torch.float32), (2048, 2, torch.float16), (64, 80, torch.bfloat16)],
)
def test_it_gives_the_bits_of_the_long_way(back_end, inputs, tokens, dtype):
    with running_on(back_end) as device, torch.autocast(device, dtype, enabled=dtype == torch.bfloat16):
        model, pool = trained_pool(inputs, dtype, device)
        x = torch.randn(4, tokens, inputs, dtype=dtype, device=device) / 8
        with mock.patch.object(fixed_adapters.FixedAdapters, "trained_linear", return_value=None):
            expected = gradients(model, pool, x)
        with only_the_short_way():
            torch.testing.assert_close(gradients(model, pool, x), expected, atol=0, rtol=0)


def in_another_layout(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor.clone()


@pytest.mark.parametrize("how", ["copied", "hooked", "checkpoint", "recomputed the long way"])
def test_it_gives_the_gradients_of_pytorch(how):
    model, pool = trained_pool()
    x = torch.randn(4, 2, 32)
    expected = gradients(model, pool, x)
    if how == "copied":
        model, pool = copy.deepcopy((model, pool))

    def contexts():
        return nullcontext(), torch.device("cpu") if how == "recomputed the long way" else nullcontext()

    def forward(x):
        if how in ("copied", "hooked"):
            with saved_tensors_hooks(in_another_layout, lambda x: x) if how == "hooked" else nullcontext():
                return model(x)
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    with running_on("interpreter"):
        torch.testing.assert_close(gradients(model, pool, x, forward), expected, atol=1e-4, rtol=1e-4)


def test_it_leaves_a_trained_base_and_a_cast_to_the_long_way():
    model, pool = trained_pool()
    x = torch.randn(4, 1, 32)
    with running_on("interpreter"), pool.use(NAMES):
        with torch.autocast("cpu", torch.float16):
            assert model(x).dtype == torch.float16
        model[0].bias.requires_grad_()
        model[1].weight.requires_grad_()
        model(x).sum().backward()
    assert model[0].bias.grad.any()
    assert model[1].weight.grad.any()


def test_it_refuses_a_backward_pass_after_the_slots_were_written():
    model, pool = trained_pool()
    with running_on("interpreter"):
        with pool.use(NAMES):
            loss = model(torch.randn(4, 1, 32)).sum()
        pool.load("a", pool.state_dict("a"), config=pool.config("a"))
        with pool.use("a"), pytest.raises(RuntimeError, match=r"inplace operation|were changed"):
            loss.backward()


@pytest.mark.parametrize("back_end", TRITON_BACK_ENDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_partials_are_summed_in_float32_and_rounded_once(back_end, dtype):
    from lora_ops.kernels.backward.partials import prepare_sum
    from lora_ops.kernels.launcher import launch_once

    with running_on(back_end) as device:
        partials = torch.randint(-4000, 4000, (5, 3, 347), device=device).float()
        memory = torch.zeros(4, 347, dtype=dtype, device=device)
        launch_once(lambda *arguments: [prepare_sum(*arguments)][:0], partials, memory[:3])
    assert torch.equal(memory[:3], partials.sum(0).to(dtype))
    assert not memory[3].any()


def test_it_trains_on_a_4_bit_base():
    pytest.importorskip("bitsandbytes")
    from lora_ops.bench.qlora import _in_nf4
    from tests.pool.models import llama, tokens

    model = _in_nf4(llama(layers=1, hidden=64).bfloat16())
    pool = lora_ops.attach(model, 2, 4, ["v_proj", "down_proj"])
    for name in "ab":
        pool.create(name, rank=4, alpha=4)

    def logits(ids):
        return model(ids).logits

    short = mock.patch.object(
        fixed_adapters._FixedLinear, "forward", wraps=fixed_adapters._FixedLinear.forward
    )
    with running_on("interpreter"):
        with mock.patch.object(fixed_adapters.FixedAdapters, "trained_linear", return_value=None):
            expected = gradients(model, pool, tokens(4, 1), logits)
        with short as forward:
            torch.testing.assert_close(gradients(model, pool, tokens(4, 1), logits), expected, atol=0, rtol=0)
    assert forward.call_count == 2
    assert expected[1][1].any()


@pytest.mark.parametrize("back_end", TRITON_BACK_ENDS)
@pytest.mark.parametrize("has_gradients", [False, True])
def test_an_input_may_be_left_over_from_a_finished_transform(back_end, has_gradients):
    with running_on(back_end) as device:
        (model, pool), x, kept = trained_pool(device=device), torch.randn(4, 32, device=device), []
        torch.func.grad(lambda wrapped: kept.append(2 * wrapped) or wrapped.sum())(x)
        with pool.use(NAMES), torch.set_grad_enabled(has_gradients):
            torch.testing.assert_close(model(2 * x), model(kept[0]), atol=0, rtol=0)
