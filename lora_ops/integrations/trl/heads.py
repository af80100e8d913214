"""TRL's fused head reads the head's weight and never calls the head, so it would miss an adapter there."""

from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import FusedCausalLMOutput

from lora_ops.integrations.transformers.training.batches import IGNORED
from lora_ops.pool.model import AdaptedModel


def with_adapted_head(model: Any, adapted: AdaptedModel, temperature: float = 1.0) -> Any:
    """Returns `model`, wrapped to compute its logits if any adapter changes the head.

    That holds for all batches or for none, since FSDP needs all processes to agree.
    """
    head = adapted.layers.get(adapted.model.get_output_embeddings())  # type: ignore[operator]
    if head is not None and not adapted.selection.pager.used.isdisjoint(head.buffers.values()):
        return _Unfused(model, temperature)
    return model


class _Unfused:
    """A model that answers TRL's request for a fused head from its logits."""

    def __init__(self, model: Any, temperature: float) -> None:
        self._model, self._temperature = model, temperature

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return self._model(*args, **inputs)
        labels, targets = inputs.pop("labels", None), inputs.pop("shift_labels", None)
        candidates = inputs.pop("support_ids", None)  # the tokens that top-k or top-p left the sampler
        outputs = self._model(*args, **inputs | {"use_cache": False})
        if targets is None:
            targets, candidates = labels[:, 1:], None if candidates is None else candidates[:, 1:]
        targets = targets.to(outputs.logits.device)
        is_labelled = targets != IGNORED
        logits = outputs.logits[:, : targets.shape[1]][is_labelled].float() / self._temperature
        targets, scores = targets[is_labelled], logits.log_softmax(-1)
        log_probs = scores.gather(-1, targets[:, None])[:, 0]
        if candidates is not None:
            candidates = candidates.to(scores.device)[is_labelled]
            kept = scores.gather(-1, candidates.clamp(min=0)).masked_fill(candidates < 0, -torch.inf)
            log_probs = log_probs - kept.logsumexp(-1)

        def by_token(values: Tensor) -> Tensor:
            return values.new_zeros(is_labelled.shape).masked_scatter(is_labelled, values)

        return FusedCausalLMOutput(
            log_probs=by_token(log_probs),
            entropy=by_token(_Entropy.apply(scores)),
            log_sum_sq_probs=by_token((2 * scores.detach()).logsumexp(-1)),
            mean_logits=by_token(logits.detach().mean(-1)),
            is_top1=by_token(scores.argmax(-1) == targets),
            label_mask=is_labelled,
            aux_loss=outputs.get("aux_loss"),
        )


class _Entropy(torch.autograd.Function):
    """Each row's entropy from its log-probabilities. It keeps no second tensor of their size for backward."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        ctx.save_for_backward(scores)
        return torch.special.entr(scores.exp()).sum(-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        probabilities = ctx.saved_tensors[0].exp()
        return gradient[:, None] * (torch.special.entr(probabilities) - probabilities)
