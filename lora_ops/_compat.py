"""Every private or version-dependent use of PyTorch, Triton and Gluon.

Where a private call is only a shortcut, the public way serves if a release lacks it. Where there is no
public way, the feature that needs it fails when it is used, and the rest of the package works.
Triton is imported only by the functions that need it.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Dispatch


def _any_requires_grad(*arguments: Any) -> bool:
    return any(
        _any_requires_grad(*value) if isinstance(value, (list, tuple))
        else isinstance(value, Tensor) and value.requires_grad
        for value in arguments
    )  # fmt: skip


any_requires_grad: Callable[..., bool] = getattr(torch._C, "_any_requires_grad", _any_requires_grad)

# Far less host time than asking about one device, but it overlooks MPS.
may_autocast: Callable[[], bool] = (
    torch._C._is_any_autocast_enabled
    if hasattr(torch._C, "_is_any_autocast_enabled") and not torch.backends.mps.is_built()
    else lambda: True
)

may_be_in_torch_func: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def is_in_dispatch_mode() -> bool:
    return not hasattr(torch._C, "_len_torch_dispatch_stack") or torch._C._len_torch_dispatch_stack() > 0


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def call_below_autograd(op: Any, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)


def is_view(tensor: Tensor) -> bool:
    """True where it cannot be told, which costs the callers only a `detach`."""
    return not hasattr(tensor, "_is_view") or tensor._is_view()


def may_share_memory(one: Tensor, other: Tensor) -> bool:
    """True where it cannot be told, which costs the callers a copy. Inductor drops a needless one."""
    if torch.compiler.is_compiling() or not hasattr(torch._C, "_is_alias_of"):
        return True
    return torch._C._is_alias_of(one, other)


def reshape_without_view(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A contiguous tensor in another shape, which autograd does not track as a view."""
    if hasattr(torch.ops.aten, "_unsafe_view"):
        return torch.ops.aten._unsafe_view.default(tensor, shape)
    return tensor.view(shape).clone()


def scaled_mm(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(x, weight, x_scale, weight_scale, out_dtype=dtype, use_fast_accum=True)


def fill_all(tensors: list[Tensor], value: int) -> None:
    """In two launches, where `fill_` takes one for each tensor."""
    if hasattr(torch, "_foreach_zero_") and hasattr(torch, "_foreach_add_"):
        torch._foreach_zero_(tensors)
        torch._foreach_add_(tensors, value)
    else:
        for tensor in tensors:
            tensor.fill_(value)


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def register_namedtuple(kind: type, serialized_name: str) -> None:
    """Lets an exported program that takes one be saved and loaded."""
    _pytree._register_namedtuple(kind, serialized_type_name=serialized_name)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first use imports the compiler, which takes seconds."""
        return False


# torch.compile

# For a process that will make meta tensors, which import it.
COMPILER_MODULE = "torch._dynamo"


def mark_static_address(tensor: Tensor) -> None:
    """CUDA graphs then read the tensor in place. Without the mark they copy it at every replay."""
    if mark := getattr(torch._dynamo, "mark_static_address", None):
        mark(tensor, guard=False)


def is_tracing() -> bool:
    """`torch.compiler.is_compiling` is also true in plain code while another thread compiles."""
    return torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()


def run_when_traced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler. No graph will call it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_traced(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(_Function, torch._disable_dynamo(function))


def skip_frames(*functions: Callable[..., Any]) -> None:
    """Compilation then starts at what they call. Called from traced code, they are still traced."""
    for function in functions:
        torch._dynamo.eval_frame.skip_code(function.__code__)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Traces, and does not wait for the device."""
    torch._assert_async(condition, message)


# Autograd's bookkeeping


# It grows with every write in place. Each `pool.use` reads hundreds, so this is no Python function.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def backward_task() -> int:
    """The number of the running backward pass, or -1 outside one."""
    return torch._C._current_graph_task_id()


def is_in_function_forward() -> bool:
    """Of an `autograd.Function`, such as a reentrant checkpoint. Unlike `no_grad`, it stops forward AD."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def running_node() -> int:
    """The sequence number of the autograd node that is running, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def next_node() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict, not a copy."""
    return module._modules


def state_of(module: torch.nn.Module) -> dict[str, Any]:
    """`state_dict` without its hooks. FSDP2's would reshard, which all processes must do together."""
    state: dict[str, Any] = {}
    for path, inner in module.named_modules(remove_duplicate=False):
        inner._save_to_state_dict(state, path and f"{path}.", keep_vars=False)
    return state


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict, not a copy."""
    return module._parameters


def hook_of(handle: Any) -> Callable[..., Any]:
    """The function that a `RemovableHandle` would remove."""
    return handle.hooks_dict_ref()[handle.id]


def queue_after_backward(action: Callable[[], None]) -> None:
    """It runs when the current backward pass has ended, unless that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def drop_forward_hooks(module: torch.nn.Module) -> None:
    """For a shallow copy, which would otherwise share its original's."""
    module._forward_hooks, module._forward_pre_hooks = {}, {}


# torch.distributed

# The ops have the same names in every supported release. Their Python wrappers were renamed in 2.13, and
# return a tensor subclass.
functional_collectives = torch.ops._c10d_functional


def register_collectives() -> None:
    """Gives those ops their fakes. The import is too slow for those who never shard."""
    import torch.distributed._functional_collectives  # noqa: F401


# Triton


def shared_memory_of(device: torch.device) -> int:
    """The bytes that one program may have."""
    import triton

    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def compiler_target() -> Any:
    """Triton's description of the current GPU."""
    import triton

    return triton.runtime.driver.active.get_current_target()


def resource_errors() -> tuple[type[Exception], ...]:
    """What Triton raises, before a kernel starts, if it lacks shared memory or registers."""
    from triton.runtime.errors import OutOfResources, PTXASError

    return OutOfResources, PTXASError


def gluon_functions() -> tuple[Any, ...]:
    """TMA's load and store, the barrier for a partition's threads, and a new view of shared memory."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.hopper import tma

    def either(owner: Any, name: str, in_triton_3_6: str) -> Any:
        return getattr(owner, name, None) or getattr(owner, in_triton_3_6)

    return (
        either(tma, "async_load", "async_copy_global_to_shared"),
        either(tma, "async_store", "async_copy_shared_to_global"),
        either(gl, "barrier", "thread_barrier"),
        either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret"),
    )


def runner_of(kernel: Any, programs: int, device: int) -> Callable[..., None]:
    """`kernel[programs, 1, 1]` for a compiled kernel, in less host time while no profiler has a hook."""
    import triton

    public, knobs = kernel[programs, 1, 1], triton.knobs.runtime
    try:
        run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
        stream_of, enter = torch._C._cuda_getCurrentRawStream, knobs.launch_enter_hook
        hooks = enter.calls
    except AttributeError:
        return public

    def runner(*arguments: Any) -> None:
        if hooks or knobs.launch_enter_hook is not enter:
            public(*arguments)
        else:
            run(programs, 1, 1, stream_of(device), function, metadata, None, None, None, *arguments)

    return runner


def build_launcher(kernel: Any) -> None:
    """Triton 3.6 builds a launcher in C for each signature, and caches it."""
    import triton

    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


@contextmanager
def compiling_only(gpu: Any) -> Iterator[list[Any]]:
    """Every launch compiles for `gpu` and does not run. Yields the list that collects the kernels."""
    from unittest import mock

    import triton
    from triton.runtime.jit import JITFunction

    compiled: list[Any] = []
    caches: dict[JITFunction, Any] = {}
    run = JITFunction.run

    def compile_only(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        own = caches.setdefault(kernel, defaultdict(kernel.create_binder))
        with mock.patch.object(kernel, "device_caches", own):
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
