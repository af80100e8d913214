"""The layers to tune, from a Hugging Face config or from the command line."""

import os
from pathlib import Path
from typing import NamedTuple

from fake_impls import checks
from lora_ops._files import read_json_object

# The models whose block `of_config` describes. Others differ in ways that a config does not tell.
_MODEL_TYPES = (
    "deepseek_v2", "deepseek_v3", "gemma", "gemma2", "gemma3_text", "glm4_moe", "gpt_oss", "granite", "llama",
    "mistral", "mixtral", "olmo2", "olmoe", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3",
)  # fmt: skip


class LayerShape(NamedTuple):
    """The fields of a `Shape` that a model fixes."""

    in_features: int
    out_features: tuple[int, ...]
    top_k: int = 0
    experts: int = 1
    is_w2: bool = False


def _sizes(text: str, separator: str) -> tuple[int, ...]:
    """Parses positive integers. Returns none at all if some word is not one."""
    words = [word.strip() for word in text.split(separator)]
    return tuple(map(int, words)) if all(word.isdecimal() and int(word) > 0 for word in words) else ()


def parse_dense(text: str) -> list[LayerShape]:
    """Parses the value of `--dense`."""
    in_features, _, out_features = text.partition(":")
    if len(_sizes(in_features, ",")) != 1 or not 1 <= len(_sizes(out_features, ",")) <= checks.MAX_SLICES:
        raise ValueError(
            f"--dense takes the inputs and 1 to {checks.MAX_SLICES} slice widths, "
            f"as in 4096:4096,1024,1024, got {text!r}"
        )
    return [LayerShape(int(in_features), _sizes(out_features, ","))]


def parse_experts(text: str) -> list[LayerShape]:
    """Parses the value of `--experts` into w13 and w2."""
    if len(sizes := _sizes(text, ":")) != 4:
        raise ValueError(f"--experts takes HIDDEN:INNER:EXPERTS:TOP_K, as in 2048:768:128:8, got {text!r}")
    return _experts("--experts", *sizes)


def _experts(source: str, hidden: int, inner: int, experts: int, top_k: int) -> list[LayerShape]:
    if experts > checks.MAX_EXPERTS:
        raise ValueError(f"{source}: there must be at most {checks.MAX_EXPERTS} experts, got {experts}")
    return [
        LayerShape(hidden, (inner, inner), top_k, experts),
        LayerShape(inner, (hidden,), top_k, experts, True),
    ]


def _mlp(hidden: int, inner: int) -> list[LayerShape]:
    return [LayerShape(hidden, (inner, inner)), LayerShape(inner, (hidden,))] if inner else []


def of_config(path: Path) -> list[LayerShape]:
    """Lists a Llama-like block's layers as engines run them: q, k and v fused, and gate and up fused."""
    path = path / "config.json" if path.is_dir() else path
    if not os.path.exists(path):
        raise ValueError(f"cannot read {path}: there is no such file, and nothing is downloaded")
    config = read_json_object(path)
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    if (kind := config.get("model_type", "llama")) not in _MODEL_TYPES:
        raise ValueError(
            f"{path}: the layers of model_type {kind!r} are not known: give --dense or --experts"
        )

    def size(*names: str, default: int | None = None) -> int:
        for name in names:
            if value := config.get(name):
                if type(value) is not int or value < 0:
                    raise ValueError(f"{path}: {name} must be a positive integer, got {value!r}")
                return value
        if default is None:
            raise ValueError(f"{path} has no {' or '.join(names)}: give its shapes with --dense or --experts")
        return default

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head = size("head_dim", default=hidden // heads)
    keys = size("num_key_value_heads", default=heads) * head
    layers = []
    if not config.get("kv_lora_rank"):  # latent attention has projections of its own
        layers += [LayerShape(hidden, (heads * head, keys, keys)), LayerShape(heads * head, (hidden,))]
    experts = size("num_experts", "num_local_experts", "n_routed_experts", default=0)
    if experts:
        inner = size("moe_intermediate_size", "intermediate_size")
        top_k = size("num_experts_per_tok", "experts_per_token")
        layers += _experts(str(path), hidden, inner, experts, top_k)
        shared = size("n_shared_experts", default=0) * inner
        layers += _mlp(hidden, size("shared_expert_intermediate_size", default=shared))
    has_dense_blocks = config.get("first_k_dense_replace") or config.get("mlp_only_layers")
    if not experts or has_dense_blocks or size("decoder_sparse_step", default=1) > 1:
        layers += _mlp(hidden, size("intermediate_size"))
    return layers
