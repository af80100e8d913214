"""The plugin's ops, on the tensors that vLLM's layers would give them. They need no vLLM."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from lora_ops import Adapters, reference
from lora_ops.integrations.engine.slots import TokenSlots
from lora_ops.integrations.vllm import linear_ops, serving
from tests.integrations.pairs import NUM_SLOTS, assert_near, make_pair, slot_ids
from tests.support.back_ends import DEVICES

MIXED = [2, -1, 0, 2, 1]
E4M3 = torch.float8_e4m3fn
# How x is quantised: not at all, by our kernel, or by vLLM under each of its kinds of scale.
FP8 = [None, "ours", "static", "row", "block"]


class Layer:
    """A 16-bit x is [1, T, K], as under vLLM's Transformers back end."""

    def __init__(self, device, rows, inputs=256, widths=(16, 8), fp8=None, dtype=torch.float16):
        pair = make_pair(device, rows, inputs, widths, rank=16, dtype=dtype)
        self.x, self.bias, self.fp8 = pair.x if fp8 else pair.x[None], pair.y[0], fp8
        self.tokens = TokenSlots(NUM_SLOTS, rows + 40, device)
        self.lora_ranks = ranks = torch.tensor([16, 0, 4], dtype=torch.int32, device=device)
        self.adapters = Adapters([a[:, 0] for a in pair.a], [b[:, 0] for b in pair.b], ranks=ranks)
        linear_ops.add_layer(self)
        torch.manual_seed(0)
        self.weight, self.scale = (torch.randn(sum(widths), inputs) / inputs**0.5).to(device, dtype), None
        if fp8:
            blocks = (-(-sum(widths) // 128), inputs // 128) if fp8 == "block" else (1,)
            self.weight, self.scale = (64 * self.weight).to(E4M3), torch.full(blocks, 1 / 64, device=device)

    def prepare(self, slots):
        self.tokens.assign(slot_ids(slots, self.x.device))
        self.tokens.is_idle.fill_(max(slots) < 0)

    def quantized(self, x):
        if self.fp8 == "ours":
            return None, None
        if self.fp8 == "static":
            return (32 * x).to(E4M3), x.new_full((1,), 1 / 32, dtype=torch.float32)
        groups = x.float().unflatten(1, (-1, 128 if self.fp8 == "block" else x.shape[1]))
        scales = groups.abs().amax(2) / 400
        return (groups / scales[..., None]).flatten(1).to(E4M3), scales.T.contiguous().T

    def op_and_arguments(self, x):
        a, b, _, ranks = self.adapters
        arguments = x, self.weight, self.bias, a, b, ranks, self.tokens.routing
        if not self.fp8:
            return torch.ops.lora_vllm._linear.default, arguments
        return torch.ops.lora_vllm._fp8_linear.default, (*arguments, self.scale, *self.quantized(x))

    def __call__(self, x):
        op, arguments = self.op_and_arguments(x)
        return op(*arguments)

    def has_no_lora(self):
        return self.tokens.is_idle.item()

    def base_output(self, x, bias, quantized):
        """In place of vLLM's FP8 GEMM."""
        return F.linear(x, self.weight.to(x.dtype) / 64, bias)

    def assert_right(self, slots, y):
        x, y = self.x.flatten(0, -2), y.flatten(0, -2)
        slots = slot_ids([*slots, *[-1] * len(x)][: len(x)], x.device)
        weight = self.weight.double() / (64 if self.fp8 else 1)
        exact = F.linear(x.double(), weight, self.bias.double()) + reference.delta(x, self.adapters, slots)
        if self.fp8:  # x may be rounded to FP8
            assert (y - exact).square().mean(1).max() < 0.08**2
        else:
            assert_near(y, exact, x.dtype)


@pytest.mark.parametrize("fp8", FP8)
def test_a_whole_layer_with_and_without_adapters(device, fp8):
    layer = Layer(device, 6, fp8=fp8)
    for slots in (MIXED, [-1] * 3, MIXED[::-1]):
        layer.prepare(slots)
        layer.assert_right(slots, layer(layer.x))


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("fp8", [None, "row"])
def test_one_graph_serves_both_kinds_of_batch_and_with_no_adapter_gives_the_bits_of_the_base(where, fp8):
    layer = Layer(where, 6, fp8=fp8)
    compiled = torch.compile(layer.__call__, backend="aot_eager", fullgraph=True)
    layer.prepare([-1])
    base = (
        layer.base_output(layer.x, layer.bias, None) if fp8 else F.linear(layer.x, layer.weight, layer.bias)
    )
    assert torch.equal(compiled(layer.x), base)
    layer.prepare(MIXED)
    with torch.compiler.set_stance("fail_on_recompile"):
        layer.assert_right(MIXED, compiled(layer.x))


@pytest.mark.parametrize("fp8", [None, "row"])
def test_ranks_that_belong_to_no_layer_give_the_right_rows(fp8):
    layer = Layer("cpu", 6, fp8=fp8)
    layer.adapters = layer.adapters._replace(ranks=layer.lora_ranks.clone())
    for slots in (MIXED, [-1] * 3):
        layer.prepare(slots)
        layer.assert_right(slots, layer(layer.x))


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [None, "row"])
@torch.inference_mode()
def test_inductor_takes_the_result_for_aligned(fp8):
    layer = Layer("cuda", 6, fp8=fp8)
    _, (code,) = run_and_get_code(torch.compile(lambda x: layer(x).sin(), fullgraph=True), layer.x)
    assert "assert_alignment(buf" in code
    assert "not aligned" not in code


@pytest.mark.parametrize("fp8", [None, "row"])
def test_the_ops_pass_opcheck(fp8):
    layer = Layer("cpu", 6, fp8=fp8)
    layer.prepare(MIXED)
    # On a CPU, the test of the schema cannot compare FP8 tensors.
    but_schema = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    options = {"test_utils": but_schema} if fp8 else {}
    assert set(torch.library.opcheck(*layer.op_and_arguments(layer.x), **options).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("fp8", "other"), [("row", "block"), ("block", "row"), ("block", "static")])
def test_scales_of_x_that_do_not_suit_the_weight_are_refused(fp8, other):
    layer = Layer("cpu", 6, fp8=fp8)
    layer.prepare(MIXED)
    layer.fp8 = other
    with pytest.raises(ValueError, match="x's scales must be"):
        layer(layer.x)


def test_the_add_on_ops_skip_a_batch_with_no_adapter_unless_they_must_write_zeros():
    pair, tokens = make_pair("cpu", 5), TokenSlots(NUM_SLOTS, 8, "cpu")
    # Against the promise, so that a launch would show.
    tokens.assign(slot_ids(MIXED, "cpu"))
    tokens.is_idle.fill_(True)
    y, hidden = pair.y.clone(), torch.ones(2, 5, 8)
    serving.shrink(hidden, pair.x, pair.a, tokens, 1.0)
    serving.expand(y, hidden, pair.b, tokens, 0, True)
    serving.shrink_and_expand(y, pair.x, pair.a, pair.b, tokens, 1.0)
    assert (hidden == 1).all()
    assert torch.equal(y, pair.y)
    tokens.assign(slot_ids([-1] * 5, "cpu"))
    serving.shrink_and_expand(y, pair.x, pair.a, pair.b, tokens, 1.0, add_inputs=False)
    assert not y.any()


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize("rows", [1, 32, 128, 1500])
@torch.inference_mode()
def test_inductor_and_a_cuda_graph_for_each_kind_of_batch(rows, fp8):
    layer = Layer("cuda", rows, 4096, (4096, 1024, 1024), fp8, torch.bfloat16)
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
