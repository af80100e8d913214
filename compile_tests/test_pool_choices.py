"""Every way to choose adapters, through compiled code."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.utils import counters

import lora_ops
from lora_ops.pool.choice import table
from tests.pool.choice.test_tokens import close, packed
from tests.pool.models import llama, save_adapters, tokens
from tests.support.back_ends import DEVICES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    cases = [{}, {"target_modules": ["embed_tokens", "up_proj", "lm_head"]}]
    return save_adapters(llama(layers=1), tmp_path_factory.mktemp("adapters"), *cases)


@pytest.fixture
def served(folders, request):
    model = llama(layers=1).to(getattr(request, "param", "cpu"))
    pool = lora_ops.attach(model, 2, 8)
    for name, folder in zip("ab", folders, strict=True):
        pool.load(name, folder)
    counters.clear()
    with torch.no_grad():
        yield model, pool


def compiled(model, target=None):
    options = {"mode": "reduce-overhead"} if model.device.type == "cuda" else {"backend": "aot_eager"}
    return torch.compile(target or model, fullgraph=True, **options)


def assert_one_graph():
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)


@pytest.mark.parametrize("served", DEVICES, indirect=True)
def test_adapter_names_and_threads_share_one_graph(served):
    model, pool = served
    graph, ids = compiled(model), tokens(2).to(model.device)
    for names in (["a", "b"], ["b", "__base__"], [None, None], ["a", "a"]):
        came = graph(ids, use_cache=False, adapter_names=names).logits
        close(came, model(ids, adapter_names=names).logits)
    both_inside, turn = threading.Barrier(2, timeout=60), threading.Lock()

    @torch.no_grad()
    def request(name):
        with pool.use(name):
            both_inside.wait()
            try:
                with turn:
                    came = graph(ids, use_cache=False).logits
            finally:
                both_inside.wait()
        close(came, model(ids, adapter_names=[name] * 2).logits)

    # PyTorch keeps its own CUDA graphs for the thread that imported it, and for backward's.
    if model.device.type == "cpu":
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(request, "ab"))
    assert_one_graph()


@pytest.mark.parametrize("served", DEVICES, indirect=True)
def test_every_index_is_one_graph(served):
    model, pool = served
    graph, ids = compiled(model), tokens(2).to(model.device)
    for names in (["a", "b"], ["b"], ["b", None, "a"], ["a"]):
        with pool.use(names, index=torch.randint(-1, len(names), ids.shape)):
            close(graph(ids, use_cache=False).logits, model(ids).logits)
    assert_one_graph()


@pytest.mark.parametrize("served", DEVICES, indirect=True)
@pytest.mark.parametrize("is_inside_a_function", [False, True])
def test_every_packing_is_one_graph(served, is_inside_a_function):
    model, pool = served
    graph = compiled(model, (lambda **batch: model(**batch)) if is_inside_a_function else None)
    for lengths, names in [([3, 5], ["a", "b"]), ([2, 1, 5], ["b", None, "a"]), ([8], ["b"]), ([4, 4], "a")]:
        batch = {key: packed(lengths)[1][key].to(model.device) for key in ("input_ids", "position_ids")}
        with pool.use(names):
            close(graph(**batch, use_cache=False).logits, model(**batch, use_cache=False).logits)
    assert_one_graph()
    if model.device.type == "cpu":
        with pool.use(["a"] * 3), pytest.raises((ValueError, RuntimeError), match="packed sequences"):
            graph(**batch, use_cache=False)


def test_a_compiled_function_around_the_model_refuses_several_owners(served):
    model, pool = served
    graph = compiled(model, lambda: model(ids, use_cache=False).logits)
    ids = tokens(2)
    with pool.use("a"), ThreadPoolExecutor(1) as thread:
        expected = graph()
        with pytest.raises(Exception, match="several threads"):
            thread.submit(pool.use("b")(torch.no_grad()(graph))).result()
        close(graph(), expected)


def test_compiled_layers_share_a_graph_and_follow_adapter_names():
    model, ids = llama(layers=2), tokens(2)
    pool = lora_ops.attach(model, 2, 4, ["up_proj"])
    for name in "ab":
        pool.create(name, 2)
    parameters = [torch.nn.init.normal_(own) for name in "ab" for own in pool.parameters(name)]

    def gradients():
        sums = [model(ids, adapter_names=names).logits.sum() for names in (["a", "b"], ["b", None])]
        return torch.autograd.grad(sum(sums), parameters)

    expected = gradients()
    counters.clear()
    for layer in model.model.layers:
        layer.mlp.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(), expected)
    assert_one_graph()


@pytest.mark.gpu
@pytest.mark.parametrize("served", ["cuda"], indirect=True)
def test_a_captured_graph_refuses_what_it_cannot_follow(served):
    model, pool = served
    block, x = model.model.layers[0].mlp, torch.randn(2, 5, 32, device="cuda")
    index, graph = torch.eye(2, 5, dtype=torch.int64) - 1, torch.cuda.CUDAGraph()
    with pool.use("b", index=index):
        block(x)
        with torch.cuda.graph(graph):
            y = block(x)
    for arguments in ({"names": [None, "b"]}, {"names": "b", "index": -1 - index}):
        with pool.use(**arguments):
            graph.replay()
            close(y, block(x))
    with pool.use("a"), ThreadPoolExecutor(1) as thread, pytest.raises(RuntimeError, match="take turns"):
        thread.submit(pool.use("b")(graph.replay)).result()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        block(x)
    with pytest.raises(RuntimeError, match="cannot follow an index"), pool.use("b", index=index):
        pass


@pytest.mark.parametrize("what", ["model", "function", "layer"])
def test_the_first_graph_of_a_process_gets_gradients_in_blocks_that_are_open(what, monkeypatch):
    """Until then, no block has linked the slots to the parameters."""
    monkeypatch.setattr(table, "_are_links_traced", False)
    model, ids = llama(layers=1).requires_grad_(False), tokens(2)
    pool = lora_ops.attach(model, 2, 4, ["up_proj"])
    for name in "ab":
        pool.create(name, 2)
    parameters = {name: [torch.nn.init.normal_(own) for own in pool.parameters(name)] for name in "ab"}

    def gradients(run, name):
        with pool.use([name, None]):
            return torch.autograd.grad(run(ids, use_cache=False).logits.square().sum(), parameters[name])

    expected, run = [gradients(model, name) for name in "ab"], model
    counters.clear()
    if what == "layer":
        model.model.layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    else:
        run = compiled(model, model if what == "model" else lambda ids, **options: model(ids, **options))
    torch.testing.assert_close([gradients(run, name) for name in "ab"], expected)
    assert_one_graph()


@pytest.mark.parametrize("served", DEVICES, indirect=True)
def test_only_a_first_or_a_wider_blend_compiles(served):
    model, pool = served
    graph, ids = compiled(model), tokens(2).to(model.device)
    for graphs, entries in [
        (1, [{"a": 0.5}, "b"]),
        (1, [{"b": -2}, {"a": 0.1}]),
        (2, [None, {"a": 0.5, "b": 0.25}]),
        (2, ["b", "a"]),
        (2, {"b": 3}),
        (2, [{"a": 2, "b": 1}, {"a": -1, "b": 0}]),
    ]:
        with pool.use(entries):
            close(graph(ids, use_cache=False).logits, model(ids).logits)
        assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (graphs, 0)


def test_a_compiled_blend_keeps_its_strengths_for_backward():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)).requires_grad_(False), torch.randn(2, 3, 8)
    pool = lora_ops.attach(model, 2, 4)
    for name in "ab":
        pool.create(name, 2)
    parameters = [torch.nn.init.normal_(own) for name in "ab" for own in pool.parameters(name)]

    def gradients(run):
        sums = [run(x, adapter_names=[{"a": own, "b": -1}, "a"]).square().sum() for own in (0.5, 2)]
        return torch.autograd.grad(sum(sums), parameters)

    counters.clear()
    torch.testing.assert_close(gradients(torch.compile(model, fullgraph=True)), gradients(model))
    assert_one_graph()


@pytest.mark.gpu
@pytest.mark.parametrize("served", ["cuda"], indirect=True)
def test_a_captured_graph_follows_blends_up_to_its_width(served):
    model, pool = served
    block, graph = model.model.layers[0].mlp, torch.cuda.CUDAGraph()
    x = torch.randn(2, 5, model.config.hidden_size, device="cuda")
    with pool.use({"b": 0.5}):
        block(x)
        with torch.cuda.graph(graph):
            y = block(x)
    for entries in ([{"b": -2}, "b"], [None, "b"], {"b": 3}):
        with pool.use(entries):
            graph.replay()
            close(y, block(x))
    with pytest.raises(RuntimeError, match="a dict of 2 strengths"), pool.use({"a": 1, "b": 1}):
        pass
