"""The replay of launches without a GPU: the interpreter stands in for the compiled kernels."""

import ctypes
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._mode_utils import no_dispatch
from triton.runtime.jit import JITFunction

from lora_ops.kernels import back_end, launch, replay
from lora_ops.ops import backward, forward
from tests.support.back_ends import batch_invariance, running_on
from tests.support.layers import in_fp8, make_layer, planning, relaid
from tests.support.oracle import assert_same_bits


def typed_like(model, value):
    """A compiled kernel takes plain tuples and addresses. The interpreter needs the first launch's types."""
    if isinstance(model, torch.Tensor):
        last = sum((size - 1) * stride for size, stride in zip(model.shape, model.stride(), strict=True))
        memory = (ctypes.c_char * ((last + 1) * model.itemsize)).from_address(value)
        return torch.frombuffer(memory, dtype=torch.uint8).view(model.dtype)
    if isinstance(model, tuple):
        members = [typed_like(*pair) for pair in zip(model, value, strict=True)]
        return model._make(members) if hasattr(model, "_make") else tuple(members)
    return value


@pytest.fixture(autouse=True)
def replaying():
    runners = []

    def run(kernel, *arguments, **options):
        runners.append(lambda *values: interpret(kernel, *typed_like(arguments, values), **options))
        with no_dispatch():
            interpret(kernel, *arguments, **options)

    @contextmanager
    def listed(original=launch.listed):
        runners.clear()
        with original() as launches:
            yield launches
        launches[:] = [(runner or runners.pop(0), arguments) for runner, arguments in launches]

    with running_on("interpreter"):
        interpret = JITFunction.run
        with (
            mock.patch.object(JITFunction, "run", run),
            mock.patch.object(launch, "listed", listed),
            mock.patch.object(torch.cuda, "current_device", return_value=-1),
            mock.patch.object(replay, "known", {}),
        ):
            yield


def linear(*arguments):
    return forward.linear(back_end, *arguments)


def arguments_of(layer):
    a, b, scaling, ranks = layer.adapters
    return layer.x, layer.weight, a, b, layer.routing, layer.bias, scaling, ranks, layer.weight_scale


def assert_as_without_replay(layer):
    arguments = arguments_of(layer)
    assert_same_bits(replay.replayed(linear, arguments), linear(*arguments))


@pytest.mark.parametrize(
    "changed",
    [
        lambda layer: layer,
        lambda layer: in_fp8(layer, "channel"),
        lambda layer: layer.replace(x=relaid(layer.x, "unaligned")[None]),
    ],
    ids=["our GEMM", "FP8", "PyTorch's GEMM"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_later_call_uses_its_own_tensors_and_no_lookup(changed, mode):
    first, second = (
        arguments_of(changed(make_layer("cpu", [seed, -1, 2], widths=[16], biased=True, seed=seed)))
        for seed in range(2)
    )
    with mode():
        replay.replayed(linear, first)
        with mock.patch.object(back_end, "run", side_effect=AssertionError("looked up")):
            y = replay.replayed(linear, second)
    assert_same_bits(y, linear(*second))


def test_a_first_call_with_one_tensor_in_two_places_misleads_no_later_one():
    layer = make_layer("cpu", widths=[16, 16])
    a, b, *_ = layer.adapters
    replay.replayed(linear, arguments_of(layer.replace(adapters=layer.adapters._replace(a=a[:1] * 2, b=b))))
    assert_as_without_replay(layer)


def test_the_batch_invariant_mode_repeats_no_launch_from_outside_it():
    layer = make_layer("cpu", widths=[16])
    replay.replayed(linear, arguments_of(layer))
    with batch_invariance():
        assert_as_without_replay(layer)
    assert len(replay.known) == 2


def test_a_call_that_could_not_be_watched_is_not_repeated():
    """Its kernel takes no scratch, so only PyTorch's GEMM would be missed."""
    first, second = (make_layer("cpu", widths=[16], seed=seed) for seed in range(2))
    with planning("FusedShrinkExpand"):
        with no_dispatch():
            replay.replayed(linear, arguments_of(first))
        assert_as_without_replay(second)


@torch.inference_mode()
def test_a_copy_in_inference_mode_is_not_taken_for_a_view():
    for seed in range(2):
        layer = in_fp8(make_layer("cpu", [seed, -1, 2, 0], widths=[16], seed=seed), "channel")
        assert_as_without_replay(layer.replace(x=layer.x.view(2, 2, -1).transpose(0, 1)))
        assert not any(replay.known.values())


def test_what_the_check_allocates_is_freed_before_the_first_call():
    made = []

    def call(*arguments):
        assert made[0]() is None
        return linear(*arguments)

    for seed in range(2):
        arguments = arguments_of(make_layer("cpu", widths=[16], seed=seed))
        replay.replayed(call, arguments, lambda x, *_: made.append(weakref.ref(x.new_empty(8))))
    assert len(made) == 1


def gradients(*arguments):
    return backward._linear_gradients(back_end, *arguments)


def test_a_backward_pass_is_repeated_with_its_own_slices_and_results():
    def arguments(seed):
        layer = make_layer("cpu", [seed, -1, 2], 32, [16, 24], seed=seed)
        a, b, scaling, ranks = layer.adapters
        hidden = torch.randn(2, 3, a[0].shape[1]).to(layer.x)
        return torch.randn_like(layer.y), layer.x, layer.weight, hidden, a, b, layer.routing, scaling, ranks

    first, second = arguments(0), arguments(1)
    replay.replayed(gradients, first)
    with mock.patch.object(back_end, "weight_gradient", side_effect=AssertionError("called")):
        found = replay.replayed(gradients, second)
    for pair in zip(found, gradients(*second), strict=True):
        assert_same_bits(*pair)
