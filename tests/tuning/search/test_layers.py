import json

import pytest
import transformers

from lora_ops.tuning.search.layers import LayerShape, of_config

LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336}
LLAMA_LAYERS = [
    LayerShape(4096, (4096, 1024, 1024)),
    LayerShape(4096, (4096,)),
    LayerShape(4096, (14336, 14336)),
    LayerShape(14336, (4096,)),
]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (transformers.LlamaConfig(**LLAMA), LLAMA_LAYERS),
        (transformers.LlavaConfig(text_config=transformers.LlamaConfig(**LLAMA)), LLAMA_LAYERS),
        (
            transformers.Qwen3MoeConfig(head_dim=128),
            [
                LayerShape(2048, (4096, 512, 512)),
                LayerShape(4096, (2048,)),
                LayerShape(2048, (768, 768), 8, 128),
                LayerShape(768, (2048,), 8, 128, is_w2=True),
            ],
        ),
        (
            transformers.GptOssConfig(),
            [
                LayerShape(2880, (4096, 512, 512)),
                LayerShape(4096, (2880,)),
                LayerShape(2880, (2880, 2880), 4, 128),
                LayerShape(2880, (2880,), 4, 128, is_w2=True),
            ],
        ),
        (
            transformers.DeepseekV3Config(),
            [
                LayerShape(7168, (2048, 2048), 8, 256),
                LayerShape(2048, (7168,), 8, 256, is_w2=True),
                LayerShape(7168, (2048, 2048)),
                LayerShape(2048, (7168,)),
                LayerShape(7168, (18432, 18432)),
                LayerShape(18432, (7168,)),
            ],
        ),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_configs_as_transformers_saves_them(tmp_path, config, expected):
    config.save_pretrained(tmp_path)
    assert of_config(tmp_path) == of_config(tmp_path / "config.json") == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=1), encoding, newline="\r\n")
    assert of_config(tmp_path) == LLAMA_LAYERS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ('{"hidden_size": 4', "is not JSON"),
        ("[]", "JSON object, got list"),
        ('{"n_embd": 768}', "has no hidden_size: give its shapes with --dense"),
        (json.dumps(LLAMA | {"intermediate_size": [8, 16]}), "intermediate_size must be a positive integer"),
        (
            json.dumps(LLAMA | {"num_experts": 4096, "num_experts_per_tok": 2}),
            "at most 1024 experts, got 4096",
        ),
        (json.dumps(LLAMA | {"model_type": "gpt_neox"}), "'gpt_neox' are not known"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"config.json.*{message}|{message}.*config.json"):
        of_config(tmp_path)
