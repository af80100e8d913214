"""Before a model's first pass on the kernels, the pool compiles them all together."""

import copy
import io
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lora_ops
from lora_ops.ops import back_ends, fixed_adapters, launchers
from lora_ops.pool import warm_up
from tests.pool.models import llama, tiny, tokens
from tests.support.back_ends import needs_triton, running_on

pytestmark = needs_triton


@contextmanager
def noting_kernels():
    """As on an H100, but no kernel runs. Yields those compiled ahead, and those that calls waited for."""
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    from lora_ops.kernels import compiler, device, launcher
    from tests.support.ahead_of_time import GPUS

    (gpu, target), ahead, late, binders = GPUS["sm90"], set(), set(), {}

    def compile_launches(launches, _):
        for launch in launches:
            if (kernel := launch.kernel) not in binders:
                binders[kernel] = create_function_from_signature(
                    kernel.signature, kernel.params, make_backend(gpu)
                )
            key = kernel.__name__, str(binders[kernel](*launch.arguments, **launch.options)[1:])
            if key not in ahead | late and compiler.is_ahead_of_use():
                ahead.add(key)
                compiler._on_new_kernel.get()(key)
            elif key not in ahead:
                late.add(key)

    def write_launcher(steps, *others, write=launcher.write_launcher):
        allocate = write([], *others)
        return lambda *arguments: launchers._zeros(allocate(*arguments))

    with (
        mock.patch.object(compiler, "compile_launches", compile_launches),
        mock.patch.object(launcher, "write_launcher", write_launcher),
        mock.patch.object(device, "target_of", return_value=target),
        mock.patch.object(back_ends, "uses_kernels", return_value=True),
    ):
        yield SimpleNamespace(ahead=ahead, late=late)


def with_adapters(model, slots=2, **options):
    pool = lora_ops.attach(model.requires_grad_(False), slots, 16)
    for name in "ab":
        pool.create(name, **options)
    return pool


def test_generate_waits_for_no_kernel_that_was_not_compiled_ahead():
    with_adapters(model := llama(hidden=64).bfloat16())
    with noting_kernels() as kernels:
        model.generate(tokens(2, 150), max_new_tokens=3, adapter_names=["a", "b"])
        assert len(kernels.ahead) > 4
        assert not kernels.late
        with mock.patch.object(warm_up, "precompiling", side_effect=AssertionError("rehearsed again")):
            model.generate(tokens(2, 140), max_new_tokens=3, adapter_names=["b", None])


@pytest.mark.parametrize(
    ("family", "slots", "options"),
    [("llama", 2, {"targets": "all-linear"}), ("gpt2", 8, {"dropout": 0.1}), ("qwen3_moe", 2, {})],
)
def test_a_training_step_waits_for_no_kernel_that_was_not_compiled_ahead(family, slots, options):
    with_adapters(model := tiny(family).bfloat16().train(), slots, **options)
    with noting_kernels() as kernels:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(tokens(2, 32), labels=tokens(2, 32), adapter_names=["a", "b"]).loss
        loss.backward()
    assert len(kernels.ahead) > 4
    assert not kernels.late


def test_a_terminal_is_told_while_it_lasts_and_a_file_is_not():
    for is_terminal in (True, False):
        with_adapters(model := llama(layers=1))
        stream = io.StringIO()
        stream.isatty = lambda answer=is_terminal: answer
        launchers.forget()
        with noting_kernels() as kernels, mock.patch.object(sys, "stderr", stream), torch.no_grad():
            model(tokens(2), adapter_names=["a", "b"])
        ending = f"compiling {len(kernels.ahead)} kernels, which later runs will find cached\r\x1b[K"
        assert stream.getvalue().endswith(ending) if is_terminal else not stream.getvalue()


def test_a_rehearsal_changes_no_gradient_and_no_random_number_inside_a_checkpoint():
    def step(context):
        pool = with_adapters(model := llama(layers=1).train(), targets=["v_proj"], dropout=0.5)
        with running_on("interpreter"), context, pool.use(["a", "b"]):
            checkpoint(lambda ids: model(ids, labels=ids).loss, tokens(2, 3), use_reentrant=False).backward()
        return [parameter.grad for parameter in pool.parameters("a")], torch.get_rng_state()

    with mock.patch.object(warm_up, "_rehearse", wraps=warm_up._rehearse) as rehearse:
        found = step(nullcontext())
    assert rehearse.called
    assert found[0][1].any()
    torch.testing.assert_close(found, step(mock.patch.object(warm_up, "_rehearse")), atol=0, rtol=0)


@torch.no_grad()
def test_a_rehearsal_makes_no_other_thread_repeat_its_random_numbers():
    with_adapters(model := llama(layers=1))
    drawn = []
    draw = mock.Mock(side_effect=lambda *_: drawn.append(torch.rand(())))
    with noting_kernels(), mock.patch.object(warm_up, "_rehearse", draw):
        model(tokens(2), adapter_names=["a", "b"])
    assert torch.rand(()) != drawn[0]


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_short_way_to_a_launcher_gives_the_results_of_pytorch(family):
    model = tiny(family, num_hidden_layers=1)
    pool = with_adapters(model, targets="all-linear")
    for parameter in (*pool.parameters("a"), *pool.parameters("b")):
        parameter.normal_(std=0.1)

    def logits(model):
        return model(tokens(2, 2), adapter_names=["b", "a"]).logits

    expected = logits(model)
    with running_on("interpreter"):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)
        with mock.patch("lora_ops.pool.layers.linear.linear", side_effect=AssertionError("the long way")):
            torch.testing.assert_close(logits(copy.deepcopy(model)), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_short_way_checks_each_new_kind_of_call_and_leaves_watched_calls_alone():
    x, weight, a, b = torch.randn(2, 16), torch.randn(16, 16), torch.randn(1, 4, 16), torch.randn(1, 16, 4)
    adapters = lora_ops.Adapters([a], [b], torch.ones(1), torch.full((1,), 4, dtype=torch.int32))
    fixed, routing = fixed_adapters.FixedAdapters(*adapters), lora_ops.route(torch.tensor([0, -1]), 1)
    expected = [lora_ops.linear(x, matrix, adapters, routing) for matrix in (weight, weight.T)]
    assert fixed.linear(x, weight, None, "", None, routing) is None
    with running_on("interpreter"):
        found = [fixed.linear(x, matrix, None, "", None, routing) for matrix in (weight, weight.T)]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        with pytest.raises(TypeError, match="weight must be"):
            fixed.linear(x, weight.half(), None, "", None, routing)
        for context in (torch.autocast("cpu"), torch.enable_grad, torch.device("cpu")):
            with context() if context is torch.enable_grad else context:
                assert fixed.linear(x, weight, None, "", None, routing) is None


def test_a_4_bit_model_waits_for_no_kernel_that_was_not_compiled_ahead():
    pytest.importorskip("bitsandbytes")
    from lora_ops.bench.qlora import _in_nf4

    with_adapters(model := _in_nf4(llama(hidden=128).bfloat16()), targets=["q_proj", "up_proj"])
    with noting_kernels() as kernels:
        model.generate(tokens(2, 150), max_new_tokens=2, adapter_names=["a", "b"])
        model.train()(tokens(2, 300), adapter_names=["a", "b"]).logits.sum().backward()
    assert len(kernels.ahead) > 4
    assert not kernels.late
