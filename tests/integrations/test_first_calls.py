"""The first call in a process, where no earlier pool has put its stand-ins on a library's classes."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PRELUDE = """
import torch, transformers, lora_ops

def with_adapter(model, layer):
    pool = lora_ops.attach(model, 1, 4, [layer])
    pool.create("a", config=dict(r=4, target_modules=[layer], init_lora_weights=False))
    return pool
"""


def run(script):
    subprocess.run([sys.executable, "-c", PRELUDE + script], check=True, cwd=Path(__file__).parents[2])


def test_a_pipeline_that_is_imported_after_attach_takes_adapter_names():
    run("""
from tests.integrations.words import tokenizer
from tests.pool.models import tiny

pool = with_adapter(model := tiny("bert"), "value")
pipe = transformers.pipeline("text-classification", model, tokenizer=tokenizer(), device="cpu")
assert pipe(["5 6"], adapter_names=["a"]) == pool.use("a")(pipe)(["5 6"]) != pipe(["5 6"])
""")


def test_a_text_encoder_with_a_pool_of_its_own_follows_the_scale():
    pytest.importorskip("diffusers")
    run("""
from tests.integrations.diffusion.tiny import close, draw, pipeline

bare = draw(pipe := pipeline("sd"))
with with_adapter(pipe.text_encoder, "v_proj").use("a"):
    assert not torch.allclose(draw(pipe), bare)
    close(draw(pipe, cross_attention_kwargs={"scale": 0}), bare)
""")
