"""The models and batches that are timed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

ADAPTERS = 8
RANK = 16
# What the static cache holds beyond the prompt. Attention reads all of it, so more would hide the adapters.
NEW_TOKENS = 32


class Setup(NamedTuple):
    title: str
    config: Mapping[str, Any]  # for transformers' AutoConfig.for_model
    device: str = "cuda"
    compiled: bool = True  # and captured in CUDA graphs
    sequences: int = 32
    prompt_tokens: int = 256
    phases: tuple[str, ...] = ("decode", "prefill")
    swaps: bool = False

    @property
    def name(self) -> str:
        return self.title

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.config

    def tokens(self, phase: str) -> int:
        return self.sequences * (self.prompt_tokens if phase == "prefill" else 1)


SETUPS = {
    "llama": Setup(
        "Llama-3-8B",
        dict(
            model_type="llama",
            vocab_size=128256,
            hidden_size=4096,
            intermediate_size=14336,
            num_hidden_layers=32,
            num_attention_heads=32,
            num_key_value_heads=8,
            rope_theta=5e5,
        ),
        swaps=True,
    ),
    "qwen": Setup(
        "Qwen3-30B-A3B, 4 of its 48 layers",
        dict(
            model_type="qwen3_moe",
            vocab_size=151936,
            hidden_size=2048,
            moe_intermediate_size=768,
            num_hidden_layers=4,
            num_attention_heads=32,
            num_key_value_heads=4,
            head_dim=128,
            num_experts=128,
            num_experts_per_tok=8,
            norm_topk_prob=True,
            rope_theta=1e6,
        ),
    ),
    "smollm": Setup(
        "SmolLM2-135M",
        dict(
            model_type="llama",
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
            rope_theta=1e5,
        ),
        device="cpu",
        compiled=False,
        sequences=8,
        prompt_tokens=32,
        phases=("decode",),
    ),
}
