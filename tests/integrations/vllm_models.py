"""Tiny models and adapters on disk, and the logprobs that PEFT gives with them."""

import copy
import json
import re
from pathlib import Path

import peft
import safetensors.torch
import tokenizers
import torch
import transformers

VOCABULARY, HIDDEN, INNER, EXPERTS, LAYERS = 128, 64, 32, 4, 2
_ATTENTION = {"q_proj": 64, "k_proj": 32, "v_proj": 32, "o_proj": 64}
_MLP = {"gate_proj": (HIDDEN, INNER), "up_proj": (HIDDEN, INNER), "down_proj": (INNER, HIDDEN)}
_ALL = (*_ATTENTION, *_MLP)
# By name, each adapter's rank and targets.
ADAPTERS = {
    "wide": (16, _ALL),
    "narrow": (4, _ALL),
    "attention": (8, ("q_proj", "v_proj")),
    "mlp": (8, tuple(_MLP)),
    "tokens": (8, ("embed_tokens", "lm_head", "o_proj")),
    "more tokens": (4, ("embed_tokens", "v_proj")),
}


def _base(family, seed):
    torch.manual_seed(seed)
    sizes = dict(
        vocab_size=VOCABULARY, hidden_size=HIDDEN, intermediate_size=INNER, num_hidden_layers=LAYERS,
        num_attention_heads=2, num_key_value_heads=1, head_dim=32, max_position_embeddings=128,
        initializer_range=HIDDEN**-0.5, bos_token_id=None, eos_token_id=None,
    )  # fmt: skip
    if family == "llama":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, attention_bias=True))
    else:
        experts = dict(num_experts=EXPERTS, num_experts_per_tok=2, moe_intermediate_size=INNER)
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **experts))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        if "embed_tokens" in name:
            parameter.data *= HIDDEN**0.5
    return model.half().float().eval()


def _linear_layers(family):
    for block in range(LAYERS):
        for name, outputs in _ATTENTION.items():
            yield f"model.layers.{block}.self_attn.{name}", HIDDEN, outputs
        for mlp in ["mlp"] if family == "llama" else [f"mlp.experts.{index}" for index in range(EXPERTS)]:
            for name, sizes in _MLP.items():
                yield f"model.layers.{block}.{mlp}.{name}", *sizes
    yield "lm_head", HIDDEN, VOCABULARY


def _write_adapter(folder, family, rank, targets):
    """With a pair of tensors for each expert, which both vLLM and PEFT read."""
    tensors = {}
    for name, inputs, outputs in _linear_layers(family):
        if name.endswith(targets):
            tensors[f"{name}.lora_A.weight"] = torch.randn(rank, inputs) / inputs**0.5
            tensors[f"{name}.lora_B.weight"] = torch.randn(outputs, rank) / rank**0.5 / 4
    if "embed_tokens" in targets:
        tensors["model.embed_tokens.lora_embedding_A"] = torch.randn(rank, VOCABULARY)
        tensors["model.embed_tokens.lora_embedding_B"] = torch.randn(HIDDEN, rank) / rank**0.5 / 4
    folder.mkdir()
    named = {f"base_model.model.{name}": tensor.half() for name, tensor in tensors.items()}
    safetensors.torch.save_file(named, folder / "adapter_model.safetensors")
    config = dict(peft_type="LORA", r=rank, lora_alpha=2 * rank, target_modules=targets)
    (folder / "adapter_config.json").write_text(json.dumps(config))


class Model:
    """`folder` holds the checkpoint, and `adapter(name)` one of ADAPTERS."""

    def __init__(self, root: Path, family, seed=0):
        self.root, self.folder, self.base = root, str(root / "model"), _base(family, seed)
        copy.deepcopy(self.base).half().save_pretrained(self.folder)
        words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0")
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
        tokenizer.save_pretrained(self.folder)
        torch.manual_seed(1)
        for name, (rank, targets) in ADAPTERS.items():
            _write_adapter(root / name, family, rank, targets)
        self._adapted = {None: self.base}

    def adapter(self, name):
        return str(self.root / name)

    def folder_to_reload(self):
        """With LoRA on, vLLM reloads an expert's weight only under the name that PEFT would give it."""
        tensors = safetensors.torch.load_file(Path(self.folder, "model.safetensors"))
        named = {re.sub(r"(experts\.\d+\.\w+)", r"\1.base_layer", name): own for name, own in tensors.items()}
        (folder := self.root / "reload").mkdir(exist_ok=True)
        safetensors.torch.save_file(named, folder / "model.safetensors")
        return str(folder)

    @torch.no_grad()
    def logprobs(self, name, tokens):
        """PEFT's, in float32, of every token after the first."""
        if name not in self._adapted:
            base = transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
            self._adapted[name] = peft.PeftModel.from_pretrained(base, self.adapter(name)).eval()
        ids = torch.tensor(tokens)
        logits = self._adapted[name](input_ids=ids[None]).logits[0, :-1]
        return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]

    def assert_served(self, name, tokens, logprobs, tolerance=0.02):
        """`logprobs` are those of the last tokens. The base model's must be far from them."""
        actual = torch.tensor(logprobs)
        expected, base = (self.logprobs(own, tokens)[-len(actual) :] for own in (name, None))
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=tolerance, msg=lambda text: f"{name}: {text}"
        )
        assert name is None or (expected - base).abs().max() > 3 * tolerance, name


def prompt(length, seed):
    return torch.randint(VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
