"""Each adapter's share of a batch's loss. A loss is a mean over items: labelled tokens or rows."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lora_ops.integrations.transformers.training.batches import IGNORED, AdapterBatch, are_token_labels
from lora_ops.integrations.transformers.training.collation import Inputs

_CLASSIFIERS = (
    "ForSequenceClassification",
    "ForImageClassification",
    "ForTokenClassification",
    "ForMaskedLM",
)


def is_causal(model: nn.Module) -> bool:
    """Whether a token's label is the next one's."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    names = {kind.__name__ for kind in type(model).__mro__}
    has_causal_loss = LOSS_MAPPING.get(getattr(model, "loss_type", None)) is ForCausalLMLoss
    return has_causal_loss or not names.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


def has_router_loss(model: Any, inputs: Inputs) -> bool:
    """Whether the model adds its routers' load-balancing loss, which counts unlabelled tokens too."""
    config: Any = getattr(model, "config", None)
    configs = (config, config.get_text_config()) if hasattr(config, "get_text_config") else ()
    is_configured = any(getattr(part, "output_router_logits", False) for part in configs)
    return bool(inputs.get("output_router_logits", is_configured))


def is_cross_entropy(model: Any, inputs: Inputs) -> bool:
    """Whether the model's own loss is known to be `cross_entropy` below, and nothing more."""
    forward, config, labels = (
        inspect.unwrap(type(model).forward),
        getattr(model, "config", None),
        inputs.get("labels"),
    )
    kind, mentions = forward.__qualname__.partition(".")[0], forward.__code__.co_names
    if not forward.__module__.startswith("transformers.models.") or not getattr(config, "return_dict", False):
        return False
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return False
    if any(getattr(part, "z_loss_coefficient", 0) for part in (config, model.config.get_text_config())):
        return False
    if has_router_loss(model, inputs) or inputs.get("logits_to_keep") is not None:
        return False
    if is_causal(model):
        return "loss_function" in mentions and model.loss_function is ForCausalLMLoss
    if kind.endswith("ForConditionalGeneration"):
        return "CrossEntropyLoss" in mentions
    is_one_label = model.config.num_labels > 1 and model.config.problem_type in (
        None,
        "single_label_classification",
    )
    return kind.endswith(_CLASSIFIERS) and is_one_label


def targets_of(inputs: Inputs, causal: bool) -> Tensor | None:
    """Returns the label for each row's or token's logits, or None if the labels are not classes."""
    if "shift_labels" in inputs:
        return inputs["shift_labels"]
    labels = inputs.get("labels")
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.dim() not in (1, 2):
        return None
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED) if causal and are_token_labels(labels) else labels


def cross_entropy(model: nn.Module, inputs: Inputs, causal: bool) -> tuple[Tensor, Any]:
    """Runs the model, and returns each item's cross-entropy and the outputs."""
    targets = targets_of(inputs, causal)
    assert targets is not None
    # An encoder-decoder needs the labels as its inputs too.
    outputs = model(
        **{key: value for key, value in inputs.items() if not (causal and key.endswith("labels"))}
    )
    scores = outputs["logits"].float()
    losses = F.cross_entropy(scores.flatten(0, -2), targets.to(scores.device).flatten(), reduction="none")
    return losses.view(targets.shape), outputs


def sums_by_adapter(values: Tensor, adapter_ids: Tensor, num_adapters: int) -> Tensor:
    """Adds up a value for each row or token into one for each adapter. A NaN reaches no other's sum."""
    if adapter_ids.dim() == 1:
        values = values.reshape(len(adapter_ids), -1).sum(1)
    else:
        # A causal loss may leave out the last token.
        adapter_ids = adapter_ids[:, : values.shape[1]]
    sums = values.new_zeros(num_adapters + 1).index_add(
        0, adapter_ids.flatten().to(values.device) + 1, values.flatten()
    )
    return sums[1:]


def counts_by_adapter(batch: AdapterBatch, causal: bool, num_adapters: int) -> Tensor:
    """Returns how many items each adapter has in the batch, in float32 on the host."""
    targets = targets_of(batch.inputs, causal)
    is_item = torch.ones_like(batch.adapter_ids) if targets is None else (targets != IGNORED).cpu()
    return sums_by_adapter(is_item.float(), batch.adapter_ids, num_adapters)
