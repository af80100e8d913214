"""The first call of a kind prepares a launcher, and later ones run it on their own tensors."""

import ctypes
import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

import lora_ops
from lora_ops import _compat
from lora_ops.core.configs import Config
from lora_ops.kernels import compiler
from lora_ops.kernels.launcher import LauncherBuilder
from lora_ops.kernels.strategies import STRATEGIES
from lora_ops.ops import launchers, triton_back_end
from lora_ops.ops.precompile import precompiling
from lora_ops.tuning import lookup
from tests.support.ahead_of_time import GPUS
from tests.support.back_ends import GPU, batch_invariance, fresh_launchers, running_on
from tests.support.expert_layers import make_experts
from tests.support.four_bit import random_packed
from tests.support.layers import KINDS, cycle, in_fp8, make_layer, planning, relaid, with_layouts
from tests.support.oracle import assert_right, assert_same_bits


def typed_like(model, value):
    """A compiled kernel takes plain tuples and addresses. The interpreter needs tensors and named tuples."""
    if isinstance(model, torch.Tensor):
        last = sum((size - 1) * stride for size, stride in zip(model.shape, model.stride(), strict=True))
        memory = (ctypes.c_char * ((last + 1) * model.itemsize)).from_address(value)
        return (
            torch.frombuffer(memory, dtype=torch.uint8)
            .view(model.dtype)
            .as_strided(model.shape, model.stride())
        )
    if hasattr(model, "block_shape"):
        value.base = typed_like(model.base, value.base.data_ptr())
    if isinstance(model, tuple):
        members = [typed_like(*pair) for pair in zip(model, value, strict=True)]
        return model._make(members) if hasattr(model, "_make") else tuple(members)
    return model if isinstance(model, triton.language.constexpr) else value


@contextmanager
def interpreting_by_address():
    """The launcher that a GPU would get, with the interpreter for its compiled kernels."""

    def compile_launch(launch):
        def run(programs, _y, _z, _stream, *values):
            launch.kernel[(programs,)](*typed_like(launch.arguments, values), **launch.options)

        return SimpleNamespace(name=launch.kernel.__name__, run=run)

    def runner_of(kernel, descriptors):
        return _compat.Runner(kernel.run, (), list(map(_compat._on_address, descriptors)))

    with (
        running_on("interpreter") as where,
        mock.patch.object(compiler.Launch, "compile", compile_launch),
        mock.patch.object(_compat, "can_launch_by_address", return_value=True),
        mock.patch.object(_compat, "runner_of", runner_of),
    ):
        yield where


@pytest.fixture(params=["interpreter", GPU])
def device(request):
    with interpreting_by_address() if request.param == "interpreter" else running_on(request.param) as where:
        yield where


def preparing_nothing():
    return mock.patch.object(triton_back_end, "prepare", side_effect=AssertionError("prepared again"))


def dense(device, seed, **options):
    options = {"widths": [16, 24], "ranks": [16, 9 - seed, 5], "biased": True} | options
    return make_layer(device, cycle(4, seed, -1, 2), 32, seed=seed, **options)


def linear(layer, **options):
    return lora_ops.linear(
        layer.x, layer.weight, layer.adapters, layer.routing, layer.bias, layer.weight_scale, **options
    )


def trained(call, *leaves):
    """The result and the gradients. Dropout's seed is the same every time."""
    leaves = [leaf.requires_grad_() for leaf in leaves]
    torch.manual_seed(0)
    y = call()
    return y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y))


def trained_linear(layer, **options):
    return trained(lambda: linear(layer, **options), layer.x, *layer.adapters.a, *layer.adapters.b)


def trained_with_lora(layer):
    arguments = lambda x: F.linear(x, layer.weight), layer.x, layer.adapters, layer.routing
    return trained(lambda: lora_ops.with_lora(*arguments), layer.x, *layer.adapters.a, *layer.adapters.b)


def trained_moe(given):
    adapters = given["adapters13"], given["adapters2"]
    return trained(
        lambda: lora_ops.moe(**given), given["x"], *(m for each in adapters for m in (*each.a, *each.b))
    )


def in_every_layout(layer):
    return with_layouts(layer, itertools.cycle(["stepped", "unaligned", "transposed", "padded"]).__next__)


def with_3d_input(layer):
    return layer.replace(x=layer.x.view(2, 2, -1).transpose(0, 1))


def blend(device, seed):
    return make_layer(device, [[seed, 2], [-1, 0]], 32, [16], strengths=[[0.5, 2], [1, -seed]], seed=seed)


def in_4_bits(layer):
    return layer.replace(weight=random_packed("channel", layer.weight.shape, layer.x.device))


CALLS = {
    "linear": lambda *key: linear(dense(*key)),
    "linear on copies": lambda *key: linear(in_every_layout(dense(*key))),
    "linear on a copy of x": lambda *key: linear(with_3d_input(dense(*key))),
    "FP8": lambda *key: linear(in_fp8(dense(*key), "block")),
    "FP8, dequantised": lambda *key: linear(in_fp8(dense(*key, dtype=torch.float32), "channel")),
    "4 bits": lambda *key: linear(in_4_bits(dense(*key))),
    "a blend": lambda *key: linear(blend(*key)),
    "add_lora": lambda *key: dense(*key).run("add_lora"),
    "shrink with scalars": lambda *key: dense(*key).run("shrink", shrink_num_warps=2),
    "expand": lambda *key: dense(*key).run("expand"),
    "experts": lambda *key: dense(*key, projection="w13").run("write"),
    "moe": lambda device, seed: lora_ops.moe(**make_experts(device, [seed, -1, 2], seed=seed)),
    "training": lambda *key: trained_linear(dense(*key)),
    "training in FP8": lambda *key: trained_linear(in_fp8(dense(*key), "channel")),
    "training with dropout": lambda *key: trained_linear(
        dense(*key), dropout=torch.full((3,), 0.25, device=key[0])
    ),
    "training a blend": lambda *key: trained_linear(blend(*key)),
    "training with_lora": lambda *key: trained_with_lora(dense(*key)),
    "training moe": lambda device, seed: trained_moe(
        make_experts(device, [seed, 2], experts=2, top_k=1, seed=seed)
    ),
}


def assert_second_call_prepares_nothing(call, device):
    call(device, 0)
    with preparing_nothing():
        found = call(device, 1)
    with fresh_launchers(), mock.patch.object(_compat, "can_launch_by_address", return_value=False):
        expected = call(device, 1)
    for pair in zip(_compat.tensors_in(found), _compat.tensors_in(expected), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("name", CALLS)
def test_a_second_call_prepares_nothing_and_uses_its_own_tensors(device, name):
    assert_second_call_prepares_nothing(CALLS[name], device)


@pytest.mark.parametrize("strategy", [strategy.__name__ for strategy in STRATEGIES])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_second_call_of_every_strategy_prepares_nothing(device, strategy, mode):
    (chosen,) = (each for each in STRATEGIES if each.__name__ == strategy)

    def plan(query):
        if not chosen.applies(query.call.op, query.call.shape, query.target):
            pytest.skip("needs Hopper")
        return chosen.completed(lookup.Plan(chosen), query.call.shape.rounded(), query.target)

    with mock.patch.object(lookup, "plan", plan), mode():
        assert_second_call_prepares_nothing(CALLS["4 bits" if chosen.key == "packed" else "linear"], device)


@pytest.mark.parametrize("layout", ["packed", "unaligned"])
def test_the_second_batch_invariant_call_prepares_nothing(device, layout):
    def call(device, seed):
        layer = dense(device, seed)
        return linear(layer.replace(x=relaid(layer.x, layout)))

    call(device, 0)
    with batch_invariance():
        with preparing_nothing(), pytest.raises(AssertionError, match="prepared again"):
            call(device, 0)
        assert_second_call_prepares_nothing(call, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["linear", "training"])
def test_the_second_call_on_many_rows_prepares_nothing(name):
    def call(device, seed):
        layer = make_layer(device, cycle(4096, seed, -1, 2), 2048, [2048, 1024], ranks=[16, 9, 5], seed=seed)
        return linear(layer) if name == "linear" else trained_linear(layer)

    assert_second_call_prepares_nothing(call, "cuda")


def test_a_first_call_with_one_tensor_in_two_places_misleads_no_later_one(device):
    layer = make_layer(device, widths=[16, 16])
    a, b, *_ = layer.adapters
    for adapters in (layer.adapters._replace(a=a[:1] * 2, b=b[:1] * 2), layer.adapters):
        assert_right(layer.replace(adapters=adapters), "linear")


@pytest.mark.parametrize("shares_a", [False, True])
def test_a_second_call_builds_no_guard(device, shares_a):
    layer = make_layer(device, widths=[16, 16])
    if shares_a:
        layer = layer.replace(adapters=layer.adapters._replace(a=layer.adapters.a[:1] * 2))
    expected = linear(layer)
    with preparing_nothing(), mock.patch.object(_compat, "guard_for", side_effect=AssertionError("built")):
        assert_same_bits(linear(layer), expected)


def test_an_unaligned_tensor_gets_a_launcher_of_its_own(device):
    layer = dense(device, 0)
    shifted = layer.x.new_empty(layer.x.numel() + 1)[1:].view_as(layer.x).copy_(layer.x)
    for x in (layer.x, shifted):
        assert_right(layer.replace(x=x), "linear")
    assert len(launchers._launchers) == 3  # with the routing's


def test_a_y_that_overlaps_x_gets_a_launcher_of_its_own(device):
    layer = make_layer(device, **KINDS["fused"])
    with planning(layer.strategy):
        a, b, scaling, _ = layer.adapters
        for y in (layer.y.clone(), layer.x):
            torch.ops.lora.fused_moe_lora(y, layer.x, a, b, layer.routing, None, scaling)
        assert len(launchers._launchers) == 3


def test_later_calls_are_still_checked(device):
    layer = dense(device, 0)
    for call in ("linear", "add_lora"):
        layer.run(call)
    with pytest.raises(TypeError, match=r"weight must be torch\.bfloat16"):
        linear(layer.replace(weight=layer.weight.half()))
    with pytest.raises(ValueError, match="x requires grad"):
        lora_ops.add_lora_(layer.y, layer.x.requires_grad_(), layer.adapters, layer.routing)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_tensor_whose_storage_was_freed_is_refused(device, is_prepared):
    layer = dense(device, 0)
    if is_prepared:
        linear(layer)
    freed = layer.weight.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"shape \[40, 32\] has no memory"):
        linear(layer.replace(weight=freed))


def test_a_kernel_outlives_its_launcher_and_tritons_cache():
    """Triton would unload it, under a launcher or a CUDA graph that has its handle."""
    kernels = []

    def compile_launch(launch):
        kernel = mock.NonCallableMock(run=lambda *_: None)
        kernel.name = "kernel"
        kernels.append(weakref.ref(kernel))
        return kernel

    with interpreting_by_address(), mock.patch.object(compiler.Launch, "compile", compile_launch):
        lora_ops.route(torch.tensor([0, 1]), 2)
    gc.collect()
    assert [kernel() is not None for kernel in kernels] == [True]


def test_a_plain_call_passes_the_dispatcher_by_and_one_that_is_watched_does_not(device):
    layer = dense(device, 0)
    routing = layer.routing

    def call(x=layer.x):
        return lora_ops.linear(x, layer.weight, layer.adapters, routing)

    with mock.patch.object(torch._ops.OpOverload, "__call__", side_effect=AssertionError("dispatched")):
        y = call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_same_bits(call(), y)
    assert "lora::linear" in {event.name for event in profile.events()}
    assert_same_bits(call(torch._neg_view(-layer.x)), y)


def test_a_tensor_that_is_no_placeholder_is_an_error(device):
    builder = LauncherBuilder(torch.empty(0, device=device).device)
    x = builder.placeholder(torch.ones(4, 4, device=device))
    builder.call(torch.Tensor.zero_, x.T.contiguous())
    with pytest.raises(RuntimeError, match="no view of a placeholder"):
        builder.finish()


@triton.jit
def any_kernel(argument):
    pass


def test_triton_specialises_a_placeholder_as_it_does_its_tensor():
    bind = create_function_from_signature(
        any_kernel.signature, any_kernel.params, make_backend(GPUS["sm90"][0])
    )
    with running_on("interpreter"):
        builder = LauncherBuilder(torch.device("cpu"))
    for dtype, start, first in itertools.product([torch.bfloat16, torch.int32], range(10), range(10)):
        tensor = torch.empty(64, dtype=dtype)[start:]
        assert bind(builder.placeholder(tensor)[first:])[1] == bind(tensor[first:])[1]


def test_every_launch_fuses_floating_point_operations():
    with running_on("interpreter"):
        builder = LauncherBuilder(torch.device("cpu"))
        builder.launch(any_kernel, 1, 0, config=Config(num_warps=1))
        with mock.patch.object(triton.JITFunction, "run") as run:
            builder.compile()
    assert run.call_args.kwargs["enable_fp_fusion"] is True


@pytest.mark.gpu
@pytest.mark.parametrize("is_prepared", [False, True])
def test_linear_as_a_new_threads_first_cuda_work(is_prepared):
    layer = make_layer("cuda", cycle(7, 0, -1, 2), 256, [256])
    arguments = layer.x, layer.weight, layer.adapters, layer.routing
    expected = lora_ops.linear(*arguments)
    lora_ops.linear(*arguments)  # leaves the allocator a free block, so that it has no need of CUDA either
    if not is_prepared:
        launchers.forget()
    with ThreadPoolExecutor(1) as thread:
        assert_same_bits(thread.submit(lora_ops.linear, *arguments).result(), expected)


@pytest.mark.gpu
def test_a_launch_hook_sees_the_kernels():
    layer, seen = make_layer("cuda"), []
    layer.run("add_lora")
    triton.knobs.runtime.launch_enter_hook.add(hook := lambda metadata: seen.append(metadata.get()["name"]))
    try:
        assert_right(layer, "add_lora")
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert seen[-2:] == ["shrink_kernel", "expand_kernel"]


@pytest.mark.gpu
def test_precompiling_compiles_elsewhere_what_the_real_calls_then_need():
    def step():
        layer = make_layer("cuda", cycle(40, 0, -1, 2), 88, [56], rank=24)
        return layer, trained_linear(layer)[0]

    compile_kernel, threads, started = triton.compiler.compiler.ASTSource.make_ir, set(), []

    def noting_thread(*args, **kwargs):
        threads.add(threading.current_thread())
        return compile_kernel(*args, **kwargs)

    with (
        mock.patch.object(triton.compiler.compiler.ASTSource, "make_ir", noting_thread),
        precompiling(lambda: started.append(None)),
    ):
        step()
    assert len(started) >= 4
    assert threading.current_thread() not in threads
    with mock.patch.object(triton.JITFunction, "_do_compile", side_effect=AssertionError("compiled")):
        layer, y = step()
    with torch.no_grad():
        assert_right(layer, "linear", y)
