"""Small random models, adapters that PEFT saves for them, and PEFT's own results."""

import copy
import json

import peft
import safetensors.torch
import torch
import transformers

import lora_ops

VOCABULARY = 96
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_BLOCK = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4)
_ENCODER = dict(_BLOCK, intermediate_size=48, max_position_embeddings=32, num_labels=3, initializer_range=0.2)
_DECODER = dict(_BLOCK, intermediate_size=48, num_key_value_heads=2, head_dim=8, initializer_range=0.15)
_MOE = dict(_DECODER, num_experts_per_tok=2)
_FAMILIES = {
    "bert": ("BertForSequenceClassification", _ENCODER),
    "bert_mlm": ("BertForMaskedLM", _ENCODER),
    "gemma": ("Gemma3ForCausalLM", dict(_DECODER, sliding_window=4)),
    "gpt2": ("GPT2LMHeadModel", dict(_BLOCK, n_positions=32, initializer_range=0.15)),
    "gpt_oss": ("GptOssForCausalLM", dict(_MOE, num_local_experts=4, sliding_window=4)),
    "llama": ("LlamaForCausalLM", _DECODER),
    "mixtral": ("MixtralForCausalLM", dict(_MOE, num_local_experts=4)),
    "opt": ("OPTForCausalLM", dict(_BLOCK, ffn_dim=48, max_position_embeddings=32, init_std=0.15)),
    "qwen3_moe": ("Qwen3MoeForCausalLM", dict(_MOE, num_experts=4, moe_intermediate_size=24)),
    "roberta": ("RobertaForSequenceClassification", _ENCODER),
    "t5": ("T5ForConditionalGeneration", dict(_BLOCK, d_kv=8, d_ff=48, num_decoder_layers=2)),
}


def tiny(family, **fields):
    """Biases and norms are random too: at their usual 0 and 1, a misplaced one would not show."""
    torch.manual_seed(0)
    name, sizes = _FAMILIES[family]
    kind = getattr(transformers, name)
    ids = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=None)
    model = kind(kind.config_class(**{**ids, **sizes, **fields})).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith("bias"):
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def llama(hidden=32, layers=2, **fields):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=hidden**-0.5,
        eos_token_id=None,
        **fields,
    )
    return transformers.LlamaForCausalLM(config).eval()


def tokens(sequences, length=5):
    return torch.randint(VOCABULARY, (sequences, length), generator=torch.Generator().manual_seed(1))


def random_peft_model(base, **fields):
    """PEFT starts B at zero, where an adapter that is ignored would pass every test."""
    fields = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], **fields}
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**fields))
    for name, parameter in model.named_parameters():
        if "lora_" in name and "magnitude" not in name:
            std = 0.2 if "lora_B" in name else 1
            torch.nn.init.normal_(parameter, std=std * parameter.shape[-1] ** -0.5)
        elif parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def save_adapter(base, folder, safe_serialization=True, save_embedding_layers="auto", **fields):
    model = random_peft_model(base, **fields)
    model.save_pretrained(folder, safe_serialization, save_embedding_layers=save_embedding_layers)
    return folder


def with_peft(base, folder):
    """A copy of the base that runs the folder's adapter in the base's dtype, or none for None."""
    model = copy.deepcopy(base)
    if folder is None:
        return model
    return peft.PeftModel.from_pretrained(model, folder, autocast_adapter_dtype=False, torch_device="cpu")


@torch.no_grad()
def peft_logits(base, folders, ids):
    """Each sequence's logits under its own folder's adapter."""
    rows = zip(folders, ids, strict=True)
    return torch.cat([with_peft(base, folder)(row[None]).logits for folder, row in rows])


def assert_matches_peft(model, base, folders):
    ids = tokens(len(folders))
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, peft_logits(base, folders, ids), atol=1e-4, rtol=0)


def save_adapters(base, folder, *cases):
    return [save_adapter(base, folder / str(index), **fields) for index, fields in enumerate(cases)]


def read_tensors(folder):
    return {key: t.clone() for key, t in safetensors.torch.load_file(folder / WEIGHTS).items()}


def write_tensors(folder, tensors):
    """A tensor of None is left out."""
    kept = {key: t.contiguous().clone() for key, t in tensors.items() if t is not None}
    safetensors.torch.save_file(kept, folder / WEIGHTS)


def edit_config(folder, **fields):
    (folder / CONFIG).write_text(json.dumps({**json.loads((folder / CONFIG).read_text()), **fields}))


def pooled(base, folders, max_rank=8):
    """A copy of the base, and its pool, where each adapter has its folder's path for a name."""
    model = copy.deepcopy(base)
    pool = lora_ops.attach(model, len(folders), max_rank)
    for folder in folders:
        pool.load(str(folder), folder)
    return model, pool


def names_of(folders):
    return [folder and str(folder) for folder in folders]


@torch.no_grad()
def logits(model, ids):
    decoder = {"decoder_input_ids": ids[:, :3]} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **decoder).logits


def assert_mix_matches_peft(base, folders, references=None, max_rank=8):
    """One batch with a row for each adapter and a bare one. PEFT runs `references`, if they are given."""
    model, pool = pooled(base, folders, max_rank)
    ids = tokens(len(folders) + 1)
    bare = logits(base, ids)
    expected = bare.clone()
    for row, folder in enumerate(references or folders, start=1):
        expected[row] = logits(with_peft(base, folder), ids[row, None])[0]
        assert (expected[row] - bare[row]).abs().max() > 3e-3, f"adapter {row - 1} has no effect"
    with pool.use([None, *names_of(folders)]):
        errors = (logits(model, ids) - expected).flatten(1).abs().amax(1)
    assert errors.max() < 1e-4, f"errors of the bare row and of each adapter: {errors.tolist()}"
    torch.testing.assert_close(logits(model, ids), bare, atol=1e-4, rtol=0)
