"""The private parts of PyTorch that the pool uses. Every supported release has them."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils import _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A tensor's count of writes in place. Each `pool.use` reads hundreds, so this is no Python function.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def mark_static_address(tensor: Tensor) -> None:
    """Makes CUDA graphs read the tensor in place. Without the mark they copy it at every replay."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies and casts. Dense tensors with equal strides take one launch together, and others one each."""
    torch._foreach_copy_(targets, sources)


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


def backward_task() -> int:
    """The number of the running backward pass, or -1 outside one."""
    return torch._C._current_graph_task_id()


def is_in_function_forward() -> bool:
    """Of an `autograd.Function`, such as a reentrant checkpoint. Unlike `no_grad`, it stops forward AD."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_only_serving() -> bool:
    """Whether no backward pass can come to what runs now, and none is running it again."""
    if torch.is_grad_enabled() or torch._C._current_graph_task_id() != -1:
        return False
    return torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()


def running_node() -> int:
    """The sequence number of the autograd node that is running, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def next_node() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def queue_after_backward(action: Callable[[], None]) -> None:
    """It runs when the current backward pass has ended, unless that raises."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict, not a copy."""
    return module._modules


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict, not a copy."""
    return module._parameters


def weight_and_bias(module: Any) -> tuple[Tensor, Tensor | None]:
    """`module.weight` and `module.bias`, without the failed lookups that come before `Module.__getattr__`."""
    parameters = module._parameters
    if not is_tracing() and "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return module.weight, getattr(module, "bias", None)


def state_of(module: torch.nn.Module) -> dict[str, Any]:
    """`state_dict` without its hooks. FSDP2's would reshard, which all processes must do together."""
    state: dict[str, Any] = {}
    for path, inner in module.named_modules(remove_duplicate=False):
        inner._save_to_state_dict(state, path and f"{path}.", keep_vars=False)
    return state


def hooks_of(handle: Any) -> dict[int, Callable[..., Any]]:
    """The table in which a `RemovableHandle` has its function, under its `id`."""
    return handle.hooks_dict_ref()


def drop_forward_hooks(module: torch.nn.Module) -> None:
    """For a shallow copy, which would otherwise share its original's."""
    module._forward_hooks, module._forward_pre_hooks = {}, {}


def is_out_of_memory(error: BaseException) -> bool:
    """On the host, PyTorch and safetensors say so only in the text of a plain error."""
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "allocate memory" in str(error)
