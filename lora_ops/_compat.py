"""Every private or version-dependent use of PyTorch, Triton and Gluon.

Triton is imported only by the functions that need it.
"""

import functools
import hashlib
import inspect
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

# Dispatch


any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad

# Far less host time than asking about one device, but it overlooks MPS.
may_autocast: Callable[[], bool] = (
    (lambda: True) if torch.backends.mps.is_built() else torch._C._is_any_autocast_enabled
)

may_be_in_torch_func: Callable[[], bool] = torch._C._are_functorch_transforms_active


def apply_directly(function: Any, *args: object) -> Any:
    """Applies an `autograd.Function` that has no `setup_context`, to tensors that are not lazy.

    `Function.apply` would first search all arguments for wrappers of `torch.func`, which is slow.
    """
    if may_be_in_torch_func():
        return function.apply(*args)
    return super(torch.autograd.Function, function).apply(*args)


def is_in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_dispatcher_idle() -> bool:
    """Tells whether this thread has no mode, transform, tracer or profiler that would see an op."""
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def any_is_lazy(tensors: Sequence[Tensor]) -> bool:
    """Tells whether some tensor's values are not in its memory, so that the dispatcher must make them."""
    return (
        any(map(Tensor.is_neg, tensors))
        or tensors[0]._is_zerotensor()
        # Such a wrapper can outlive its transform.
        or any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors))
    )


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Returns a quick test of whether other tensors are like these in all that PyTorch's compiler guards.

    That is their class, dispatch keys, dtype, device, sizes, strides and need for a gradient. It fails if one
    tensor is given twice.
    """
    sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
    guard_class: Any = torch._C._dynamo.guards.TensorGuards  # whose stub has the wrong types
    return guard_class(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def call_below_autograd(op: Any, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)


is_view: Callable[[Tensor], bool] = Tensor._is_view


def may_share_memory(one: Tensor, other: Tensor) -> bool:
    """Tells whether two tensors share a storage. Tracing gets a yes, and Inductor drops needless copies."""
    return torch.compiler.is_compiling() or torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def alias_with_version(tensor: Tensor) -> Tensor:
    """Returns a tensor on the same memory that counts its writes, as one made in inference mode does not."""
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def reshape_without_view(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Gives a contiguous tensor another shape, which autograd does not track as a view."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def scaled_mm(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(x, weight, x_scale, weight_scale, out_dtype=dtype, use_fast_accum=True)


def fill_all(tensors: list[Tensor], value: int) -> None:
    """Fills all the tensors in two launches, where `fill_` takes one for each."""
    torch._foreach_zero_(tensors)
    torch._foreach_add_(tensors, value)


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Replaces the tensors in nested lists and tuples, in the order of `tensors_in`."""
    return _pytree.tree_map_only(Tensor, function, value)


def register_namedtuple(kind: type, serialized_name: str) -> None:
    """Lets an exported program that takes such a named tuple be saved and loaded."""
    _pytree._register_namedtuple(kind, serialized_type_name=serialized_name)


def register_container(kind: type, serialized_name: str, tensors: Sequence[str], constant: str) -> None:
    """Lets an exported program take a class whose constructor takes these tensors, and then one string."""
    _pytree.register_pytree_node(
        kind,
        lambda value: ([getattr(value, name) for name in tensors], getattr(value, constant)),
        lambda members, text: kind(*members, text),
        serialized_type_name=serialized_name,
        flatten_with_keys_fn=lambda value: (
            [(_pytree.GetAttrKey(name), getattr(value, name)) for name in tensors],
            getattr(value, constant),
        ),
    )


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keeps the mode's first use from importing the compiler, which takes seconds."""
        return False


# torch.compile

# For a process that will make meta tensors, which import it.
COMPILER_MODULE = "torch._dynamo"


# Autograd

# It grows with every write in place.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


# torch.distributed

# The ops have the same names in every supported release. Their Python wrappers were renamed in 2.13, and
# return a tensor subclass.
functional_collectives = torch.ops._c10d_functional


def register_collectives() -> None:
    """Gives `functional_collectives` their fakes. The import is too slow for those who never shard."""
    import torch.distributed._functional_collectives  # noqa: F401


# Triton


def shared_memory_of(device: torch.device) -> int:
    """Returns the bytes of shared memory that one program may have."""
    import triton

    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def compiler_target() -> Any:
    """Returns Triton's description of the current GPU."""
    import triton

    return triton.runtime.driver.active.get_current_target()


def resource_errors() -> tuple[type[Exception], ...]:
    """Returns what Triton raises, before a kernel starts, if it lacks shared memory or registers."""
    from triton.runtime.errors import OutOfResources, PTXASError

    return OutOfResources, PTXASError


def gluon_functions() -> tuple[Any, ...]:
    """Returns TMA's load and store, cp.async, a partition's barrier, and a view of shared memory."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

    def either(owner: Any, name: str, in_triton_3_6: str) -> Any:
        return getattr(owner, name, None) or getattr(owner, in_triton_3_6)

    return (
        either(tma, "async_load", "async_copy_global_to_shared"),
        either(tma, "async_store", "async_copy_shared_to_global"),
        either(async_copy, "async_load", "async_copy_global_to_shared"),
        either(gl, "barrier", "thread_barrier"),
        either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret"),
    )


def allocator_for(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """Returns a function of shape, strides and dtype. For a GPU it allocates on the current one."""
    if device.type == "cuda":
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


# A build of PyTorch for CPUs has neither.
current_cuda_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream_of: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


@functools.cache
def _runtime_knobs() -> Any:
    import triton

    return triton.knobs.runtime


def has_launch_hooks() -> bool:
    """Tells whether a profiler, such as Proton, wants to see Triton's launches."""
    hook = _runtime_knobs().launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def can_launch_by_address(device: torch.device) -> bool:
    """Tells whether `runner_of` serves. For AMD, Triton also specialises on the size of each storage."""
    return device.type == "cuda" and torch.version.hip is None and not has_launch_hooks()


class Runner(NamedTuple):
    """How to launch a loaded kernel."""

    launch: Callable[..., None]
    fixed: tuple[Any, ...]  # the arguments that follow the stream
    # For each tensor descriptor: a function from its address to the arguments that stand for it.
    encoders: list[Callable[[int], tuple[Any, ...]]]


def runner_of(kernel: Any, descriptors: Sequence[Any]) -> Runner:
    """Finds the shortest way to launch a loaded kernel whose tensor descriptors are like these."""
    import triton

    run, fixed = kernel.run, (kernel.packed_metadata, None, None, None)
    if not triton.__version__.startswith("3.6.") or run.global_scratch_size or run.profile_scratch_size:
        return Runner(run, (kernel.function, *fixed), list(map(_on_address, descriptors)))
    # In version 3.6, two Python wrappers add four constants to a launch, and encode its descriptors.
    all_fixed = kernel.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *fixed
    if not descriptors:
        return Runner(run.launch, all_fixed, [])
    wrapped = inspect.getclosurevars(run.launch).nonlocals
    return Runner(
        wrapped["launcher"], all_fixed, list(map(_encoder_of, descriptors, wrapped["tensordesc_meta"]))
    )


class _Address(int):
    data_ptr = int.__int__  # all that a launch reads of a descriptor's base


def _on_address(descriptor: Any) -> Callable[[int], tuple[Any, ...]]:
    return lambda address: (descriptor_on(descriptor, _Address(address)),)


def _encoder_of(descriptor: Any, layout: dict[str, Any]) -> Callable[[int], tuple[Any, ...]]:
    import triton
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    encode = triton.runtime.driver.active.utils.fill_tma_descriptor
    shape, strides = tuple(descriptor.shape), tuple(descriptor.strides)
    settings = (
        layout["swizzle"], layout["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]],
        layout["block_size"], shape, strides, descriptor.padding == "nan",
    )  # fmt: skip
    return lambda address: (encode(address, *settings), *shape, *strides)


def descriptor_on(descriptor: Any, base: Any) -> Any:
    """Copies a tensor descriptor onto another base, without repeating its checks."""
    copied = object.__new__(type(descriptor))
    copied.__dict__ = vars(descriptor) | {"base": base}
    return copied


def settle_cache_keys(*values: object) -> None:
    """Hashes the Triton functions among nested values, each after the functions that it calls.

    In Triton 3.6, a function's key depends on which of its callees were hashed before it. A process that met
    the kernels in another order would find none of them in the cache.
    """
    from triton.runtime.jit import JITCallable

    seen = set()

    def settle(function: object) -> None:
        if isinstance(function, JITCallable) and function.hash is None and id(function) not in seen:
            seen.add(id(function))
            names = function.fn.__code__.co_names
            used = [function.fn.__globals__.get(name) for name in names]
            used += [
                vars(module).get(name) for module in used if type(module) is ModuleType for name in names
            ]
            for callee in used:
                settle(callee)
            function.cache_key  # noqa: B018

    for leaf in _pytree.tree_leaves(values):
        settle(leaf)


@contextmanager
def compiling_in(threads: Executor) -> Iterator[None]:
    """Makes a kernel's warm-up return at once, and compile in `threads`. Leaving waits, and drops errors."""
    from triton.runtime import _async_compile

    outer = _async_compile.active_mode.set(None)
    try:
        with _async_compile.AsyncCompileMode(threads, ignore_errors=True):
            yield
    finally:
        _async_compile.active_mode.reset(outer)


def lacks_on_disk(future: Any) -> bool:
    """Tells whether Triton's cache would gain the kernel that it submitted to an executor as `future`."""
    from triton import knobs
    from triton.runtime.cache import get_cache_manager

    folder = getattr(get_cache_manager(hashlib.sha256(future._key.encode()).hexdigest()), "cache_dir", None)
    is_cached = folder is not None and any(name.startswith("__grp__") for name in os.listdir(folder))
    return not (is_cached or knobs.compilation.always_compile)


def is_still_compiling(kernel: Any) -> bool:
    return hasattr(type(kernel), "result")


def loaded(kernel: Any) -> Any:
    """Loads a kernel onto the current GPU, which raises if it does not fit."""
    kernel = kernel.result() if is_still_compiling(kernel) else kernel
    kernel._init_handles()
    # A kernel that was loaded and then found too large raises only when it is launched.
    if isinstance(kernel.run, functools.partial):
        kernel.run()
    return kernel


def build_launcher(kernel: Any) -> None:
    """Fills Triton's cache with the kernel's launch function, which version 3.6 builds in C."""
    import triton

    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


@contextmanager
def compiling_only(gpu: Any) -> Iterator[list[Any]]:
    """Makes every launch compile for `gpu` and not run. Yields the list that collects the kernels."""
    from unittest import mock

    import triton
    from triton.runtime.jit import JITFunction

    compiled: list[Any] = []
    caches: dict[JITFunction, Any] = {}
    run = JITFunction.run

    def compile_only(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        kernel_caches = caches.setdefault(kernel, defaultdict(kernel.create_binder))
        with mock.patch.object(kernel, "device_caches", kernel_caches):
            compiled.append(run(kernel, *args, grid=grid, warmup=True, **kwargs))

    driver = SimpleNamespace(
        get_current_target=lambda: gpu, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(torch.version, "hip", (torch.version.hip or "0") if gpu.backend == "hip" else None),
    ):
        yield compiled
