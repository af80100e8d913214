"""Keeps what a forward pass on a mixed batch gave, so that each adapter's loss can be taken from it."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func


class RecordedModel:
    """A model that keeps what its first call returned, which TRL would reduce to one loss.

    Args:
        model: What is called.
        unwrapped: transformers' model inside it.
    """

    def __init__(self, model: Any, unwrapped: Any) -> None:
        self._model, self._unwrapped = model, unwrapped
        self.outputs: Any = None
        self._router_logits: Tensor | None = None  # [layers, tokens, experts]

    def __call__(self, **inputs: Any) -> Any:
        if self.outputs is not None:
            return self._model(**inputs)
        self._attention_mask = inputs.get("attention_mask")
        if inputs.get("output_router_logits"):
            # TRL's fused head does not return the routers' logits.
            with self._unwrapped.base_model.register_forward_hook(self._keep_router_logits):
                self.outputs = self._model(**inputs)
        else:
            self.outputs = self._model(**inputs)
        return self.outputs

    def _keep_router_logits(self, backbone: object, arguments: object, outputs: Any) -> None:
        if layers := outputs.router_logits:
            self._router_logits = torch.stack(
                [logits.flatten(0, -2).to(layers[0].device) for logits in layers]
            )

    def router_loss(self, is_chosen: Tensor) -> Tensor:
        """Returns TRL's auxiliary loss over only the chosen rows [rows] or tokens [1, T]."""
        if (logits := self._router_logits) is None:
            return self.outputs.log_probs.new_zeros(())
        rows = len(is_chosen)
        is_counted = is_chosen.view(rows, -1).expand(rows, logits.shape[1] // rows).to(logits.device)
        if self._attention_mask is not None:
            is_counted = is_counted & self._attention_mask.to(logits.device, torch.bool)
        top_k = self._unwrapped.config.get_text_config().num_experts_per_tok
        # The loss pools all layers' tokens, so they can go in as one layer.
        return load_balancing_loss_func(
            (logits[:, is_counted.flatten()].flatten(0, 1),), logits.shape[2], top_k
        )
