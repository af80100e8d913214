"""The layers at the two ends of a model, embeddings and logits. Both stay on the add-on path."""

from typing import Any

import torch
from torch import Tensor

from lora_ops import reference
from lora_ops.integrations.engine import samples
from lora_ops.integrations.vllm import serving
from lora_ops.integrations.vllm.layers.candidate import LayerCandidate
from lora_ops.integrations.vllm.metadata import Metadata

# The reference holds several float64 copies of the logits.
_MOST_LOGIT_ROWS = 128


class _Embedding:
    """Looks up A by our slots. vLLM's own indices change their meaning between releases."""

    base_layer: Any
    lora_a_stacked: Tensor  # [L, V, R]
    lora_b_stacked: Tensor
    punica_wrapper: Any

    def forward(self, x: Tensor) -> Tensor:
        tokens, ids = self.punica_wrapper.tokens, x.reshape(-1)
        slots, last_id = tokens.slots[: ids.shape[0]], self.lora_a_stacked.shape[1] - 1
        hidden = self.lora_a_stacked[slots.clamp(min=0), ids.clamp(0, last_id)]
        y = self.base_layer.forward(ids)
        serving.expand(y, hidden[None], [self.lora_b_stacked], tokens, 0, add_inputs=True)
        return y.view(*x.shape, y.shape[-1])


class EmbeddingAddOn(LayerCandidate):
    mixin = _Embedding

    def sample(self, rows: int) -> tuple[Tensor, ...]:
        vocabulary = self.layer.base_layer.org_vocab_size
        return (torch.randint(vocabulary, (rows,), device=self.device, generator=self.generator),)

    def call(self, sample: tuple[Tensor, ...]) -> Tensor:
        return self.layer(*sample)

    def load_adapters(self, sample: tuple[Tensor, ...], base_output: Tensor) -> None:
        stacked = self.layer.lora_a_stacked
        _, vocabulary, rank = stacked.shape
        # A one-hot row has this root mean square.
        gain = (samples.root_mean_square(base_output) or 1) / vocabulary**-0.5 / self._embed_scale()
        b_shape = (base_output.shape[-1], rank)
        self.adapters = samples.random_adapters(self, (rank, vocabulary), [b_shape], stacked.dtype, gain)
        for index, slot in enumerate(self.slots):
            (a,), (b,) = samples.factors(self.adapters, index)
            self.layer.set_lora(slot, a, b)

    def term(self, sample: tuple[Tensor, ...], choice: Tensor) -> Tensor:
        hidden = reference.shrink_embedding(sample[0], self.adapters, choice)
        return self._embed_scale() * reference.expand(hidden, self.adapters, choice)

    def _embed_scale(self) -> float:
        """Gemma's embeddings scale their result, adapters included."""
        scale = getattr(self.layer.base_layer, "embed_scale", None)
        return 1.0 if scale is None else float(scale)


class LogitsAddOn(LayerCandidate):
    """`head` is the model's `lm_head`, whose weight vLLM hands to the layer at each call."""

    def __init__(self, layer: Any, metadata: Metadata, head: Any) -> None:
        super().__init__(layer, metadata)
        self.head, self.max_rows = head, min(self.max_rows, _MOST_LOGIT_ROWS)

    def sample(self, rows: int) -> tuple[Tensor, ...]:
        return (samples.linear_input(self, (rows, self.layer.hidden_size), self.layer.dtype, self.head),)

    def call(self, sample: tuple[Tensor, ...]) -> Tensor:
        # `forward` would go on to scale and cap the logits.
        return self.layer._get_logits(sample[0], self.head, None)

    def run(self, sample: tuple[Tensor, ...], slots: list[int]) -> Tensor:
        return super().run(sample, slots[::-1])

    def load_adapters(self, sample: tuple[Tensor, ...], base_output: Tensor) -> None:
        a, b, gain = (
            self.layer.lora_a_stacked,
            self.layer.lora_b_stacked,
            samples.gain(sample[0], base_output),
        )
        self.adapters = samples.random_adapters(self, a.shape[-2:], [b.shape[-2:]], a.dtype, gain)
        for index, slot in enumerate(self.slots):
            (a,), (b,) = samples.factors(self.adapters, index)
            self.layer.set_lora(slot, a, b)

    def term(self, sample: tuple[Tensor, ...], choice: Tensor) -> Tensor:
        return reference.delta(sample[0], self.adapters, choice)
