"""The base model of the saved adapter. It has an embedding, attention, a router, experts and a head."""

import zlib

import torch
import transformers


def base_model():
    """The weights come from their names, so they do not depend on how transformers draws them."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=24,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        num_experts=3,
        num_experts_per_tok=2,
        moe_intermediate_size=12,
    )
    model = transformers.Qwen3MoeForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        angles = torch.arange(weight.numel(), dtype=torch.float64) ** 2 + zlib.crc32(name.encode())
        weight.copy_(0.3 * angles.sin().view(weight.shape) + (weight.dim() == 1))
    return model


@torch.no_grad()
def logits(model):
    return model(torch.tensor([[3, 20, 7, 11], [5, 1, 23, 0]])).logits
