"""Refuses a loss that is computed from the head's weight, past an adapter that changes the head."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lora_ops.pool import torch_internals
from lora_ops.pool.layers.base import AdaptedLayer


class HeadCheck:
    """Checks that a call with a loss has called the head. It uses hooks: TRL and Liger replace `forward`."""

    def __init__(self, model: nn.Module, head: AdaptedLayer) -> None:
        self._head, head.is_watched = head, True
        self._hooks = model.register_forward_pre_hook(self._before), model.register_forward_hook(self._after)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before(self, *_: object) -> None:
        if not torch_internals.is_tracing():
            self._head.selection.local.state.called.discard(self._head)

    def _after(self, model: nn.Module, arguments: object, output: Any) -> None:
        if torch_internals.is_tracing() or not isinstance(output, Mapping) or output.get("loss") is None:
            return
        state = self._head.selection.local.state
        if (
            self._head not in state.called
            and state.private_table
            and self._head.path in state.private_table.choice.paths
        ):
            raise ValueError(
                f"the loss was computed without calling {self._head.path}, as a fused loss is, so the "
                "adapter has no effect there. Leave that layer out of the targets, switch the fused loss "
                "off, or use lora_ops.integrations.trl.SFTTrainer"
            )
