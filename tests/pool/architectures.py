"""A tiny random model of any causal architecture in transformers, made by shrinking its default config."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.pool.models import VOCABULARY

ALL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_PARAMETERS = 30_000_000

# Each size, and the names that configs have for it.
_SIZES = [
    (VOCABULARY, "vocab_size unpadded_vocab_size vocab_size_per_layer_input"),
    (32, "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size embedding_dim"),
    (32, "input_embedding_size output_embedding_size attention_hidden_size lru_width mamba_d_ssm"),
    (48, "intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size"),
    (48, "decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp dense_intermediate_size"),
    (48, "shared_intermediate_size prefix_dense_intermediate_size"),
    (24, "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    (24, "expert_ffn_hidden_size expert_intermediate_size"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    (4, "num_key_value_heads num_kv_heads linear_num_key_heads linear_num_value_heads linear_num_heads"),
    (8, "head_dim kv_channels global_head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (8, "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input laurel_rank"),
    (16, "kv_lora_rank q_lora_rank o_lora_rank index_head_dim mamba_d_head mamba_head_dim"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts index_n_heads"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace"),
    (8, "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size"),
    (64, "max_position_embeddings n_positions max_seq_len"),
    (0, "num_kv_shared_layers"),
]
_TINY = {name: size for size, names in _SIZES for name in names.split()}
_TOKENS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
# What the rules above get wrong, or what switches on the parts that an architecture is known for.
_SPECIAL = {
    "bamba": dict(attn_layer_indices=[1]),
    "falcon_h1": dict(mamba_d_head=8),
    "gemma4_text": dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=24),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]]),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "mamba2": dict(head_dim=16),
    "bailing_hybrid": dict(head_dim=8, num_experts_per_tok=2, n_group=1, topk_group=1),
    "dbrx": dict(attn_config=dict(rope_theta=1e4, kv_n_heads=4, clip_qkv=8.0)),
    "deepseek_v2": dict(num_experts_per_tok=2, num_key_value_heads=4),
    "dots1": dict(n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "longcat_flash": dict(head_dim=8, num_layers=2, zero_expert_num=2),
    "mimo_v2_flash": dict(num_key_value_heads=2, head_dim=24),
    "nemotron": dict(num_key_value_heads=4),
    "reformer": dict(axial_pos_embds=False, attn_layers=["local"] * 2),
    "xmod": dict(default_language="en_XX"),
    "zamba": dict(
        attn_layer_period=2,
        attn_layer_offset=1,
        num_hidden_layers=6,
        layers_block_type=None,
        attention_hidden_size=64,
        attention_head_dim=16,
    ),
    "zaya": dict(num_experts_per_tok=1),
    **{kind: dict(head_dim=8) for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}


class NotBuilt(Exception):
    """The shrunken config gives no model that runs."""


def _shrunk(config):
    """The fields for a tiny config of the same class."""
    defaults = config.to_dict()
    layers = next((defaults[name] for name in ("num_hidden_layers", "n_layer") if name in defaults), None)
    fields = {name: size for name, size in _TINY.items() if type(defaults.get(name)) is int}
    fields |= {name: token for name, token in _TOKENS.items() if name in defaults}
    if "qk_rope_head_dim" in fields:
        fields.pop("head_dim", None)
    for name, value in defaults.items():
        if isinstance(value, list) and len(value) == layers:  # It has an entry for each layer.
            fields[name] = [_TINY[name]] * 4 if name in _TINY else [*value[:3], value[-1]]
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), transformers.PretrainedConfig):
            fields[name] = _shrunk(inner) | ({"model_type": inner.model_type} if inner.model_type else {})
    return fields | ({"is_decoder": True} if "is_decoder" in defaults else {})


@torch.no_grad()
def tiny_causal(kind):
    try:
        fields = _shrunk(transformers.AutoConfig.for_model(kind)) | _SPECIAL.get(kind, {})
        config = transformers.AutoConfig.for_model(kind, **fields)
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        if size > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        for path, parameter in model.named_parameters():
            if parameter.dim() > 1 and "A_log" not in path:
                parameter.normal_(std=0.12)
        if not model(input_ids=torch.full((2, 5), 7), use_cache=False).logits.isfinite().all():
            raise ValueError("its logits are not finite")
    except Exception as error:
        raise NotBuilt(f"{kind}: {error!r:.200}") from error
    return model
