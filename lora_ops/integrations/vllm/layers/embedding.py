"""vLLM's embedding layer, for token ids of any shape."""

from torch import Tensor
from vllm.lora.layers import VocabParallelEmbeddingWithLoRA


class FlatEmbedding(VocabParallelEmbeddingWithLoRA):
    """vLLM takes the first dimension for the tokens. Of [1, T] ids, all would read the first one's A."""

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x.reshape(-1))
        return y.view(*x.shape, y.shape[-1])
