import functools
import itertools
from unittest import mock

import pytest
import torch
import triton
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from fake_impls import layout
from lora_ops.kernels import device
from lora_ops.kernels.bundles import Partials, constant
from lora_ops.kernels.launch import _traits
from tests.support.ahead_of_time import GPUS
from tests.support.back_ends import call_on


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
    values += [Partials(tensor, constant(count)) for tensor in tensors[:4] for count in (1, 2)]
    bind = create_function_from_signature(
        any_kernel.signature, any_kernel.params, make_backend(GPUS["sm90"][0])
    )
    seen = {}
    for value in values:
        specialization = bind(value)[1]
        assert seen.setdefault(_traits((value,)), specialization) == specialization
    assert len(seen) < len(values) / 4


def constants_of(values):
    for value in values:
        if isinstance(value, tuple):
            yield from constants_of(value)
        elif isinstance(value, TensorDescriptor):
            yield from value.block_shape
        elif isinstance(value, (bool, triton.language.constexpr)):
            yield repr(value)


@pytest.mark.parametrize(("inputs", "width"), [(4096, 1024), (896, 896), (4096, 28672), (14336, 4096)])
def test_powers_of_two_meet_every_constant_that_other_batch_sizes_do(inputs, width):
    empty, seen = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta"), set()
    weight, a, b = empty(width, inputs), [empty(8, 16, inputs)], [empty(8, width, 16)]

    def serve(sizes):
        for rows, blend in itertools.product(sizes, (None, 0, 2)):
            shape = layout.length(rows, 8) if blend is None else layout.weighted_shape(rows, 0, blend, 8)
            call_on("triton", "linear", empty(rows, inputs), weight, a, b, empty(shape, dtype=torch.int32))
        return len(seen)

    def record(kernel, *args, grid, **options):
        seen.add((kernel.__name__, *constants_of(args), *options.items()))

    with (
        mock.patch.object(triton.JITFunction, "run", record),
        mock.patch.object(device, "target_of", return_value=GPUS["sm90"][1]),
    ):
        assert 0 < serve(1 << power for power in range(13)) == serve([*range(1, 301), *range(301, 4096, 37)])
