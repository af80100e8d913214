"""FP8 sums over a long K, against the real `torch._scaled_mm`. Products with a mean show the MMA's cuts."""

import pytest
import torch

import lora_ops
from lora_ops import Adapters, formats

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper"
    ),
]
INPUTS, OUTPUTS = 14336, 4096


def operands(rows, mean, dtype):
    torch.manual_seed(0)
    x = torch.randn(rows, INPUTS, device="cuda").relu().to(dtype)
    return x, formats.named("fp8").pack((torch.randn(OUTPUTS, INPUTS, device="cuda") + mean) / 128)


def assert_within_twice_pytorchs_error(y, x, weight):
    exact, quantized = x.double() @ weight.dequantize(torch.float64).T, formats.named("fp8").pack(x)
    one = torch.ones((), device="cuda")  # not every release takes a scale for each row with float16
    sums = torch._scaled_mm(quantized.codes, weight.codes.T, one, one, out_dtype=torch.float32)
    theirs = (sums * quantized.scale * weight.scale.T).to(x.dtype)
    ours, theirs = (((result - exact).norm() / exact.norm()).item() for result in (y, theirs))
    print(f"off by {ours:.3%}, and torch._scaled_mm by {theirs:.3%}")
    assert ours <= 2 * theirs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [32, 256, 1024])
def test_linear(rows, dtype):
    for mean in (1.0, 0.1):
        x, weight = operands(rows, mean, dtype)
        adapters = Adapters([x.new_zeros(1, 16, INPUTS)], [x.new_zeros(1, OUTPUTS, 16)])
        routing = lora_ops.route(torch.zeros(rows, dtype=torch.int32, device="cuda"), 1)
        y = lora_ops.linear(x, weight.codes, adapters, routing, weight_scale=weight.scale)
        assert_within_twice_pytorchs_error(y, x, weight)


@pytest.mark.parametrize("rows", [4, 32, 1024])
def test_an_experts_gemm(rows):
    from lora_ops.core.expert_layer import Assignment, Projection
    from lora_ops.kernels.experts.layer import prepare_projection
    from lora_ops.kernels.experts.strategy import ExpertGemm
    from lora_ops.kernels.experts.tiles import prepare_sort
    from lora_ops.kernels.launcher import launch_once
    from lora_ops.kernels.strategy import Plan

    def prepare(builder, x, codes, scale, ids):
        assignment = Assignment(ids[:, 0], ids, None, 1, 1, None)
        projection = Projection(formats.weight_of(codes, scale), None, [], [], None, None, False)
        shape = projection.shape(assignment, x.itemsize).rounded()
        plan = ExpertGemm.completed(Plan(ExpertGemm), shape, builder.target)
        return prepare_projection(builder, x, projection, "", prepare_sort(builder, assignment), plan)

    x, weight = operands(rows, 1.0, torch.bfloat16)
    ids = torch.zeros(rows, 1, dtype=torch.int32, device="cuda")
    y = launch_once(prepare, x, weight.codes[None], weight.scale[None], ids)
    assert_within_twice_pytorchs_error(y, x, weight)
