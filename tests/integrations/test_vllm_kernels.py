"""Our three calls beside vLLM's Triton kernels, on a GPU."""

import importlib
import importlib.util
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.integrations.pairs import assert_near, make_pair, prepared

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]

DEVICE = "cuda"
# Both libraries compile for each layer, so few are drawn, and each meets many batches.
LAYERS = st.fixed_dictionaries(
    dict(
        inputs=st.sampled_from([64, 328, 1024, 4096]),
        widths=st.lists(st.sampled_from([40, 128, 1000, 2048]), min_size=1, max_size=3),
        rank=st.sampled_from([1, 8, 16, 32, 64, 128]),
        dtype=st.sampled_from([torch.bfloat16, torch.float16]),
        num_slots=st.integers(1, 20),
        offset=st.sampled_from([0, 16, 24]),
        scaling=st.sampled_from([1.0, 0.5]),
        add_inputs=st.booleans(),
    )
)


def _vllm():
    utils = importlib.import_module("vllm.lora.ops.triton_ops.utils")
    # These are keyed by address alone, so they go stale between layers.
    utils._LORA_A_PTR_DICT.clear()
    utils._LORA_B_PTR_DICT.clear()
    return importlib.import_module("vllm.lora.ops.triton_ops")


@given(layer=LAYERS, rows=st.sampled_from([1, 7, 33, 200, 1100]), seed=st.integers(0, 999))
def test_the_calls_agree_with_vllms(layer, rows, seed):
    vllm, generator, num_slots = _vllm(), random.Random(seed), layer["num_slots"]
    pair = make_pair(DEVICE, rows, **layer)
    for tokens in (rows, *(generator.randint(1, rows) for _ in range(3))):
        in_use = generator.sample(range(-1, num_slots), generator.randint(1, num_slots + 1))
        slots = generator.choices(in_use, k=tokens)
        # With no adapter at all, vLLM would leave hidden unwritten.
        slots[generator.randrange(tokens)] = generator.randrange(num_slots)
        own, theirs = (
            prepared(slots, DEVICE, 2048, num_slots, **library).meta_args(rows, tokens % 2 == 0)
            for library in ({}, {"library": vllm})
        )
        (hidden, y), (their_hidden, their_y) = pair.run(own), pair.run(theirs, vllm)
        pair.assert_right(slots, hidden, y)
        torch.testing.assert_close(hidden, their_hidden, rtol=1e-4, atol=1e-4)
        assert_near(y, their_y, layer["dtype"])
