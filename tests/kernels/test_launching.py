import itertools

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.compiler import make_backend  # noqa: E402
from triton.runtime.jit import create_function_from_signature  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from lora_ops.kernels.launching import _traits  # noqa: E402
from tests.support.ahead_of_time import GPUS  # noqa: E402


@triton.jit
def any_kernel(argument):
    pass


def test_arguments_that_count_as_alike_are_alike_to_triton():
    memories = [torch.empty(4096, dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.int32)]
    tensors = [memory[start:stop] for memory in memories for start in range(70) for stop in (71, 4096)]
    descriptors = [
        TensorDescriptor.from_tensor(memory.view(rows, -1), block)
        for memory, rows, block in itertools.product(memories, (1, 16, 64), ([16, 16], [16, 32]))
    ]
    values = [None, 0, 1, 2, 16, 1 << 31, *tensors, *descriptors]
    values += itertools.product([1, 16, *tensors[:4]], repeat=2)
    bind = create_function_from_signature(
        any_kernel.signature, any_kernel.params, make_backend(GPUS["sm90"][0])
    )
    seen = {}
    for value in values:
        specialization = bind(value)[1]
        assert seen.setdefault(_traits((value,)), specialization) == specialization
    assert len(seen) < len(values) / 4
