"""What only a real GPU shows about the backward pass: real sizes, races and the host's waits."""

import pytest
import torch

import lora_ops
from tests.support.layers import cycle, make_layer
from tests.support.oracle import assert_same_bits
from tests.support.training import CALLS, EXPERT_CALLS, assert_close_gradients, gradients

pytestmark = pytest.mark.gpu

EXPERTS = {"projection": "w13", "num_experts": 8}
CASES = [
    *(pytest.param(call, {"biased": True}, id=call) for call in CALLS),
    *(pytest.param(call, EXPERTS, id=f"{call}-experts") for call in EXPERT_CALLS),
    *(pytest.param(call, EXPERTS | {"shared": "ab"}, id=f"{call}-shared") for call in EXPERT_CALLS),
]
RANKS = [16, 16, 5, 16, 0, 8, 16, 16]


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def skewed(rows):
    """Interleaved groups of very different sizes, some rows with no adapter, and no row in slot 7."""
    return [*cycle(rows - 1, 0, 1, 0, 2, -1, 0, 3, 4, 0, 5, 1), 6]


@pytest.mark.parametrize(("call", "options"), CASES)
def test_the_host_never_waits_and_the_bits_repeat(call, options):
    layer = make_layer("cuda", skewed(3000), 1024, [512, 256], num_slots=8, ranks=RANKS, **options)
    first = gradients(layer, call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = [gradients(layer, call) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for found in again:
        for name, gradient in found.items():
            assert_same_bits(gradient, first[name])
    assert_close_gradients(layer, call, first)


@pytest.mark.parametrize(
    ("inputs", "widths", "rank", "dtype"),
    [
        (4096, [4096, 1024, 1024], 16, torch.bfloat16),
        (4096, [14336, 14336], 16, torch.bfloat16),
        (14336, [4096], 16, torch.bfloat16),
        (4096, [4096], 64, torch.float16),
        (4096, [1024], 16, torch.float32),
    ],
    ids=["qkv", "gate_up", "down", "o-rank-64", "k-float32"],
)
def test_a_layer_of_llama_3_8b(inputs, widths, rank, dtype):
    require_memory(20)
    ranks = [own * rank // 16 for own in RANKS]
    layer = make_layer("cuda", skewed(8192), inputs, widths, rank, 8, dtype, ranks)
    only = ["x", *(f"{name}{s}" for name in "ab" for s in range(len(widths)))]
    first = gradients(layer, "linear", only)
    assert_close_gradients(layer, "linear", first)
    for _ in range(5):
        for name, gradient in gradients(layer, "linear", only).items():
            assert_same_bits(gradient, first[name])


@pytest.mark.parametrize("call", EXPERT_CALLS)
@pytest.mark.parametrize(("projection", "inputs", "widths"), [("w13", 2048, [768, 768]), ("w2", 768, [2048])])
def test_the_experts_of_qwen3_30b(call, projection, inputs, widths):
    """Two adapters, since the oracle takes a pass over the batch for each of their 256 groups."""
    require_memory(12)
    options = {"projection": projection, "num_experts": 128, "top_k": 8}
    layer = make_layer("cuda", cycle(1024, 0, 2, 0, -1, 0), inputs, widths, ranks=[16, 16, 5], **options)
    assert_close_gradients(layer, call, gradients(layer, call))


def test_the_vocabulary_of_llama_3():
    layer = make_layer("cuda", cycle(8192, 0, 2, -1, 0), 8, [8], ranks=[16, 16, 5])
    table = torch.randn(3, 128256, 16, device="cuda").bfloat16()
    x = layer.x[:, :1].expand(-1, 128256)  # only its shape is used
    layer = layer.replace(x=x, adapters=layer.adapters._replace(a=[table.mT]))
    assert_close_gradients(layer, "shrink_embedding", gradients(layer, "shrink_embedding"))


@pytest.mark.parametrize(("inputs", "width"), [(28672, 64), (64, 28672)], ids=["x", "y"])
def test_offsets_past_two_to_the_31(inputs, width):
    """Only the last rows have adapters, so they can be checked as a layer of their own."""
    require_memory(16)
    rows, tail = 90_000, make_layer("cuda", cycle(200, 2, -1, 0), inputs, [width], ranks=[16, 16, 5])

    def padded(tensor, value):
        whole = tensor.new_full((rows, *tensor.shape[1:]), value)
        whole[-len(tensor) :] = tensor
        return whole

    layer = tail.replace(slots=padded(tail.slots, -1), x=padded(tail.x, 0), y=padded(tail.y, 0))
    found = gradients(layer, "linear", ["x", "a0", "b0"])
    assert not found["x"][:-200].sum(1).any()
    assert_close_gradients(tail, "linear", found | {"x": found["x"][-200:]})


def test_a_factors_gradient_past_two_to_the_31():
    require_memory(16)
    num_slots, rank, inputs = 130, 512, 32768
    x, d_hidden = torch.randn(16, inputs, device="cuda").bfloat16(), torch.randn(1, 16, rank, device="cuda")
    a = x.new_zeros(num_slots, rank, inputs).requires_grad_()
    routing = lora_ops.route(torch.full((16,), num_slots - 1, device="cuda"), num_slots)
    (d_a,) = torch.autograd.grad(lora_ops.shrink(x, lora_ops.Adapters([a], []), routing), a, d_hidden)
    expected = d_hidden[0].double().T @ x.double()
    assert (d_a[-1] - expected).norm() <= torch.finfo(x.dtype).eps * expected.norm()
    assert not d_a[:-1].sum(2).any()
