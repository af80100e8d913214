"""Compiles the kernels of a model's layers side by side, before a pass that would meet them one by one."""

import logging
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lora_ops import _compat
from lora_ops.core import invariance
from lora_ops.core.autocast import autocast_dtype
from lora_ops.ops import back_ends
from lora_ops.ops.precompile import precompiling
from lora_ops.pool import torch_internals
from lora_ops.pool.choice.inputs import PassInputs
from lora_ops.pool.choice.rows import RowMap
from lora_ops.pool.choice.selection import Selection
from lora_ops.pool.layers.base import AdaptedLayer

_log = logging.getLogger("lora_ops")
_CLEAR_LINE = "\r\x1b[K"


class WarmUp:
    """Rehearses one of each kind of layer on scratch tensors, before the first pass of each kind.

    Nothing depends on its success: a kernel that it misses is compiled by the call that needs it.
    """

    def __init__(self, model: nn.Module, layers: Mapping[nn.Module, AdaptedLayer]) -> None:
        self._model, self._layers = model, layers
        self._seen: set[Hashable] = set()

    def __call__(self, selection: Selection, batch: PassInputs) -> None:
        state = selection.local.state
        table, choice = state.table, state.table.choice
        shapes = [(known.sequences, known.tokens) for known in batch.inputs if known.tokens]
        if not (shapes and choice.used and back_ends.uses_kernels(table.tensor)):
            return
        if state.batch.prompts is not None:  # `generate` is running, and will decode next
            shapes.append((shapes[-1][0], 1))
        mode = (
            torch.is_grad_enabled(), autocast_dtype(table.tensor.device), self._model.training,
            invariance.is_on, choice.width, len(choice.used),
        )  # fmt: skip
        # Numbers of rows that round up to the same power of two mostly share their kernels.
        kinds = {(mode, (shape[0] * shape[1] - 1).bit_length()): shape for shape in shapes}
        if self._seen.issuperset(kinds) or _is_observed(selection):
            return
        shapes = [shape for kind, shape in kinds.items() if kind not in self._seen]
        self._seen.update(kinds)
        row_map = RowMap(table, batch, selection.memory.num_slots)
        with _progress_line() as progress, precompiling(progress.count_kernel), _without_trace(selection):
            for layer in self._distinct_layers():
                for shape in shapes:
                    _rehearse(layer, row_map, shape)

    def _distinct_layers(self) -> list[AdaptedLayer]:
        distinct: dict[object, AdaptedLayer] = {}
        for layer in list(self._layers.values()):
            # FSDP2 has yet to gather a weight that has a mesh.
            weights = list(layer.module.parameters())
            needed = tuple(filter(layer.needs, layer.buffers))
            if (needed or layer.takes_weights) and not any(
                hasattr(weight, "device_mesh") for weight in weights
            ):
                kinds = (*layer.loras(), *((weight.shape, weight.dtype) for weight in weights))
                distinct.setdefault((type(layer), layer.device, layer.is_head, needed, kinds), layer)
        return list(distinct.values())


def _is_observed(selection: Selection) -> bool:
    """Whether a capture, a mode, a transform or a recomputation would take a rehearsal for the pass."""
    return (
        selection.memory.is_capturing()
        or _compat.is_in_dispatch_mode()
        or _compat.may_be_in_torch_func()
        or torch.jit.is_tracing()
        or torch_internals.backward_task() != -1
    )


def _rehearse(layer: AdaptedLayer, row_map: RowMap, shape: Sequence[int]) -> None:
    prompts = row_map.batch.prompts
    if layer.is_head and prompts is not None:
        kept = len(prompts.kept) if isinstance(prompts.kept, Tensor) else prompts.kept
        shape = shape[0], min(shape[1], kept or shape[1])
    try:
        if (rows := row_map.rows(shape, layer.device)) is None:
            return
        # The input of a model's first layers needs no gradient, and that of the others does.
        for is_inner in {False, torch.is_grad_enabled()}:
            x = layer.sample_input(shape)
            x.requires_grad_(is_inner and x.is_floating_point())
            if (y := layer.rehearse(rows, x)) is not None and y.requires_grad:
                # Autograd stops at these, so no parameter's gradient changes.
                leaves = [leaf for leaf in (x, *map(layer.tensor, layer.buffers)) if leaf.requires_grad]
                if leaves:
                    torch.autograd.grad(y, leaves, torch.zeros_like(y), allow_unused=True)
    except Exception:
        # If the fault is more than a lack of memory for scratch, the pass itself will raise it.
        _log.debug("could not compile the kernels of %s ahead", layer.path, exc_info=True)


@contextmanager
def _without_trace(selection: Selection) -> Iterator[None]:
    """Keeps a rehearsal from drawing the user's random numbers, and out of an enclosing checkpoint."""
    gpus = [device for device in selection.memory.devices if device.type == "cuda"]
    with (
        # Only dropout draws any. Putting the state back also makes other threads repeat what they have drawn.
        torch.random.fork_rng(gpus, enabled=selection.memory.dropout is not None),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


class _ProgressLine:
    def __init__(self) -> None:
        self.kernels, self.is_shown = 0, sys.stderr is not None and sys.stderr.isatty()

    def count_kernel(self) -> None:
        self.kernels += 1
        self.show(f"lora-ops: compiling {self.kernels} kernels, which later runs will find cached")

    def show(self, text: str) -> None:
        if self.is_shown and self.kernels:
            print(_CLEAR_LINE + text, end="", file=sys.stderr, flush=True)


@contextmanager
def _progress_line() -> Iterator[_ProgressLine]:
    """A line on the terminal, if there is one, that is erased at the end."""
    progress = _ProgressLine()
    try:
        yield progress
    finally:
        progress.show("")
