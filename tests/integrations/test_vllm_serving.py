"""The plugin's ops, on the tensors that vLLM's layers would give them. They need no vLLM."""

import pytest
import torch
import torch.nn.functional as F

from lora_ops import Adapters, reference
from lora_ops.integrations.vllm import serving
from tests.integrations.pairs import NUM_SLOTS, assert_near, make_pair, slot_ids
from tests.support.back_ends import DEVICES

MIXED = [2, -1, 0, 2, 1]


class Layer:
    """x is [1, T, K], as under vLLM's Transformers back end. An FP8 weight is the transpose of vLLM's."""

    def __init__(self, device, rows, inputs=32, widths=(16, 8), is_fp8=False, dtype=torch.float16):
        pair = make_pair(device, rows, inputs, widths, rank=16, dtype=dtype)
        self.x, self.bias, self.meta = (
            pair.x[None],
            pair.y[0],
            serving.WrapperMeta(NUM_SLOTS, rows + 40, device),
        )
        ranks = torch.tensor([16, 0, 4], dtype=torch.int32, device=device)
        self.adapters = Adapters([a[:, 0] for a in pair.a], [b[:, 0] for b in pair.b], ranks=ranks)
        torch.manual_seed(0)
        self.weight, self.scale = (torch.randn(sum(widths), inputs) / inputs**0.5).to(device, dtype), None
        if is_fp8:
            self.weight, self.scale = (
                (64 * self.weight).to(torch.float8_e4m3fn),
                torch.tensor([1 / 64]).to(device),
            )

    def prepare(self, slots):
        self.meta.prepare_tensors(slot_ids(slots, self.x.device), no_lora=max(slots) < 0)

    def __call__(self, x):
        a, b, _, ranks = self.adapters
        return serving.linear(x, self.weight, self.scale, self.bias, a, b, ranks, self.meta)

    def assert_right(self, slots, y):
        x = self.x[0, : y.shape[1]]
        slots = slot_ids([*slots, *[-1] * len(x)][: len(x)], x.device)
        weight = self.weight.double() * (1 if self.scale is None else self.scale.double())
        exact = F.linear(x.double(), weight, self.bias.double()) + reference.delta(x, self.adapters, slots)
        if self.scale is None:
            assert_near(y[0], exact, x.dtype)
        else:  # x may be rounded to FP8
            assert (y[0] - exact).square().mean(1).max() < 0.08**2


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_whole_layer_with_and_without_adapters(device, is_fp8):
    layer = Layer(device, 6, is_fp8=is_fp8)
    for slots in (MIXED, [-1] * 3):
        layer.prepare(slots)
        layer.assert_right(slots, layer(layer.x))


@pytest.mark.parametrize("where", DEVICES)
def test_one_graph_serves_both_kinds_of_batch_and_with_no_adapter_gives_the_bits_of_pytorch(where):
    layer = Layer(where, 6)
    compiled = torch.compile(layer.__call__, backend="aot_eager", fullgraph=True)
    layer.prepare([-1])
    assert torch.equal(compiled(layer.x), F.linear(layer.x, layer.weight, layer.bias))
    layer.prepare(MIXED)
    with torch.compiler.set_stance("fail_on_recompile"):
        layer.assert_right(MIXED, compiled(layer.x))


def test_the_op_passes_opcheck():
    layer = Layer("cpu", 6)
    layer.prepare(MIXED)
    (a, b, _, ranks), meta = layer.adapters, layer.meta
    arguments = layer.x, layer.weight, a, b, meta.routing, layer.bias, ranks, None, meta.no_lora_flag_cpu
    assert set(torch.library.opcheck(torch.ops.lora_vllm._linear.default, arguments).values()) == {"SUCCESS"}


def test_the_add_on_ops_skip_a_batch_with_no_adapter_unless_they_must_write_zeros():
    pair, meta = make_pair("cpu", 5), serving.WrapperMeta(NUM_SLOTS, 8, "cpu")
    # Against the promise, so that a launch would show.
    meta.prepare_tensors(slot_ids(MIXED, "cpu"), no_lora=True)
    y, hidden = pair.y.clone(), torch.ones(2, 5, 8)
    serving.shrink(hidden, pair.x, pair.a, meta, 1.0)
    serving.expand(y, hidden, pair.b, meta, 0, True)
    serving.shrink_and_expand(y, pair.x, pair.a, pair.b, meta, 1.0)
    assert (hidden == 1).all()
    assert torch.equal(y, pair.y)
    meta.prepare_tensors(slot_ids([-1] * 5, "cpu"), no_lora=True)
    serving.shrink_and_expand(y, pair.x, pair.a, pair.b, meta, 1.0, add_inputs=False)
    assert not y.any()


@pytest.mark.gpu
@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("rows", [1, 32, 128, 1500])
@torch.inference_mode()
def test_inductor_and_a_cuda_graph_for_each_kind_of_batch(rows, is_fp8):
    torch.compiler.reset()
    layer = Layer("cuda", rows, 4096, (4096, 1024, 1024), is_fp8, torch.bfloat16)
    compiled, graphs = torch.compile(layer.__call__, fullgraph=True), {}
    for has_adapters in (False, True):
        layer.prepare([0 if has_adapters else -1])
        compiled(layer.x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs[has_adapters] = graph, compiled(layer.x)
    for slots in ((MIXED * rows)[:rows], [-1] * rows, [2] * max(1, rows - 3), [0]):
        layer.prepare(slots)
        graph, y = graphs[max(slots) >= 0]
        graph.replay()
        layer.assert_right(slots, y)
        layer.assert_right(slots, compiled(layer.x))
