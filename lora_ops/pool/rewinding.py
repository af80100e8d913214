"""Gradient checkpointing runs layers again during backward, when another `use` may be open, or none.

So when a backward pass reaches the outputs of a forward pass, that pass's state is put back until it ends.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_MARK = "lora_ops"


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def before_backward_of(outputs: Any, rewind: Callable[[], None]) -> None:
    """Of several forward passes, autograd finishes the later before it starts on the earlier."""
    tensors = [output for output in tree_leaves(outputs) if isinstance(output, Tensor)]
    # A view's own node drops out of the graph if the view is written to.
    tensors += [tensor._base for tensor in tensors if tensor._base is not None]
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    for node in nodes:
        # A marked node is the output of an earlier pass, which this one only handed on.
        if node is not None and _MARK not in node.metadata:
            node.metadata[_MARK] = True
            node.register_prehook(lambda _: rewind())


class _Once:
    """Autograd drops its callbacks without a call when backward raises."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._actions = [action]

    def __call__(self) -> None:
        while self._actions:
            self._actions.pop()()

    __del__ = __call__


def after_backward(action: Callable[[], None]) -> None:
    """Run it when the current backward pass has ended, in success or not."""
    torch.autograd.Variable._execution_engine.queue_callback(_Once(action))
