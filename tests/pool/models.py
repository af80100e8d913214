"""Small random models, adapters that PEFT saves for them, and PEFT's own results."""

import copy

import peft
import torch
import transformers

VOCABULARY = 96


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


def save_adapter(base, folder, safe_serialization=True, **fields):
    """PEFT starts B at zero, where an adapter that is ignored would pass every test."""
    fields = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], **fields}
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**fields))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            std = 0.2 if "lora_B" in name else 1
            torch.nn.init.normal_(parameter, std=std * parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder, safe_serialization=safe_serialization)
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
