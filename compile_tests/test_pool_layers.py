"""Every kind of layer and of adapter in one compiled graph, and what may compile another."""

import copy
import functools

import pytest
import torch
from torch._dynamo.utils import counters

import lora_ops
from tests.pool.layers.test_experts import experts_of
from tests.pool.layers.test_fp8 import SIZES, quantised
from tests.pool.models import logits, save_adapter, tiny, tokens, with_peft
from tests.pool.test_attach import Doubled
from tests.support.back_ends import DEVICES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# Each stage may compile once, for its first adapter.
STAGES = {
    "qwen3_moe": [
        [
            {"target_modules": ["q_proj"]},
            {"target_modules": [], "target_parameters": [*EXPERTS, "gate.weight"], "r": 7},
            {"target_modules": ["embed_tokens", "lm_head"], "target_parameters": EXPERTS[1:], "r": 2},
        ],
        [
            {"target_modules": ["q_proj"], "use_dora": True},
            {"target_modules": ["o_proj", "embed_tokens"], "use_dora": True},
            {"target_modules": ["v_proj"], "lora_bias": True},
        ],
        [
            {"modules_to_save": ["model.norm", "lm_head", "embed_tokens"]},
            {"modules_to_save": ["lm_head"], "r": 3},
        ],
    ],
    "gpt2": [[{"target_modules": ["c_attn"]}, {"target_modules": ["wpe", "wte", "c_fc"], "r": 8}]],
}


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.fixture(autouse=True)
def fresh_counters():
    counters.clear()
    with torch.no_grad():
        yield


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", STAGES)
def test_only_the_first_dora_or_replaced_module_compiles(family, device, tmp_path):
    # The head of more than 512 rows is replaced in pieces.
    base, ids = tiny(family, num_hidden_layers=1, vocab_size=600), tokens(3)
    model = copy.deepcopy(base).to(device)
    pool, expected = lora_ops.attach(model, num_slots=2, max_rank=8), {None: logits(base, ids)}
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(model, fullgraph=True, **options)

    def check(names):
        with pool.use(names):
            came = compiled(ids.to(device), use_cache=False).logits.cpu()
        wanted = torch.stack([expected[name][row] for row, name in enumerate(names)])
        torch.testing.assert_close(came, wanted, atol=1e-4, rtol=0)

    check([None] * 3)
    for count, stage in enumerate(STAGES[family], 1):
        for fields in stage:
            name = str(len(expected))
            folder, earlier = save_adapter(base, tmp_path / name, **fields), list(expected)
            expected[name] = logits(with_peft(base, folder), ids)
            pool.load(name, folder)
            for other in earlier[-2:]:
                check([other, name, None])
            assert graphs() == count
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_beams_and_single_names_share_the_graph_of_a_plain_batch(tmp_path):
    base = tiny("llama", num_hidden_layers=1)
    folder, model = save_adapter(base, tmp_path), copy.deepcopy(base)
    pool = lora_ops.attach(model, 1, 4)
    pool.load("a", folder)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    ids, options = tokens(2), {"max_new_tokens": 1, "use_cache": False, "do_sample": True, "top_k": 1}
    adapted, bare = (own.generate(input_ids=ids, **options) for own in (with_peft(base, folder), base))

    with pool.use(["a", "a", None, None]):
        plain = model.generate(ids.repeat_interleave(2, 0), **options)
    assert torch.equal(plain, torch.stack([adapted[0], adapted[0], bare[1], bare[1]]))
    with pool.use(["a", None]):
        assert torch.equal(model.generate(ids, num_return_sequences=2, **options), plain)
    with pool.use("a"):
        assert torch.equal(model.generate(ids, num_return_sequences=2, **options)[::2], adapted)
    assert graphs() == 1


@pytest.mark.gpu
def test_a_captured_graph_serves_layers_that_were_idle():
    base = tiny("llama")
    block = base.cuda().model.layers[0].mlp
    pool, x = lora_ops.attach(block, 2, 4), torch.randn(2, 5, 32, device="cuda")
    bare, graph = block(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block(x)
    factors = {"lora_A.weight": torch.randn(3, 48), "lora_B.weight": torch.randn(32, 3)}
    pool.load("a", {f"base_model.model.down_proj.{key}": t for key, t in factors.items()}, config={"r": 3})
    with pool.use([None, "a"]):
        graph.replay()
        torch.testing.assert_close(y, block(x))
    torch.testing.assert_close(y[0], bare[0])
    assert not torch.allclose(y[1], bare[1])


def with_own_forward(base):
    model = copy.deepcopy(base)
    model.model.layers[0].mlp.up_proj.__class__ = Doubled
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["block", "own forward"])
def test_quantised_layers_compile_and_are_captured(layout, device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    base = tiny("llama", **SIZES).to(dtype)
    model = (quantised(base, layout) if layout == "block" else with_own_forward(base)).to(device)
    block, x = model.model.layers[0].mlp, torch.randn(2, 3, 256).to(device, dtype)
    pool = lora_ops.attach(model, 1, 4)
    pool.create("a", 4)
    for parameter in pool.parameters("a"):
        torch.nn.init.normal_(parameter, std=0.1)
    runs = [functools.partial(torch.compile(block, fullgraph=True, backend="aot_eager"), x)]
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with pool.use([None, "a"]):
            block(x)
            with torch.cuda.graph(graph):
                y = block(x)
        runs.append(lambda: graph.replay() or y)
    for names in (["a", None], [None, "a"]):
        with pool.use(names):
            expected = block(x).float()
            for run in runs:
                assert (run() - expected).norm() < 0.02 * expected.norm()
    assert graphs() == 1


@pytest.mark.parametrize("kind", ["ungated", "own_limit", "fp8", "fp8_tensor", "fp8_limit", "fp8_ungated"])
def test_other_experts_trace_as_one_graph(kind):
    """A value read on the host, which would wait for a GPU, breaks the graph."""
    model = torch.nn.ModuleDict({"experts": experts_of(kind)})
    pool, experts = lora_ops.attach(model, 1, 4, targets=["experts"]), model.experts
    pool.create("a", 4)
    for parameter in pool.parameters("a"):
        torch.nn.init.normal_(parameter, std=0.1)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    count, hidden = len(experts.down_proj), experts.down_proj.shape[2 if experts.is_transposed else 1]
    for name in ("a", None, "a"):
        x, (weights, ids) = torch.randn(5, hidden), torch.rand(5, count).topk(2)
        with pool.use(name):
            torch.testing.assert_close(compiled(x, ids, weights), experts(x, ids, weights))
    assert graphs() == 1
