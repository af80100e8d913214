"""Tiny models and adapters on disk, and the logprobs that PEFT gives with them."""

import copy
import itertools
import json
import re
import shutil
from pathlib import Path

import peft
import safetensors.torch
import tokenizers
import torch
import transformers

VOCABULARY, HIDDEN, INNER, EXPERTS, LAYERS = 128, 64, 32, 4, 2
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_ALL = (*_ATTENTION, *_MLP)
# By name, each adapter's rank and targets.
ADAPTERS = {
    "wide": (16, _ALL),
    "narrow": (4, _ALL),
    "attention": (8, ("q_proj", "v_proj")),
    "mlp": (8, _MLP),
    "tokens": (8, ("embed_tokens", "lm_head", "o_proj")),
    "more tokens": (4, ("embed_tokens", "v_proj")),
}


_SIZES = dict(
    vocab_size=VOCABULARY, hidden_size=HIDDEN, intermediate_size=INNER, num_hidden_layers=LAYERS,
    num_attention_heads=2, num_key_value_heads=1, head_dim=32, max_position_embeddings=128,
    initializer_range=HIDDEN**-0.5, bos_token_id=None, eos_token_id=None,
)  # fmt: skip
IMAGE_TOKEN, IMAGE_SIZE, PATCH_SIZE = VOCABULARY - 1, 8, 4


def _new_model(family, changes):
    sizes = _SIZES | changes
    if family == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, attention_bias=True))
    if family == "qwen3_moe":
        experts = dict(
            num_experts=EXPERTS, num_experts_per_tok=2, moe_intermediate_size=sizes["intermediate_size"]
        )
        return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **experts))
    if family == "deepseek_v3":  # with no experts, and the only latent size that vLLM has on a CPU
        latents = dict(
            kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=16, v_head_dim=16, q_lora_rank=32,
            num_key_value_heads=2, head_dim=64, first_k_dense_replace=LAYERS, num_nextn_predict_layers=0,
        )  # fmt: skip
        return transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**sizes | latents))
    tower = transformers.CLIPVisionConfig(
        hidden_size=HIDDEN, intermediate_size=INNER, num_hidden_layers=1, num_attention_heads=2,
        image_size=IMAGE_SIZE, patch_size=PATCH_SIZE, hidden_act="relu", initializer_factor=2.0,
    )  # fmt: skip
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=transformers.Qwen2Config(**sizes), vision_feature_layer=-1,
        image_token_index=IMAGE_TOKEN, image_seq_length=(IMAGE_SIZE // PATCH_SIZE) ** 2,
    )  # fmt: skip
    return transformers.LlavaForConditionalGeneration(config)


def _base(family, seed, changes):
    torch.manual_seed(seed)
    model = _new_model(family, changes)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        if "embed_tokens" in name:
            parameter.data *= HIDDEN**0.5
    return model.half().float().eval()


def _linear_layers(model):
    """Names, inputs and outputs. Each expert's projections count as layers."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            yield name, module.in_features, module.out_features
        elif name.endswith(".experts"):
            sizes = HIDDEN, model.config.moe_intermediate_size
            for index, projection in itertools.product(range(EXPERTS), _MLP):
                yield f"{name}.{index}.{projection}", *(sizes[::-1] if projection == "down_proj" else sizes)


def _write_adapter(folder, model, rank, targets):
    """With a pair of tensors for each expert, which both vLLM and PEFT read."""
    tensors = {}
    for name, inputs, outputs in _linear_layers(model):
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


def _tokenizer():
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


class Model:
    """`folder` holds the checkpoint, and `adapter(name)` one of `adapters`."""

    def __init__(self, root: Path, family, seed=0, adapters=ADAPTERS, **sizes):
        self.root, self.folder, self.base = root, str(root / "model"), _base(family, seed, sizes)
        self.adapters, self._float_folder = adapters, self.folder
        copy.deepcopy(self.base).half().save_pretrained(self.folder)
        self.processor = _tokenizer()
        if family == "llava":
            self.processor.add_special_tokens(dict(additional_special_tokens=[f"w{IMAGE_TOKEN}"]))
            images = transformers.CLIPImageProcessor(
                size=dict(shortest_edge=IMAGE_SIZE), crop_size=IMAGE_SIZE
            )
            self.processor = transformers.LlavaProcessor(
                images, self.processor, PATCH_SIZE, "default", image_token=f"w{IMAGE_TOKEN}",
                num_additional_image_tokens=1,
            )  # fmt: skip
        self.processor.save_pretrained(self.folder)
        torch.manual_seed(1)
        for name, (rank, targets) in adapters.items():
            _write_adapter(root / name, self.base, rank, targets)
        self._adapted, self._served = {None: self.base}, root
        if family == "llava":
            self._serve_with_older_names()

    def _serve_with_older_names(self):
        """vLLM knows CLIP's tensors by the names that earlier releases of transformers gave them."""
        self._served = shutil.copytree(self.root, self.root / "older")
        self.folder = str(self._served / "model")
        for file in self._served.glob("*/*.safetensors"):
            tensors = safetensors.torch.load(file.read_bytes())
            older = {
                re.sub(r"vision_tower\.(?!vision_model)", r"\g<0>vision_model.", name): name
                for name in tensors
            }
            safetensors.torch.save_file({new: tensors[name] for new, name in older.items()}, file)

    def in_int4(self):
        """Rounds the projections, and makes `folder` a checkpoint of compressed-tensors with their codes."""
        from compressed_tensors.compressors import pack_to_int32

        file, quantized = Path(self.folder, "model.safetensors"), {}
        rounded = safetensors.torch.load_file(file)
        for name, weight in rounded.items():
            if name.endswith("_proj.weight"):
                groups = weight.unflatten(1, (-1, 32))
                scales = groups.abs().amax(-1, keepdim=True) / 7
                codes = (groups / scales).round()
                weight.copy_((codes * scales).flatten(1))
                quantized[f"{name}_packed"] = pack_to_int32(codes.flatten(1).to(torch.int8), 4)
                quantized |= {f"{name}_scale": scales[..., 0], f"{name}_shape": torch.tensor(weight.shape)}
            else:
                quantized[name] = weight
        safetensors.torch.save_file(rounded, file, dict(format="pt"))
        self._adapted[None] = self._load_base()
        self.folder = str(shutil.copytree(self.folder, self.root / "int4"))
        safetensors.torch.save_file(quantized, Path(self.folder, "model.safetensors"))
        scheme = dict(num_bits=4, type="int", symmetric=True, strategy="group", group_size=32)
        config = json.loads((path := Path(self.folder, "config.json")).read_text())
        config["quantization_config"] = dict(
            quant_method="compressed-tensors", format="pack-quantized", ignore=["lm_head", r"re:.*\.gate$"],
            config_groups=dict(all=dict(targets=["Linear"], weights=scheme)),
        )  # fmt: skip
        path.write_text(json.dumps(config))
        return self

    def _load_base(self):
        return type(self.base).from_pretrained(self._float_folder, dtype=torch.float32)

    def image_inputs(self, image):
        return dict(self.processor.image_processor(image, return_tensors="pt"))

    def adapter(self, name):
        return str(self._served / name)

    def folder_to_reload(self):
        """With LoRA on, vLLM reloads an expert's weight only under the name that PEFT would give it."""
        tensors = safetensors.torch.load_file(Path(self.folder, "model.safetensors"))
        named = {re.sub(r"(experts\.\d+\.\w+)", r"\1.base_layer", name): one for name, one in tensors.items()}
        (folder := self.root / "reload").mkdir(exist_ok=True)
        safetensors.torch.save_file(named, folder / "model.safetensors")
        return str(folder)

    @torch.no_grad()
    def logprobs(self, name, tokens, **inputs):
        """PEFT's, in float32, of every token after the first."""
        if name not in self._adapted:
            self._adapted[name] = peft.PeftModel.from_pretrained(self._load_base(), self.root / name).eval()
        ids = torch.tensor(tokens)
        logits = self._adapted[name](input_ids=ids[None], **inputs).logits[0, :-1]
        return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]

    def assert_served(self, name, tokens, logprobs, tolerance=0.02, **inputs):
        """`logprobs` are those of the last tokens. The base model's must be far from them."""
        actual = torch.tensor(logprobs)
        expected, base = (
            self.logprobs(adapter, tokens, **inputs)[-len(actual) :] for adapter in (name, None)
        )
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=tolerance, msg=lambda text: f"{name}: {text}"
        )
        assert name is None or (expected - base).abs().max() > 3 * tolerance, name


def prompt(length, seed):
    return torch.randint(VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
