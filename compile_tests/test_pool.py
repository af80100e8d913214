"""A Llama with PEFT's adapters mixed in one batch, as one compiled graph."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_trees

import lora_ops
from tests.pool.models import llama, save_adapter, tokens, with_peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ADAPTERS = {
    "sql": {"r": 4, "lora_alpha": 16},
    "chat": {"r": 16, "lora_alpha": 16, "target_modules": "all-linear", "rank_pattern": {"up_proj": 7}},
    "code": {"r": 24, "lora_alpha": 8, "use_rslora": True, "target_modules": ["o_proj", "lm_head"]},
    "late": {"r": 3, "lora_alpha": 12, "target_modules": ["down_proj"]},
}
SEQUENCES = 6


@pytest.fixture(autouse=True)
def counted_without_gradients():
    counters.clear()
    with torch.no_grad():
        yield


def row_errors(logits, exact):
    """The relative error of each token's logits."""
    return (logits.float() - exact).norm(dim=-1) / exact.norm(dim=-1)


class Scenario:
    """A compiled model with a pool, and what PEFT gives for the same tokens, worked out on the CPU."""

    def __init__(self, folder, device, dtype, hidden, length, **compile_options):
        base, ids = llama(hidden).to(dtype), tokens(SEQUENCES, length)
        # Rounded to `dtype` first, so that only the arithmetic differs.
        exact_base = copy.deepcopy(base).float()
        self.folders = {name: save_adapter(exact_base, folder / name, **ADAPTERS[name]) for name in ADAPTERS}
        self.exact, peft_error = {}, 0
        for name in (None, *ADAPTERS):
            self.exact[name] = with_peft(exact_base, self.folders.get(name))(ids).logits
            rounded = with_peft(base, self.folders.get(name))(ids).logits
            peft_error = max(peft_error, row_errors(rounded, self.exact[name]).max().item())
        self.tolerance = 1e-4 if dtype == torch.float32 else 2 * peft_error
        for one, other in itertools.permutations(self.exact.values(), 2):
            assert row_errors(one, other).min() > 2 * self.tolerance, "a wrong adapter could pass"

        self.ids = ids.to(device)
        self.pool = lora_ops.attach(base.to(device), num_slots=3, max_rank=32)
        self.model = torch.compile(base, fullgraph=True, **compile_options)

    def check(self, names, adapters=None):
        """Run under `names`, or outside `use` for None. `adapters` is what each sequence should get."""
        with contextlib.nullcontext() if names is None else self.pool.use(names):
            logits = self.model(self.ids, use_cache=False).logits.cpu()
        adapters = adapters or (names if isinstance(names, list) else [names] * SEQUENCES)
        exact = torch.stack([self.exact[adapter][row] for row, adapter in enumerate(adapters)])
        errors = row_errors(logits, exact).amax(1)
        assert errors.max() < self.tolerance, f"{names}: {errors.tolist()}"

    def warm_up(self):
        """CUDA graphs run the first call eagerly, record the second, and replay from the third."""
        for _ in range(3):
            self.check(None)

    def serve(self):
        with torch._dynamo.config.patch(error_on_recompile=True):
            for name in ("sql", "chat", "code"):
                self.pool.load(name, self.folders[name])
            self.check(["sql", None, "chat", "code", None, "sql"])
            self.check(["code", "code", None, "sql", "chat", "chat"])
            self.check("chat")
            self.check([None] * SEQUENCES)
            self.check(None)
            # A lower rank on fewer layers takes over a slot.
            self.pool.load("chat", self.folders["late"])
            self.check(["chat", "sql", None] * 2, ["late", "sql", None] * 2)
            self.pool.unload("sql")
            self.pool.load("new", self.folders["chat"])
            self.check([None, "new", "code"] * 2, [None, "chat", "code"] * 2)
        assert counters["stats"]["unique_graphs"] == 1


def test_one_graph_matches_peft(tmp_path):
    scenario = Scenario(tmp_path, "cpu", torch.float32, hidden=64, length=8)
    scenario.warm_up()
    scenario.serve()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [16, 48], ids=["96 rows", "288 rows"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_cuda_graph_matches_peft(tmp_path, dtype, length):
    scenario = Scenario(tmp_path, "cuda", dtype, hidden=256, length=length, mode="reduce-overhead")
    scenario.warm_up()
    assert counters["inductor"]["cudagraph_skips"] == 0
    manager = cudagraph_trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False)
    assert manager is not None, "nothing ran under CUDA graphs"

    def recordings():
        return sum(1 + root.num_descendants() for root in manager.get_roots())

    recorded = recordings()
    assert recorded > 0
    scenario.serve()
    assert recordings() == recorded
    assert manager.path_state == cudagraph_trees.ExecutionState.EXECUTION
    assert counters["inductor"]["cudagraph_skips"] == 0
    # The whole model is one CUDA graph, and only the token ids are copied in before a replay.
    assert (recorded, counters["inductor"]["cudagraph_recorded_non_static_inputs"]) == (1, 1)


class Recorder:
    """A back end that runs graphs as they are, and keeps them with their inputs."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, inputs):
        self.graphs.append((module.graph, inputs))
        return module


@pytest.fixture
def small(tmp_path):
    model = llama(layers=1)
    folder = save_adapter(model, tmp_path / "sql")
    pool = lora_ops.attach(model, 2, 8)
    pool.load("sql", folder)
    return model, pool, Recorder()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_graph_is_fit_for_replay(small, mode):
    model, pool, recorder = small
    with mode(), pool.use(["sql", None]):
        ids = tokens(2)
        torch.compile(model, fullgraph=True, backend=recorder)(ids, use_cache=False)
    [(graph, inputs)] = recorder.graphs
    # An int would get a CUDA graph for each value, and an unmarked tensor a copy on each replay.
    assert all(value is ids or hasattr(value, "_dynamo_static_input_type") for value in inputs)
    assert sum(node.target is torch.ops.lora.route.default for node in graph.nodes) == 1
    assert len(graph.output_node().args[0]) == 1


def test_a_swap_does_not_move_the_weights(small, tmp_path):
    model, pool, recorder = small
    compiled = torch.compile(model, fullgraph=True, backend=recorder)
    with pool.use("sql"):
        before = compiled(tokens(2), use_cache=False).logits
    [(_, inputs)] = recorder.graphs
    addresses = [tensor.data_ptr() for tensor in inputs]
    pool.load("sql", save_adapter(llama(layers=1), tmp_path / "other", r=7, target_modules=["up_proj"]))

    again = Recorder()
    with pool.use("sql"):
        after = torch.compile(model, fullgraph=True, backend=again)(tokens(2), use_cache=False).logits
    moved = [a for a, tensor in zip(addresses, again.graphs[0][1], strict=True) if tensor.data_ptr() != a]
    assert len(moved) == 1, "only the token ids are new"
    assert not torch.allclose(before, after)


def test_a_dynamic_batch_is_one_graph_and_still_checked(small):
    model, pool, recorder = small
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=recorder)
    for sequences, names in [(2, ["sql", None]), (3, [None, "sql", "sql"]), (7, "sql"), (4, None)]:
        with pool.use(names):
            ids = tokens(sequences)
            torch.testing.assert_close(compiled(ids, use_cache=False).logits, model(ids).logits)
    assert len(recorder.graphs) == 1
    with pool.use(["sql", None]), pytest.raises(Exception, match=r"2 names, but .* a batch of 3"):
        compiled(tokens(3), use_cache=False)


def test_a_compiled_graph_refuses_too_few_names(small):
    model, pool, recorder = small
    compiled = torch.compile(model, fullgraph=True, backend=recorder)
    compiled(tokens(3), use_cache=False)
    with pool.use(["sql", None]), pytest.raises(Exception, match=r"2 names, but .* a batch of 3"):
        compiled(tokens(3), use_cache=False)
